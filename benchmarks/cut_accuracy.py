"""Precision and recall of the default cascade beside PySceneDetect, on labelled clips.

    python -m benchmarks.cut_accuracy FOLDER                  score a folder that has a clips.csv
    python -m benchmarks.cut_accuracy FOLDER --from SOURCES   first splice such a folder from photos and uncut videos

clips.csv has the columns `file`, `cuts` (first frames of new shots) and `crossfades` (ranges such as 38-49).
"""

import csv
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from magictime_core.video.clips import PHOTO_SUFFIXES, Clip
from magictime_core.video.extract import scan_clip
from magictime_core.video.pictures import read_picture
from magictime_core.video.read import probe, read_frames
from magictime_core.video.write import write_video

WIDTH, HEIGHT = 256, 144
TROUBLES = ("none", "flicker", "flash", "dusk", "nights", "shake", "shadows")


def film(source: Path, length: int, rng: np.random.Generator) -> np.ndarray:
    """Part of a video, or a photo in which a patch grows while the camera drifts."""
    if source.suffix.lower() not in PHOTO_SUFFIXES:
        frames = probe(Clip(source)).frames
        return read_frames(
            Clip(source), np.linspace(0, min(frames, 2 * length) - 1, length, dtype=int), (WIDTH, HEIGHT)
        )
    photo = read_picture(source, 2 * WIDTH, 2 * HEIGHT)
    y, x = np.ogrid[: 2 * HEIGHT, : 2 * WIDTH]
    distance = np.hypot(x - WIDTH * rng.uniform(0.6, 1.4), y - HEIGHT)[..., None]
    drift = rng.choice([0, 0, 1]) * rng.uniform(-0.2, 0.2, 2)
    shot = []
    for moment in np.linspace(0, 1, length):
        grown = Image.fromarray(np.where(distance < moment * HEIGHT * 0.7, photo[::-1, ::-1, ::-1], photo))
        left, top = (0.2 + drift * moment) * (2 * WIDTH, 2 * HEIGHT)
        shot.append(grown.resize((WIDTH, HEIGHT), box=(left, top, left + 1.19 * WIDTH, top + 1.19 * HEIGHT)))
    return np.stack(shot)


def disturb(shot: np.ndarray, trouble: str, rng: np.random.Generator) -> np.ndarray:
    """Add one of the things that are not cuts."""
    shot, middle = shot.astype(np.float32), len(shot) // 2
    if trouble == "flicker":
        shot *= rng.uniform(0.6, 1.3, (len(shot), 1, 1, 1))
    elif trouble == "flash":
        shot[middle : middle + rng.integers(1, 3)] += rng.uniform(120, 255)
    elif trouble == "dusk":
        shot *= np.interp(range(len(shot)), [middle - 3, middle + 3], [1, 0.15])[:, None, None, None]
    elif trouble == "nights":
        shot[middle - 5 : middle + 5] *= rng.uniform(0, 0.15)
        shot[middle - 5 : middle + 5, 30:36, 40:46] = 255  # a lamp
    elif trouble == "shake":
        shot = np.stack([np.roll(frame, rng.integers(-3, 4, 2), (0, 1)) for frame in shot])
    elif trouble == "shadows":
        clouds = (Image.fromarray(rng.uniform(0.5, 1.1, (3, 4)).astype(np.float32)) for _ in shot)
        shot *= np.stack([cloud.resize((WIDTH, HEIGHT)) for cloud in clouds])[..., None]
    return shot.clip(0, 255)


def splice(sources: list[Path], folder: Path, clips: int, seed: int) -> None:
    """Clips of four shots each, joined by cuts or, one time in four, by a cross-fade. Every fifth has black bars."""
    rng = np.random.default_rng(seed)
    table = [("file", "cuts", "crossfades")]
    for number in range(clips):
        frames, cuts, fades = [], [], []
        for source in rng.choice(sources, 4, replace=False):
            shot = list(disturb(film(source, rng.integers(40, 70), rng), rng.choice(TROUBLES), rng))
            if frames and rng.random() < 0.25:
                length = rng.integers(4, 15)
                fades.append(f"{len(frames) - length}-{len(frames) - 1}")
                for back, share in zip(range(-length, 0), np.linspace(0, 1, length + 2)[1:]):
                    frames[back] += share * (shot.pop(0) - frames[back])
            elif frames:
                cuts.append(str(len(frames)))
            frames += shot
        bars = [(0, 0), (0, 0) if number % 5 else (64, 64), (0, 0)]
        write_video(folder / f"{number}.mp4", (np.pad(frame.round().astype(np.uint8), bars) for frame in frames), 24)
        table.append((f"{number}.mp4", " ".join(cuts), " ".join(fades)))
    with (folder / "clips.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(table)


def score(folder: Path, detect: Callable[[Path], list[int]]) -> Counter[str]:
    """A cut must be found at its exact frame, and a cross-fade anywhere inside it, once."""
    counts: Counter[str] = Counter()
    for row in csv.DictReader((folder / "clips.csv").read_text(encoding="utf-8").splitlines()):
        found = set(detect(folder / row["file"]))
        truths = [("cuts", int(cut), int(cut)) for cut in row["cuts"].split()]
        truths += [("fades", int(a), int(b) + 1) for a, b in (fade.split("-") for fade in row["crossfades"].split())]
        for kind, first, last in truths:
            match = sorted(found & set(range(first, last + 1)))[:1]
            counts.update({kind: 1, f"{kind} found": len(match)})
            found -= set(match)
        counts["false"] += len(found)
    return counts


def detectors() -> dict[str, Callable[[Path], list[int]]]:
    from scenedetect import AdaptiveDetector, ContentDetector, detect

    return {
        "MagicTime": lambda path: scan_clip(Clip(path)).cuts,
        "PySceneDetect Content": lambda path: [a.frame_num for a, _ in detect(str(path), ContentDetector())[1:]],
        "PySceneDetect Adaptive": lambda path: [a.frame_num for a, _ in detect(str(path), AdaptiveDetector())[1:]],
    }


def main(
    folder: Path, sources: Annotated[Path | None, typer.Option("--from")] = None, clips: int = 30, seed: int = 0
) -> None:
    if sources:
        splice(sorted(sources.iterdir()), folder, clips, seed)
    for name, detect in detectors().items():
        counts = score(folder, detect)
        right = counts["cuts found"] + counts["fades found"]
        precision, recall = right / max(1, right + counts["false"]), right / (counts["cuts"] + counts["fades"])
        print(f"{name}: precision {precision:.2f}, recall {recall:.2f}, {dict(counts)}")


if __name__ == "__main__":
    typer.run(main)
