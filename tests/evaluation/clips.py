"""Clips whose truth is known, and the controls that must not pass for a transformation."""

import numpy as np
from PIL import Image

from magictime_core.video.write import write_video

TIMES = np.linspace(0, 1, 16)


def scenery(seed=0, size=128):
    coarse = np.random.default_rng(seed).integers(40, 200, (16, 16, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))


def discs(background, radii, colours=((230, 40, 40),) * 16, across=0.5):
    """A disc in front of a background. Radii and its place `across` are shares of the picture's side."""
    y, x = (np.indices(background.shape[:2]) + 0.5) / len(background) - 0.5
    inside = np.hypot(x + 0.5 - np.reshape(across, (-1, 1, 1)), y)[..., None] < np.reshape(radii, (-1, 1, 1, 1))
    return np.where(inside, np.reshape(colours, (-1, 1, 1, 3)), background).astype(np.uint8)


def growing(seed=0, size=128, radius=0.3):
    return discs(scenery(seed, size), 0.08 + (radius - 0.08) * TIMES)


def frozen(frames):
    return frames[[len(frames) // 2] * 16]


def filmed(frames, pan=0.0, zoom=0.0, shake=0.0):
    """The centre of a clip through a moving camera. Moves are shares of the view."""
    random, (height, width), seen = np.random.default_rng(0), frames.shape[1:3], []
    for frame, time in zip(frames, np.linspace(0, 1, len(frames))):
        side = 0.7 * min(height, width) / (1 + zoom * time)
        x, y = np.array([width, height]) / 2 + side * np.add([pan * (time - 0.5), 0], random.uniform(-shake, shake, 2))
        box = (x - side / 2, y - side / 2, x + side / 2, y + side / 2)
        seen.append(Image.fromarray(frame).resize((128, 128), Image.Resampling.BICUBIC, box))
    return np.stack(seen)


def exposed(frames, gains):
    return (frames * np.reshape(gains, (-1, 1, 1, 1))).clip(0, 255).astype(np.uint8)


def noisy(frames):
    return (frames + np.random.default_rng(0).normal(0, 12, frames.shape)).clip(0, 255).astype(np.uint8)


def shuffled(frames):
    return np.random.default_rng(0).permutation(frames)


def on_plain_ground(frames, times=2):
    """The clip in the middle of a black picture whose sides are `times` as long."""
    rows, columns = (round(side * (times - 1) / 2) for side in frames.shape[1:3])
    return np.pad(frames, [(0, 0), (rows, rows), (columns, columns), (0, 0)])


def blended(first, second, shares):
    return (first + np.reshape(shares, (-1, 1, 1, 1)) * (second.astype(float) - first)).round().astype(np.uint8)


JOINS = {
    "cut": lambda first, second: blended(first, second, TIMES > 0.5),
    "short cross-fade": lambda first, second: blended(first, second, (3 * TIMES - 1).clip(0, 1)),
    "long cross-fade": lambda first, second: blended(first, second, TIMES),
}
CONTROLS = {
    "frozen": frozen,
    "pan": lambda frames: filmed(frozen(frames), pan=0.4),
    "zoom": lambda frames: filmed(frozen(frames), zoom=0.5),
    "shake": lambda frames: filmed(frozen(frames), shake=0.04),
    "flicker": lambda frames: exposed(frozen(frames), np.random.default_rng(0).uniform(0.6, 1.4, 16)),
    "exposure drift": lambda frames: exposed(frozen(frames), 0.5 + 0.9 * TIMES),
    "noise": lambda frames: noisy(frozen(frames)),
}


def write_methods(root, names=("rose", "ice", "tower", "dough")):
    """Two folders of clips with the same names: in `magic` the subject grows, in `plain` the camera pans."""
    for seed, name in enumerate(names):
        clip = growing(seed, radius=0.25 + 0.03 * seed)
        write_video(root / "magic" / f"{name}.mp4", clip, 8, {"prompt": f"a {name}", "adapters": "magic"})
        write_video(root / "plain" / f"{name}.mp4", CONTROLS["pan"](clip)[:, :96, :96], 8, {"prompt": f"a {name}"})
    return root / "plain", root / "magic"
