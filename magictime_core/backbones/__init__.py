"""The video models that the recipe applies to, behind one interface."""
