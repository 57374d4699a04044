"""How clearly a clip transforms, from its frames alone."""
