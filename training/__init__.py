"""The trainer: the paper's three stages, on any backbone."""
