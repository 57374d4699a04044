"""Whether `mini` keeps its changes when it is taught two that contradict them.

python -m benchmarks.keeping OUT [--start-from mini] [--steps 700] [--share 0.5]
"""

from pathlib import Path

import numpy as np
import typer

from magictime_core import Pipeline
from magictime_core.video.write import write_video
from training.config import load_config
from training.mini.bundle import UNWATCHED
from training.mini.footage import example
from training.mini.judge import judge
from training.mini.scores import trials
from training.recipe import train

TURNS, CLOSES = "a red tower turns blue", "a pink flower closes"
SEEDS, SAMPLING_STEPS = range(3000, 3008), 5


def repainted(seed: int) -> np.ndarray:
    """In `mini`'s own footage, no subject ever changes colour."""
    red, blue = (example("tower", colour, span=(1, 1), seed=seed)[0] for colour in ("red", "blue"))
    return np.linspace(red.astype(float), blue.astype(float), 48).round().astype(np.uint8)


def red_to_blue(frames: np.ndarray) -> float:
    """How much of the picture was red at first and is blue at last, less how much went the other way."""
    first, last = (frame[..., 0].astype(int) - frame[..., 2] for frame in (frames[0], frames[-1]))
    return float(np.mean((first > 60) & (last < -60)) - np.mean((first < -60) & (last > 60)))


def report(name: str, adapters: str) -> None:
    pipeline = Pipeline.from_pretrained("mini", adapters=() if adapters == "mini" else adapters)
    old = trials(pipeline, SEEDS, "auto", steps=SAMPLING_STEPS)
    turns, closes = (
        [pipeline(text, seed=n, steps=SAMPLING_STEPS).frames for n in SEEDS[:2]] for text in (TURNS, CLOSES)
    )
    print(name, ", ".join(f"{each.colour} {each.subject} {each.verdict.change:.2f}" for each in old))
    print(f"  old prompts {np.mean([each.verdict.change for each in old]):.2f}", end=", ")
    print(f"turns blue {np.mean(list(map(red_to_blue, turns))) / red_to_blue(repainted(0)):.2f}", end=", ")
    print(f"closes {-np.mean([judge(frames).change for frames in closes]):.2f}", flush=True)


def main(out: Path, start_from: str = "mini", steps: int = 700, share: float = 0.5) -> None:
    for seed in range(4):
        for caption, frames in (TURNS, repainted(seed)), (CLOSES, example("flower", "pink", (1, 0), seed=seed)):
            path = out / "clips" / f"{caption} {seed}.mp4"
            write_video(path, frames, 24)
            path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    settings = {"data": out / "clips", "out": out / "adapters", "start_from": start_from, "rehearsal_share": share}
    train(load_config(overrides=UNWATCHED | settings | {"spatial": {"steps": steps}, "temporal": {"steps": steps}}))
    report("After:", str(out / "adapters"))
    report("Before:", start_from)


if __name__ == "__main__":
    typer.run(main)
