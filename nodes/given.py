"""The sampler's optional pictures, as latents."""

from typing import Any

import numpy as np
from torch import Tensor

from magictime_core.directing import Given
from magictime_core.errors import MagicTimeError
from magictime_core.sampling import finite
from magictime_core.video.choice import even_frames
from magictime_core.video.clips import Size

from .footage import as_images, fitted


def encode_given(
    vae: Any,
    frames: int,
    size: Size,
    start_image: Tensor | None,
    end_image: Tensor | None,
    previous_chapter: dict[str, Tensor] | None,
    restyle: Tensor | None,
) -> Given:
    """A batch gives its last picture to start on and its first to end on, so that a clip can lead in or out."""

    def latents(images: Tensor, indices: list[int]) -> Tensor:
        return finite(vae.encode(as_images(fitted(images, indices, size))), "The VAE")

    start = None if start_image is None else latents(start_image, [-1])
    if previous_chapter is not None:
        if start is not None:
            raise MagicTimeError("A clip has one start. Connect either start_image or previous_chapter.")
        start = last_latent(previous_chapter["samples"], size)
    end = None if end_image is None else latents(end_image, [0])
    footage = None if restyle is None else latents(restyle, even_frames(np.arange(len(restyle)), frames))
    return Given(start, end, footage)


def last_latent(latents: Tensor, size: Size) -> Tensor:
    width, height = size
    if latents.shape[1:] != (4, height // 8, width // 8):
        raise MagicTimeError(f"previous_chapter is not a clip of {width}x{height}. Give every chapter the same size.")
    return latents[-1:]
