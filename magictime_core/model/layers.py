"""Building blocks for the module trees. They only hold weights: `forward.py` does the computing."""

from typing import Any, TypeAlias

from torch import nn

# A node of a module tree, ours or ComfyUI's. The two share attribute names but no class.
Layer: TypeAlias = Any

NORM_GROUPS = 32


def group(**children: nn.Module) -> Layer:
    return nn.ModuleDict(children)


def attention(width: int, context: int, heads: int, classes: Any = nn) -> Layer:
    module = group(
        to_q=classes.Linear(width, width, bias=False),
        to_k=classes.Linear(context, width, bias=False),
        to_v=classes.Linear(context, width, bias=False),
        to_out=nn.Sequential(classes.Linear(width, width)),
    )
    module.heads = heads
    return module


def feed_forward(width: int, classes: Any = nn) -> Layer:
    gated = group(proj=classes.Linear(width, 8 * width))
    return group(net=nn.Sequential(gated, nn.Identity(), classes.Linear(4 * width, width)))


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def weighted_layers(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The layers that a LoRA can change, by name."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, kinds)}


def layers_with_parameters(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The layers that an adapter can change, by name: norms too, and blocks with a parameter of their own."""
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if list(layer.parameters(recurse=False))}
