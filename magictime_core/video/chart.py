"""A picture of why the extractor chose its frames. Its type is large, as a node shows it at half this size or less."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.ImageColor import getrgb

from ..errors import MagicTimeError
from ..util.files import atomic, require_free, require_replaceable
from ..util.ownership import BLANK_SEAL, seal
from .analysis import Analysis
from .choice import even_frames
from .extract import Extraction
from .pictures import fit_frame

WIDTH, HEIGHT = 960, 800
LEFT, RIGHT, TOP, BOTTOM = 96, WIDTH - 24, 164, 420
STRIP_TOP, COLUMNS, THUMBNAIL = 484, 8, 160
TEXT, TITLE = 28, 36
PAPER, INK, GRID = "#1e1f24", "#e8e8ea", "#3c3e46"
CURVE, THRESHOLD, CUT, CHOSEN = "#9dbcea", "#e0b84c", "#ff6b5e", "#5fd38d"
BANDS = {
    "night": "#2f3c85",
    "infrared": "#6a3f8f",
    "flash": "#e8dc8a",
    "fog": "#4f8c94",
    "blocked": "#c9772e",
    "damaged": "#e05fb0",
    "fade": "#7a4248",
    "still": "#4a4c55",
}
FIRST_FORMAT = 1280, 440  # the size of the charts that had no seal


def shown_frames(indices: Sequence[int]) -> list[int]:
    """As many of them as the chart has room for."""
    return [indices[place] for place in even_frames(np.arange(len(indices)), min(len(indices), 2 * COLUMNS))]


def draw_chart(extraction: Extraction, frames: np.ndarray, threshold: float) -> np.ndarray:
    """Progress or differences along the clip, above `frames`, which are the pictures of the `shown_frames`."""
    image = Image.new("RGB", (WIDTH, HEIGHT), PAPER)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(TEXT)
    analysis, scan, indices = extraction.analysis, extraction.scan, extraction.indices
    edges = np.linspace(LEFT, RIGHT, extraction.info.frames + 1)  # frame i lies between edges i and i + 1
    centres = (edges[:-1] + edges[1:]) / 2

    dropped = analysis.dropped() if analysis else {"fade": scan.fades} if scan.fades else {}
    for reason, stretches in reversed(dropped.items()):
        for first, last in stretches:
            draw.rectangle((edges[first], TOP, max(edges[last + 1], edges[first] + 2), BOTTOM), BANDS[reason])
    if analysis:
        legend = {"progress": CURVE}
        _progress(draw, analysis, centres)
    else:
        legend = {"difference": CURVE, "threshold": THRESHOLD}
        _differences(draw, np.array(scan.scores), threshold)
    for x in edges[scan.cuts]:
        draw.line((x, TOP - 6, x, BOTTOM), CUT, 3)
    for x, progress in zip(centres[indices], analysis.progress_at(indices) if analysis else np.zeros(len(indices))):
        draw.ellipse((x - 8, _height(progress) - 8, x + 8, _height(progress) + 8), CHOSEN, PAPER, 2)
    for x, number, anchor in (LEFT, 0, "lt"), (RIGHT, extraction.info.frames - 1, "rt"):
        draw.text((x, BOTTOM + 16), f"frame {number}", INK, anchor=anchor)

    legend |= {"chosen": CHOSEN} | ({"cut": CUT} if scan.cuts else {}) | {reason: BANDS[reason] for reason in dropped}
    _heading(draw, extraction, legend)
    _thumbnails(image, draw, frames, shown_frames(indices))
    return np.array(image)


def _height(share: float) -> float:
    return BOTTOM - (BOTTOM - TOP) * share


def _heading(draw: ImageDraw.ImageDraw, extraction: Extraction, legend: dict[str, str]) -> None:
    ways = {"change": "at equal steps of change", "uniform": "at equal steps of time", "window": "in one window"}
    unchanged = extraction.analysis and extraction.analysis.warning
    way = "but no change was found" if unchanged else ways[extraction.strategy]
    title = f"{len(extraction.indices)} of {extraction.info.frames} frames, {way}"
    draw.text((24, 14), title, THRESHOLD if unchanged else INK, font=ImageFont.load_default(TITLE))
    x, y = 24.0, 84
    for label, colour in legend.items():
        width = 30 + draw.textlength(label)
        if x + width > RIGHT:
            x, y = 24, y + 38
        draw.rectangle((x, y - 11, x + 22, y + 11), colour)
        draw.text((x + 30, y), label, INK, anchor="lm")
        x += width + 26


def _axis(draw: ImageDraw.ImageDraw, labels: Sequence[str]) -> None:
    for share, label in zip(np.linspace(0, 1, len(labels)), labels):
        draw.line((LEFT, _height(share), RIGHT, _height(share)), GRID, 2)
        draw.text((LEFT - 12, _height(share)), label, INK, anchor="rm")


def _progress(draw: ImageDraw.ImageDraw, analysis: Analysis, centres: np.ndarray) -> None:
    _axis(draw, ["0%", "50%", "100%"])
    draw.line(list(zip(centres[analysis.numbers], map(_height, analysis.progress))), CURVE, 4, "curve")


def _differences(draw: ImageDraw.ImageDraw, scores: np.ndarray, threshold: float) -> None:
    """Where frames outnumber pixels, each column shows its highest score, so that no spike is lost."""
    ceiling = 20 * (max(scores.max(), threshold) // 20 + 1)
    _axis(draw, [f"{level:g}" for level in (0, ceiling / 2, ceiling)])
    firsts = np.arange(RIGHT - LEFT) * len(scores) // (RIGHT - LEFT)
    for x, score in enumerate(np.maximum.reduceat(scores, firsts), LEFT):
        draw.line((x, _height(score / ceiling), x, BOTTOM), CURVE)
    draw.line((LEFT, _height(threshold / ceiling), RIGHT, _height(threshold / ceiling)), THRESHOLD, 3)


def _thumbnails(image: Image.Image, draw: ImageDraw.ImageDraw, frames: np.ndarray, numbers: Sequence[int]) -> None:
    pitch, row_height = (WIDTH - 32) // COLUMNS, (HEIGHT - STRIP_TOP) // 2
    height = min(pitch - 4, math.ceil((pitch - 4) * 1.3 * frames.shape[1] / frames.shape[2]))
    for place, (frame, number) in enumerate(zip(frames, numbers)):
        x, y = 18 + place % COLUMNS * pitch, STRIP_TOP + place // COLUMNS * row_height
        image.paste(Image.fromarray(fit_frame(frame, pitch - 4, height)), (x, y))
        draw.text((x + pitch / 2 - 2, y + height + 8), str(number), INK, anchor="mt")


def check_chart(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".png":
        raise MagicTimeError(f"Cannot write {path}: the chart's name must end in .png.")
    (require_free if _is_first_format(path) else require_replaceable)(path, overwrite)


def _is_first_format(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.size == FIRST_FORMAT and not image.info and image.getpixel((0, 0)) == getrgb(PAPER)
    except (OSError, Image.DecompressionBombError):
        return False


def write_chart(path: Path, chart: np.ndarray) -> None:
    """The seal follows the picture's last chunk. Inside one, filling it in would break that chunk's checksum."""
    with atomic(path) as scratch:
        with scratch.open("wb") as file:
            Image.fromarray(chart).save(file, "PNG")
            file.write(BLANK_SEAL.encode())
        seal(scratch)
