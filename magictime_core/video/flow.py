"""How one picture moves into the next: dense Lucas-Kanade optical flow, from coarse to fine (Bouguet 2001).

Pictures are [1, 3, height, width] in levels of 255. A flow is [1, 2, height, width]: pixels across, and down.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FINEST_SIDE, COARSEST_SIDE = 256, 8  # of the levels on which motion is sought
ITERATIONS = 3  # on each level
WINDOW = 15  # pixels that are taken to move together
LIGHT = 21  # shading broader than this is light, which changes in a time-lapse without anything moving
STIFFNESS = 2.0  # a squared slope: where the picture is flatter, the coarser level's answer stands
MISMATCH = 30.0  # levels; a pixel that differs by far more has changed, not moved


def as_picture(frame: np.ndarray) -> Tensor:
    return torch.from_numpy(frame.transpose(2, 0, 1).astype(np.float32, order="C"))[None]


def as_frame(picture: Tensor) -> np.ndarray:
    """This uses the picture up."""
    return picture[0].round_().clamp_(0, 255).byte().permute(1, 2, 0).contiguous().numpy()


class Passage:
    """The way from one picture to another. What motion does not explain is cross-faded."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.first, self.second, size = first, second, first.shape[2:]
        shrink = max(1, min(size) / FINEST_SIDE)
        first, second = (resized(each, [round(side / shrink) for side in size]) for each in (first, second))
        flow = find_flow(first, second)
        left = sampled(first, -flow / 2, "bicubic") - sampled(second, flow / 2, "bicubic")
        explained = (1 - energy(left) / energy(first - second)).clamp(min=0)
        self.flow, self.explained = shrink * resized(flow, size), resized(explained, size)

    def at(self, share: float) -> Tensor:
        """Bicubic, or it would be softer than the two pictures, and a video would pulse."""
        early = sampled(self.first, -share * self.flow, "bicubic")
        late = sampled(self.second, (1 - share) * self.flow, "bicubic")
        return torch.lerp(self.first, self.second, share).lerp_(early.lerp_(late, share), self.explained)


def find_flow(first: Tensor, second: Tensor) -> Tensor:
    """For each pixel of the picture halfway between the two, how far it travels from the first to the second."""
    size = first.shape[2:]
    flow = coarse = first.new_zeros(1, 2, *size)
    if min(size) >= 2 * COARSEST_SIDE:
        half = [side // 2 for side in size]
        flow = coarse = 2 * resized(find_flow(resized(first, half), resized(second, half)), size)
    first, second = unlit(first), unlit(second)
    for _ in range(ITERATIONS):
        flow = refined(flow, coarse, sampled(first, -flow / 2), sampled(second, flow / 2))
    return flow


def refined(flow: Tensor, coarse: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """One step of weighted least squares, given both pictures moved halfway by `flow`."""
    middle = F.pad(first + second, (1, 1, 1, 1), "replicate") / 4
    dx, dy = middle[..., 1:-1, 2:] - middle[..., 1:-1, :-2], middle[..., 2:, 1:-1] - middle[..., :-2, 1:-1]
    weight = 1 / (1 + ((second - first) / MISMATCH).square().mean(1, keepdim=True))
    shift = dx * flow[:, :1] + dy * flow[:, 1:] + first - second
    terms = torch.stack([dx * dx, dx * dy, dy * dy, dx * shift, dy * shift], 1).mean(2)
    xx, xy, yy, x, y = blurred(weight * terms, WINDOW).unbind(1)
    xx, yy, x, y = xx + STIFFNESS, yy + STIFFNESS, x + STIFFNESS * coarse[:, 0], y + STIFFNESS * coarse[:, 1]
    return torch.stack([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)


def unlit(picture: Tensor) -> Tensor:
    return picture - blurred(picture, LIGHT)


def energy(difference: Tensor) -> Tensor:
    """Of the detail around each pixel, with a level's worth of noise."""
    return blurred(unlit(difference).square().mean(1, keepdim=True), LIGHT) + 1


def sampled(picture: Tensor, offsets: Tensor, mode: str = "bilinear") -> Tensor:
    height, width = picture.shape[2:]
    x, y = offsets[:, 0] + torch.arange(width), offsets[:, 1] + torch.arange(height)[:, None]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(picture, grid, mode, "border", align_corners=False)


def resized(picture: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(picture, tuple(size), mode="bilinear", antialias=True)


def blurred(picture: Tensor, width: int) -> Tensor:
    bell, channels = torch.hann_window(width + 2, periodic=False)[1:-1], picture.shape[1]
    kernel, padded = (bell / bell.sum()).expand(channels, 1, 1, -1), F.pad(picture, [width // 2] * 4, "replicate")
    return F.conv2d(F.conv2d(padded, kernel, groups=channels), kernel.mT, groups=channels)
