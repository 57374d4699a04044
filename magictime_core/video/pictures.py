"""Photos, as a viewer shows them."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from ..errors import MagicTimeError
from .clips import Box, Size

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")  # Pillow hands some others to external programs


def read_picture(path: Path, width: int, height: int, crop: Box | None = None) -> np.ndarray:
    """Any photo as upright sRGB [height, width, 3]: scaled to cover that size, then cropped in the centre."""
    with _open(path) as image:
        full_width, full_height = _upright_size(image)
        left, top, right, bottom = crop or (0, 0, full_width, full_height)
        scale = 2 * max(width / (right - left), height / (bottom - top))
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))  # JPEG decodes smaller
        profile = image.info.get("icc_profile")
        image.info.pop("exif", None)  # already read; Pillow would write it out again, and fails on some cameras' tags
        upright = _eight_bits_opaque(ImageOps.exif_transpose(image))
    if crop:
        shrunk = upright.width / full_width
        upright = upright.crop((left * shrunk, top * shrunk, right * shrunk, bottom * shrunk))
    return np.array(_srgb(_cover(upright, width, height), profile))


def picture_size(path: Path) -> Size:
    with _open(path) as image:
        return _upright_size(image)


def fit_frame(frame: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scale a frame to cover a size, then crop its centre."""
    return np.array(_cover(Image.fromarray(frame), width, height))


def encode_picture(frame: np.ndarray, format: str, **options: int) -> str:
    """A picture file in base64, to put in a page or a request."""
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format, **options)
    return base64.b64encode(buffer.getvalue()).decode()


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # phones take 108 megapixels
            image = Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
        with image:
            yield image
    except Image.DecompressionBombError as error:
        raise MagicTimeError(f"{path} has over 178 megapixels, the limit for a picture. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise MagicTimeError(f"{path} is not a picture that can be read. Save it as JPEG or PNG.") from error
    except (OSError, ValueError, TypeError, SyntaxError) as error:
        raise MagicTimeError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _upright_size(image: Image.Image) -> Size:
    # Pillow already reports a TIFF's size upright.
    on_its_side = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size


def _eight_bits_opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white instead of scaling them
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _cover(image: Image.Image, width: int, height: int) -> Image.Image:
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones save Display P3. Like a viewer, ignore a profile that is damaged or does not suit the picture."""
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")
