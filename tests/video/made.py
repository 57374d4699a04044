"""Pictures and files whose right reading is known. Files come from the ffmpeg program, not from our own writer."""

import shutil
import subprocess

import numpy as np
from PIL import Image

from tests.harness.comfyui import unavailable

BARS = np.array([[191, 191, 191], [191, 191, 0], [0, 191, 191], [0, 191, 0], [191, 0, 191], [191, 0, 0], [0, 0, 191]])
BARS = np.concatenate([BARS, [[20, 20, 20]]]).astype(np.uint8)


def numbered(count, width=128, height=64):
    """Frames with colour bars above their own number in binary."""
    bits = (np.arange(count)[:, None] >> np.arange(8) & 1) * 255
    cells = np.stack([np.broadcast_to(BARS, (count, 8, 3)), bits[..., None].repeat(3, -1)], 1).astype(np.uint8)
    return cells[:, np.arange(height) * 2 // height][:, :, np.arange(width) * 8 // width]


def cells(frame, row):
    height, width = frame.shape[:2]
    return frame[height * (1 + 2 * row) // 4, (2 * np.arange(8) + 1) * width // 16].astype(int)


def numbers(frames):
    return [int((cells(frame, 1)[:, 1] > 127) @ (1 << np.arange(8))) for frame in frames]


def colour_error(frame):
    return np.abs(cells(frame, 0) - BARS).max()


def scene(seed, width=96, height=64):
    """A picture with detail at several scales."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 8, 24)]
    return np.mean([layer.resize((width, height)) for layer in layers], 0).astype(np.uint8)


def shot(seed, length=20):
    """A scene in which a disc grows."""
    y, x = np.ogrid[-32:32, -48:48]
    inside, outside = scene(seed + 1000), scene(seed)
    return np.stack([np.where(np.hypot(x, y)[..., None] < r, inside, outside) for r in np.linspace(4, 20, length)])


def ffmpeg(*arguments, data=None):
    if not shutil.which("ffmpeg"):
        unavailable("ffmpeg is not on the PATH.")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def encoded(path, frames, options="-pix_fmt yuv420p"):
    height, width = frames[0].shape[:2]
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r 25 -i -"
    ffmpeg(*source.split(), *options.split(), path, data=np.asarray(frames).tobytes())
    return path
