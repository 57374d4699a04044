"""A picture of why the extractor chose its frames."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .choice import even_frames
from .extract import Extraction
from .pictures import fit_frame

WIDTH, HEIGHT = 1280, 440
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 24, 84, 270
STRIP_TOP, STRIP_HEIGHT, MOST_THUMBNAILS = 330, 80, 16
PAPER, INK, GRID = "#1e1f24", "#e8e8ea", "#3c3e46"
SCORE, THRESHOLD, CUT, FADE, CHOSEN = "#7f9cc4", "#e0b84c", "#ff6b5e", "#7a4248", "#5fd38d"


def draw_chart(extraction: Extraction, frames: np.ndarray, threshold: float) -> np.ndarray:
    """Scores, cuts and chosen frames along the clip, above thumbnails of the chosen `frames`."""
    image = Image.new("RGB", (WIDTH, HEIGHT), PAPER)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(14)
    edges = np.linspace(LEFT, RIGHT, extraction.info.frames + 1)  # frame i lies between edges i and i + 1
    centres = (edges[:-1] + edges[1:]) / 2

    _heading(draw, extraction, threshold)
    for first, last in extraction.scan.fades:
        draw.rectangle((edges[first], TOP, edges[last + 1], BOTTOM), FADE)
    _scores(draw, np.array(extraction.scan.scores), threshold)
    for x in edges[extraction.scan.cuts]:
        draw.line((x, TOP - 6, x, BOTTOM), CUT, 2)
    for x in centres[extraction.indices]:
        draw.ellipse((x - 4, BOTTOM - 4, x + 4, BOTTOM + 4), CHOSEN)

    shown = even_frames(np.arange(len(frames)), min(len(frames), MOST_THUMBNAILS))
    pitch = (RIGHT - LEFT) / len(shown)
    width = max(1, int(min(pitch - 4, STRIP_HEIGHT * extraction.info.width / extraction.info.height)))
    for place, position in enumerate(shown):
        x, number = LEFT + (place + 0.5) * pitch, extraction.indices[position]
        draw.line((centres[number], BOTTOM, x, STRIP_TOP), CHOSEN)
        image.paste(Image.fromarray(fit_frame(frames[position], width, STRIP_HEIGHT)), (int(x - width / 2), STRIP_TOP))
        draw.text((x, STRIP_TOP + STRIP_HEIGHT + 6), str(number), INK, anchor="mt")
    return np.array(image)


def _heading(draw: ImageDraw.ImageDraw, extraction: Extraction, threshold: float) -> None:
    title = f"{len(extraction.indices)} of {extraction.info.frames} frames: {extraction.strategy}, {extraction.reason}"
    draw.text((LEFT, 14), title, INK, font=ImageFont.load_default(20))
    legend = {
        "difference from the frame before": SCORE,
        f"proposed as a cut above {threshold:g}": THRESHOLD,
        f"confirmed cuts: {len(extraction.scan.cuts)}": CUT,
        f"of which cross-fades: {len(extraction.scan.fades)}": FADE,
        "chosen frames": CHOSEN,
    }
    x: float = LEFT
    for label, colour in legend.items():
        draw.rectangle((x, 50, x + 12, 62), colour)
        draw.text((x + 18, 56), label, INK, anchor="lm")
        x += draw.textlength(label) + 48


def _scores(draw: ImageDraw.ImageDraw, scores: np.ndarray, threshold: float) -> None:
    """Where frames outnumber pixels, each column shows its highest score, so that no spike is lost."""
    ceiling = 20 * (max(scores.max(), threshold) // 20 + 1)

    def height(score: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * score / ceiling

    for level in np.linspace(0, ceiling, 5):
        draw.line((LEFT, height(level), RIGHT, height(level)), GRID)
        draw.text((LEFT - 10, height(level)), f"{level:g}", INK, anchor="rm")
    firsts = np.arange(RIGHT - LEFT) * len(scores) // (RIGHT - LEFT)
    for x, score in enumerate(np.maximum.reduceat(scores, firsts), LEFT):
        draw.line((x, height(score), x, BOTTOM), SCORE)
    draw.line((LEFT, height(threshold), RIGHT, height(threshold)), THRESHOLD)
