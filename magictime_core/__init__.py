"""MagicTime (Yuan et al., arXiv 2404.05014): everything that nodes, commands and trainer share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pipeline.pipeline import Pipeline

__version__ = "0.2.0"
__all__ = ["Pipeline", "__version__"]


def __getattr__(name: str) -> Any:
    """`Pipeline` brings torch, which takes seconds to import, so it comes only when it is asked for."""
    if name != "Pipeline":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .pipeline.pipeline import Pipeline

    return Pipeline
