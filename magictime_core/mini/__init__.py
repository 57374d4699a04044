"""The bundled model: its weights, and what it makes of a prompt."""
