"""How the bundled `mini` model is made: procedural footage, a base that knows no change, and its ablations."""
