"""MagicTime (Yuan et al., arXiv 2404.05014): everything that nodes, commands and trainer share."""

__version__ = "0.2.0"
