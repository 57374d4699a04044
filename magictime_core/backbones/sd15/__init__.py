"""SD1.5 with motion modules: its module trees, their one forward pass, and the backbone that runs them."""
