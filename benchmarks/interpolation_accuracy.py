"""Interpolation beside cross-fading, on frames withheld from uncut clips.

python -m benchmarks.interpolation_accuracy CLIP... [--size 256]
"""

from pathlib import Path

import numpy as np
import typer

from magictime_core.video.choice import even_frames
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, read_frames
from magictime_core.video.retime import resample

GAP, MOST_KEPT = 3, 16


def gain(clip: Clip, size: int) -> float:
    """Decibels of PSNR over cross-fading, keeping one frame in three from the whole length of the clip."""
    info = probe(clip)
    kept = min(MOST_KEPT, (info.frames - 1) // GAP + 1)
    truth = read_frames(clip, even_frames(info.times, (kept - 1) * GAP + 1), (size, size))
    withheld = np.flatnonzero(np.arange(len(truth)) % GAP)
    before, share = withheld // GAP * GAP, (withheld % GAP / GAP)[:, None, None, None]
    faded = ((1 - share) * truth[before] + share * truth[before + GAP]).round()
    ours = np.stack(list(resample(truth[::GAP], np.arange(len(truth)) / GAP)))[withheld].astype(float)
    return float(10 * np.log10(np.square(faded - truth[withheld]).mean() / np.square(ours - truth[withheld]).mean()))


def main(clips: list[Path], size: int = 256) -> None:
    gains = {path.stem: gain(Clip(path), size) for path in clips}
    print(", ".join(f"{name} {value:+.2f}" for name, value in gains.items()))
    print(f"Mean gain over cross-fading: {np.mean(list(gains.values())):+.2f} dB")


if __name__ == "__main__":
    typer.run(main)
