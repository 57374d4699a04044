"""MagicTime (Yuan et al., arXiv 2404.05014): everything that nodes, commands and trainer share."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipeline.pipeline import Pipeline
    from .pipeline.retime import retime

__version__ = "0.2.0"
__all__ = ["Pipeline", "__version__", "retime"]


def __getattr__(name: str) -> Any:
    """These bring torch, which takes seconds to import, so they come only when they are asked for."""
    if name not in ("Pipeline", "retime"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".pipeline.{name.lower()}", __name__), name)
