"""A request's pictures and footage, from files or from memory, at the size of the clip."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..backbones.spec import Settings
from ..errors import MagicTimeError
from ..video.choice import even_frames
from ..video.clips import Clip, Size
from ..video.pictures import at_most, displayed, open_picture, picture_size, read_picture, shares_shown, upright_size
from ..video.read import probe, read_frames
from ..video.reel import Kept
from .options import Request, keyframes_of, with_pictures

MASK_TOLERANCE = 0.02  # by which its shape may differ from the picture's


def check_inputs(request: Request) -> None:
    """Find a file that cannot be read before any model is loaded."""
    if isinstance(request.restyle, Path):
        probe(Clip(request.restyle))
    elif request.restyle is not None and not len(request.restyle):
        raise MagicTimeError("The footage to restyle has no frames.")
    keyframes = keyframes_of(request)
    sizes = [size_of(each.picture) for each in keyframes]
    if request.keep is None:
        return
    if not keyframes or keyframes[0].moment:
        raise MagicTimeError("--keep holds a part of the start picture. Give one as --start-image.")
    (width, height), (across, down) = sizes[0], size_of(request.keep)
    if abs(across / down * height / width - 1) > MASK_TOLERANCE:
        raise MagicTimeError(f"--keep is {across}x{down}, and must have the start picture's shape: {width}x{height}.")
    if (whites := mask_of(request.keep, at_most((across, down), 256)) > 127).all() or not whites.any():
        raise MagicTimeError(f"--keep holds {'all' if whites.any() else 'none'} of the picture. White is what stays.")


def with_frames(request: Request, settings: Settings) -> Request:
    """The same request, with each picture as bytes [height, width, 3] and its footage as the clip's count of them."""
    size, footage = (settings.width, settings.height), request.restyle
    if isinstance(footage, Path):
        footage = read_frames(Clip(footage), even_frames(probe(Clip(footage)).times, settings.frames), size)
    elif footage is not None:
        footage = np.stack([fitted(footage[n], size) for n in even_frames(np.arange(len(footage)), settings.frames)])
    keyframes = [each._replace(picture=fitted(each.picture, size)) for each in keyframes_of(request)]
    mask = None if request.keep is None else mask_of(request.keep, size)
    return with_pictures(replace(request, restyle=footage, keep=mask), keyframes)


def kept_in(picture: Any, mask: Any, view: Size) -> Kept:
    """At the picture's own resolution, cropped to the shape of `view`."""
    width, height = (shares_shown(view, whole := size_of(picture)) * whole).round().astype(int).tolist()
    return Kept(fitted(picture, (width, height)), mask_of(mask, (width, height)))


def framed(picture: Any, view: Size, size: Size) -> np.ndarray:
    """A picture at `size`, placed so that cropping it to the shape of `view` cuts off no more than it must.

    Around that view is the rest of the picture, as far as there is any, and then its edge drawn out.
    """
    whole = np.array(size_of(picture))
    scale = (shares_shown(view, size) * size / whole).max()
    across, down = (np.maximum(0, size - scale * whole) / 2).astype(int).tolist()
    inner = fitted(picture, (size[0] - 2 * across, size[1] - 2 * down))
    return np.pad(inner, [(down, down), (across, across), (0, 0)], "edge")


def mask_of(mask: Any, size: Size) -> np.ndarray:
    """Bytes [height, width]. Of a picture that has been erased in places, what is left counts as white."""
    with open_picture(mask) if isinstance(mask, Path) else nullcontext(as_image(mask)) as image:
        upright = ImageOps.exif_transpose(image)
        alpha = upright.convert("RGBA").getchannel("A")
        return fitted(upright if np.asarray(alpha).min() == 255 else alpha, size).max(axis=2)


def size_of(picture: Any) -> Size:
    if isinstance(picture, Path):
        return picture_size(picture)
    return upright_size(image := as_image(picture), image.getexif())


def fitted(picture: Any, size: Size) -> np.ndarray:
    if isinstance(picture, str | Path):
        return read_picture(Path(picture), *size)
    return displayed(as_image(picture).copy(), *size, crop=None, rough=False)  # it changes the image that it is given


def as_image(picture: Any) -> Image.Image:
    """From an array of bytes, of floats from 0 to 1, or of truth values."""
    if isinstance(picture, Image.Image):
        return picture
    array = np.asarray(picture)
    fractions = array.dtype.kind in "fb" and array.size and 0 <= array.min() <= array.max() <= 1
    if not (fractions or array.dtype == np.uint8) or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise MagicTimeError(
            f"A picture is [height, width, 3], in bytes or from 0 to 1. This one is {array.dtype} {array.shape}."
        )
    return Image.fromarray((array * 255.0).round().astype(np.uint8) if fractions else array)


def as_pixels(frames: Any) -> Tensor:
    """Bytes [..., height, width, 3] to [..., 3, height, width] in -1..1."""
    return torch.tensor(frames).movedim(-1, -3) / 127.5 - 1
