"""The four things that change. Each stands at the origin, and is painted at a progress from 0 to 1.

Shapes are bold, because a VAE this small loses anything under three pixels wide.
"""

import math

import torch
from torch import Tensor

from .shapes import Canvas, box, ellipse, leaf, ramp, shade, turned

GREEN = (0.24, 0.66, 0.40)
CREAM = (1.0, 0.96, 0.82)


def flower(canvas: Canvas, colour: Tensor, progress: Tensor) -> None:
    """Petals fan out of a bud until they ring its heart."""
    x, y, green = canvas.x, canvas.y, canvas.colour(GREEN)
    canvas.paint(box(x, y - 0.44, 0.038, 0.46, 0.03), shade(green, -0.15))
    across, along = turned(x.abs(), y - 0.04, 0.75 + 0.25 * progress)
    canvas.paint(leaf(across, along, 0.46, 0.09), shade(green, 0.6 * along - 0.15))

    length, width = 0.50 + 0.12 * progress, 0.125 + 0.03 * progress
    y = y - 0.84 - 0.10 * progress
    for place, light in ((4, -0.22), (2, -0.16), (3, -0.04), (1, -0.02), (0, 0.04)):
        across, along = turned(x.abs(), y, place * (0.07 + (2 * math.pi / 9 - 0.07) * progress))
        canvas.paint(leaf(across, along, length, width), shade(colour, light + 0.55 * (along - 0.28)))
    canvas.paint(ellipse(x, y - 0.02, 0.11, 0.085), green, 1 - ramp(progress, 0.25, 0.5))
    heart = ramp(progress, 0.3, 1.0)
    canvas.paint(torch.hypot(x, y) - 0.07 - 0.07 * heart, canvas.colour(CREAM), ramp(progress, 0.3, 0.5))


def ice(canvas: Canvas, colour: Tensor, progress: Tensor) -> None:
    """A cube, seen corner on, rounds off and sinks into its puddle."""
    x, y = canvas.x, canvas.y
    puddle = 0.46 + 0.26 * progress
    canvas.paint(ellipse(x, y + 0.01, puddle, 0.05 + 0.10 * progress), shade(colour, -0.1 - 1.2 * y.clamp(-0.2, 0.1)))

    width, height = 0.52 - 0.32 * progress, 0.46 - 0.39 * progress
    y, slope = y - 0.95 * height - 0.10 * (1 - progress), 0.34 * (width - x.abs())
    outline = box(x, (y.abs() - slope).clamp(min=0), width, height * 0.9, 0.05 + 0.02 * progress)
    top = 0.9 * height - slope - y
    canvas.paint(outline, shade(colour, 0.02 - 0.16 * (x * 40).tanh() + 0.25 * y))
    canvas.paint(torch.maximum(outline, top), shade(colour, 0.34))
    glint = box(x + 0.62 * width, y + 0.34 * x + 0.06 * (1 - progress), 0.04, 0.5 * height, 0.035)
    canvas.paint(glint, canvas.colour((1.0, 1.0, 1.0)), 0.8 * (1 - ramp(progress, 0.6, 0.9)))


def tower(canvas: Canvas, colour: Tensor, progress: Tensor) -> None:
    """Three storeys rise from a plinth, and then the spire."""
    x, y = canvas.x, canvas.y
    unbuilt = y - 0.17 - 1.36 * progress
    light = -0.02 - 0.75 * x.clamp(-0.3, 0.3)
    canvas.paint(torch.maximum(box(x, y - 0.55, 0.32 - 0.06 * y, 0.55), unbuilt), shade(colour, light))
    for level in (0.34, 0.64, 0.92):
        window = box(x, y - level, 0.075, 0.09, 0.055)
        canvas.paint(torch.maximum(window, unbuilt), canvas.colour(CREAM))
    spire = torch.maximum(0.74 * x.abs() + 0.67 * (y - 1.53), 1.08 - y)
    canvas.paint(torch.maximum(spire, unbuilt), shade(colour, 0.6 * light - 0.2))
    canvas.paint(box(x, y - 0.05, 0.42, 0.09, 0.04), shade(colour, 0.6 * light - 0.2))


def plant(canvas: Canvas, colour: Tensor, progress: Tensor) -> None:
    """A sprout climbs, and unfolds a pair of leaves at each joint that it passes."""
    x, y = canvas.x, canvas.y
    tip = 0.14 + 0.96 * progress
    canvas.paint(box(x, y - tip / 2, 0.038, tip / 2 + 0.02, 0.03), canvas.colour(GREEN))
    for joint, start, end, full in ((0.12, -0.45, 0.6, 0.70), (0.46, 0.25, 0.85, 0.60), (0.80, 0.58, 1.0, 0.48)):
        grown = ramp(progress, start, end)
        length = full * grown.clamp(min=0.05)
        across, along = turned(x.abs(), y - joint, 0.65 + (0.6 - 0.4 * joint) * grown)
        light = 0.5 * (along - 0.3) - 0.1 * (across * 40).tanh()
        canvas.paint(leaf(across, along, length, 0.2 * length), shade(colour, light), ramp(grown, 0.0, 0.15))
    length = 0.10 + 0.32 * progress
    canvas.paint(leaf(x, y - tip + 0.02, length, 0.26 * length), shade(colour, 0.12))


PAINTERS = {"flower": flower, "ice": ice, "tower": tower, "plant": plant}
