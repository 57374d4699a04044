"""Between pictures and latents, a few frames at a time."""

import torch
from torch import Tensor

from ...ops.weights import Layer
from ...util.devices import spare_memory
from .forward import Forward

SLICE_PIXELS = 4 * 512 * 512  # a GPU gains nothing from more
CPU_SLICE_PIXELS = 256 * 256  # a CPU is fastest on what fits its cache
LIVE_VALUES_PER_PIXEL = 1024  # the VAE's peak memory, in values for each pixel of a picture


def slices(frames: Tensor, pixels: int) -> tuple[Tensor, ...]:
    most = CPU_SLICE_PIXELS if frames.is_cpu else SLICE_PIXELS
    budget = min(most, spare_memory(frames.device) / (1.5 * LIVE_VALUES_PER_PIXEL * frames.element_size()))
    return frames.split(max(1, int(budget // pixels)))


@torch.no_grad()
def decode(forward: Forward, vae: Layer, latents: Tensor) -> Tensor:
    """Unscaled latents [frames, 4, height, width] to pictures [frames, 8 · height, 8 · width, 3] in about -1..1."""
    parts = slices(latents, 64 * latents[0, 0].numel())
    return torch.cat([forward.decode(vae, part).permute(0, 2, 3, 1) for part in parts])


@torch.no_grad()
def encode(forward: Forward, vae: Layer, pictures: Tensor) -> Tensor:
    """Pictures [frames, 3, height, width] in -1..1 to the most likely unscaled latents."""
    return torch.cat([forward.encode(vae, part)[0] for part in slices(pictures, pictures[0, 0].numel())])
