"""A request's pictures and footage, from files or from memory, at the size of the clip."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..backbones.spec import Settings
from ..errors import MagicTimeError
from ..video.choice import even_frames
from ..video.clips import Clip, Size
from ..video.pictures import displayed, picture_size, read_picture
from ..video.read import probe, read_frames
from .options import Request


def check_inputs(request: Request) -> None:
    """Find a file that cannot be read before any model is loaded."""
    if isinstance(request.restyle, Path):
        probe(Clip(request.restyle))
    elif request.restyle is not None and not len(request.restyle):
        raise MagicTimeError("The footage to restyle has no frames.")
    for picture in request.start_image, request.end_image:
        if isinstance(picture, Path):
            picture_size(picture)


def with_frames(request: Request, settings: Settings) -> Request:
    """The same request, with each picture as bytes [height, width, 3] and its footage as the clip's count of them."""
    size, footage = (settings.width, settings.height), request.restyle
    start, end = (None if each is None else fitted(each, size) for each in (request.start_image, request.end_image))
    if isinstance(footage, Path):
        footage = read_frames(Clip(footage), even_frames(probe(Clip(footage)).times, settings.frames), size)
    elif footage is not None:
        footage = np.stack([fitted(footage[n], size) for n in even_frames(np.arange(len(footage)), settings.frames)])
    return replace(request, start_image=start, end_image=end, restyle=footage)


def fitted(picture: Any, size: Size) -> np.ndarray:
    """A path, a PIL image, or an array of bytes or of floats from 0 to 1."""
    if isinstance(picture, str | Path):
        return read_picture(Path(picture), *size)
    if not isinstance(picture, Image.Image):
        array = np.asarray(picture)
        fractions = array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1
        if not (fractions or array.dtype == np.uint8) or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
            raise MagicTimeError(
                f"A picture is [height, width, 3], in bytes or from 0 to 1. This one is {array.dtype} {array.shape}."
            )
        picture = Image.fromarray((array * 255).round().astype(np.uint8) if fractions else array)
    return displayed(picture.copy(), *size, crop=None, rough=False)  # it changes the image that it is given


def as_pixels(frames: Any) -> Tensor:
    """Bytes [..., height, width, 3] to [..., 3, height, width] in -1..1."""
    return torch.tensor(frames).movedim(-1, -3) / 127.5 - 1
