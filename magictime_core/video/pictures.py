"""Pictures, as a viewer shows them."""

import base64
import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from ..errors import MagicTimeError
from .clips import Box, Size

# Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
WHITE_12_BITS, WHITE_16_BITS = 2**12 - 1, 2**16 - 1


class UnreadablePictureError(MagicTimeError):
    """`reason` names the file without its folder, for records that get shared."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault, self.reason = path, fault, f"{path.name} {fault}"

    def __str__(self) -> str:
        return f"{self.path} {self.fault}."


def read_picture(
    path: Path, width: int, height: int, crop: Box | None = None, rough: bool = False, white: int | None = None
) -> np.ndarray:
    """Any photo as upright sRGB [height, width, 3]: scaled to cover that size, then cropped in the centre.

    `rough` trades a little sharpness for speed. `white` overrides the photo's own `white_level`.
    """
    with open_picture(path) as image:
        return displayed(image, width, height, crop, rough, white)


def displayed(
    image: Image.Image, width: int, height: int, crop: Box | None, rough: bool, white: int | None = None
) -> np.ndarray:
    """`read_picture`, for a picture that is open, or for the current frame of an animation."""
    full_width, full_height = upright_size(image, image.getexif())
    left, top, right, bottom = crop or (0, 0, full_width, full_height)
    scale = (1 if rough else 2) * max(width / (right - left), height / (bottom - top))
    if image.format in ("JPEG", "MPO"):  # these can be decoded at down to an eighth of their size
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    profile, white = image.info.get("icc_profile"), white or white_level(image)
    image.info.pop("exif", None)  # already read; Pillow would write it out again, and fails on some cameras' tags
    image.load()  # which turns a TIFF upright
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1  # turning makes a copy even if it does nothing
    upright = _eight_bits_opaque(ImageOps.exif_transpose(image) if turned else image, white)
    if crop:
        shrunk = upright.width / full_width
        upright = upright.crop((left * shrunk, top * shrunk, right * shrunk, bottom * shrunk))
    averaged = rough and upright.width >= 2 * width
    resampling = Image.Resampling.BOX if averaged else Image.Resampling.BICUBIC
    return np.array(_srgb(ImageOps.fit(upright, (width, height), resampling), profile))


def picture_size(path: Path) -> Size:
    with open_picture(path) as image:
        return upright_size(image, image.getexif())


def fit_frame(frame: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scale a frame to cover a size, then crop its centre."""
    return np.array(ImageOps.fit(Image.fromarray(frame), (width, height), Image.Resampling.BICUBIC))


def even_sides(frame: np.ndarray) -> np.ndarray:
    """Players need 4:2:0, which needs even sides. An odd one gains a copy of its last row or column."""
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], mode="edge")


def at_most(size: Size, shorter: int) -> Size:
    """The same shape, shrunk until its shorter side is no more than `shorter`."""
    scale = min(1, shorter / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def shares_shown(view: Size, whole: Size) -> np.ndarray:
    """How much of the width and the height of `whole` is left, when it is cropped to the shape of `view`."""
    wider = view[0] * whole[1] / (view[1] * whole[0])
    return np.minimum(1, [wider, 1 / wider])


def middle_of(picture: np.ndarray, shares: np.ndarray, size: Size, smooth: bool = False) -> Image.Image:
    """Those `shares` of a picture's sides, to a fraction of a pixel, at `size`."""
    image = Image.fromarray(picture)
    left, top, right, bottom = (np.append(1 - shares, 1 + shares) / 2 * (image.size * 2)).tolist()
    return image.resize(
        size, Image.Resampling.BILINEAR if smooth else Image.Resampling.LANCZOS, (left, top, right, bottom)
    )


def encode_picture(frame: np.ndarray, format: str, **options: int) -> str:
    """A picture file in base64, to put in a page or a request."""
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format, **options)
    return base64.b64encode(buffer.getvalue()).decode()


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Whatever goes wrong in opening or decoding it becomes an `UnreadablePictureError`."""
    Image.init()
    try:
        if path.suffix.lower() in HEIF_SUFFIXES:
            _register_heif()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # phones take 108 megapixels
            image = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
        with image:
            yield image
    except ImportError as error:
        raise UnreadablePictureError(path, "is HEIC, which needs `pip install pillow-heif`") from error
    except Image.DecompressionBombError as error:
        raise UnreadablePictureError(path, "has over 178 megapixels, the limit for a picture") from error
    except Image.UnidentifiedImageError as error:
        fault = "is damaged, or is not a picture such as JPEG or PNG" if path.stat().st_size else "is empty"
        raise UnreadablePictureError(path, fault) from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, LookupError, RuntimeError, struct.error) as error:
        refusal = getattr(error, "strerror", None)
        fault = f"cannot be read: {refusal}" if refusal else "is cut off or damaged"
        raise UnreadablePictureError(path, fault) from error


def upright_size(image: Image.Image, exif: Image.Exif) -> Size:
    # Pillow already reports a TIFF's size upright.
    on_its_side = image.format != "TIFF" and exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size


def white_level(image: Image.Image) -> int:
    """For grey pictures of over 8 bits. Laboratory cameras put 12 bits into a 16-bit TIFF, and seldom say so."""
    deep_tiff = image.format == "TIFF" and image.mode.startswith("I")
    return WHITE_12_BITS if deep_tiff and np.asarray(image).max() <= WHITE_12_BITS else WHITE_16_BITS


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _eight_bits_opaque(image: Image.Image, white: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white instead of scaling them
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 255 / white)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones save Display P3. Like a viewer, ignore a profile that is damaged or does not suit the picture."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            image = ImageCms.applyTransform(image, _to_srgb(profile, image.mode)) or image
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=4)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    """Building this takes longer than reading a small photo. Without its own cache, threads can share it."""
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
