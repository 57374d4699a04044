"""The pictures on the README's first screen, as the product makes them with its defaults.

python -m benchmarks.pictures docs/images
"""

import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from magictime_core import Pipeline, retime
from magictime_core.video.write import write_video

from .directing import Case
from .films import truth
from .raw_recordings import Recording

SIDE, SECONDS, FPS = 144, 3, 12
FILM = {"seconds": SECONDS, "fps": FPS}
HOLD = "0 -> 1 @80% -> 1"


def raw_and_clean() -> list[np.ndarray]:
    """Drawn footage, shot for a week with nights, flicker, a hand and bumps."""
    source = list(map(Image.fromarray, truth(Case(3), parts=4, size=2 * SIDE)))
    photos = np.stack(list(Recording(source, ("night", "flicker", "hand", "bump"), seed=0, side=SIDE).photos()))
    with tempfile.TemporaryDirectory() as folder:
        for number, photo in enumerate(photos):
            Image.fromarray(photo).save(Path(folder, f"{number}.jpg"), quality=90)
        return [photos[:: len(photos) // (SECONDS * FPS) + 1], retime(folder, progress=HOLD, **FILM).frames]


def main(out: Path) -> None:
    mini, tower = Pipeline.from_pretrained("mini"), "a yellow tower is built"
    panels = {
        "prompt": [mini("a red flower blooms", progress=HOLD, **FILM).frames],
        "raw-week": raw_and_clean(),
        "both-ways": [mini(tower, progress=way).frames for way in ("even", "reverse")],
    }
    for name, clips in panels.items():
        frames = np.concatenate([[Image.fromarray(each).resize((SIDE, SIDE)) for each in clip] for clip in clips], 2)
        write_video(out / f"{name}.gif", frames, len(frames) / SECONDS)


if __name__ == "__main__":
    typer.run(main)
