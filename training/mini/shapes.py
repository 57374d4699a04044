"""Signed distance functions, and a canvas to paint them on. A picture spans -1..1 both ways, with y upwards."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Number = Tensor | float


@dataclass
class Canvas:
    """A batch of pictures [n, 3, height, width], with coordinates that broadcast against it."""

    pixels: Tensor
    x: Tensor
    y: Tensor

    def colour(self, rgb: Sequence[float]) -> Tensor:
        return self.pixels.new_tensor(rgb).view(1, 3, 1, 1)

    def paint(self, distance: Tensor, colour: Tensor, opacity: Number = 1.0, blur: float = 0.0) -> None:
        """Fill where `distance` is negative, with an edge a little over one pixel wide."""
        edge = 2.6 / self.pixels.shape[-1] + blur
        self.pixels = torch.lerp(self.pixels, colour, (0.5 - distance / edge).clamp(0, 1) * opacity)


def ramp(value: Tensor, start: float, end: float) -> Tensor:
    return ((value - start) / (end - start)).clamp(0, 1)


def shade(colour: Tensor, light: Number) -> Tensor:
    """Towards white where `light` is positive, towards black where it is negative."""
    light = torch.as_tensor(light, device=colour.device)
    return colour + light * torch.where(light > 0, 1 - colour, colour)


def turned(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates whose y axis leans `angle` to the right."""
    return x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()


def ellipse(x: Tensor, y: Tensor, width: Number, height: Number) -> Tensor:
    """`width` and `height` are half sizes. The distance is exact only near the outline, which is all that shows."""
    radius = torch.hypot(x / width, y / height).clamp(min=1e-4)
    return radius * (radius - 1) / torch.hypot(x / width**2, y / height**2).clamp(min=1e-4)


def box(x: Tensor, y: Tensor, width: Number, height: Number, rounding: Number = 0.0) -> Tensor:
    across, up = x.abs() - width + rounding, y.abs() - height + rounding
    return torch.hypot(across.clamp(min=0), up.clamp(min=0)) + torch.maximum(across, up).clamp(max=0) - rounding


def leaf(x: Tensor, y: Tensor, length: Number, width: Number) -> Tensor:
    """Two arcs that meet at the origin and at (0, length), `width` to either side of their axis."""
    radius = (length**2 / 4 + width**2) / (2 * width)
    return torch.hypot(x.abs() + radius - width, y - length / 2) - radius
