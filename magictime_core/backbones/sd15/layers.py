"""Building blocks for the module trees. They only hold weights: `forward.py` does the computing."""

from typing import Any

from torch import nn

from ...ops.weights import Layer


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
