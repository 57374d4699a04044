"""Cascade preprocessing without a model: a pixel test proposes cuts, and the picture's structure confirms them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise, product
from statistics import median

import numpy as np
from PIL import Image

from .clips import Clip
from .fades import find_fades
from .false_cuts import is_bump, is_interruption
from .read import probe, size_within, stream_frames
from .resemblance import SIDE, Looks, products

DIFFERENCE = 4.0  # mean change in levels, of 255, that proposes a cut
SIMILARITY = 0.5  # the resemblance below which two frames show different things
LASTING = 3  # frames on each side of a cut, none of which may resemble any on the other side
JUMP, JUMP_RATIO = 0.25, 4  # a jump cut loses this much resemblance, and this many times what any step near it loses
STEADY_LIGHT = 1.1  # a greater change of brightness could itself explain a jump
HELD = 0.97  # the resemblance that noise and flicker leave to a picture that is held for several frames
REPEATS = 4  # frames for which a change of frame rate holds a picture; a slideshow holds it longer
BLACK_PEAK = 20  # the brightest spot of a black frame, in levels
FADE_FRAMES, FADED_LEVEL = 48, 32  # beside black, frames this near and this dim count as part of a fade to it
BLOCK, MARGIN = 2048, 256  # frames judged at once, and the context kept on either side of them
THUMBNAIL = 128


@dataclass
class Scan:
    """`scores[i]` is the pixel difference between frames i - 1 and i. `cuts` holds the first frame of each new shot.

    A cross-fade counts as one cut at its middle; `fades` holds the first and last mixed frame of each.
    `black` holds the frames that are black, or nearly so in a fade to or from black.
    """

    scores: list[float] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)
    fades: list[tuple[int, int]] = field(default_factory=list)
    black: list[int] = field(default_factory=list)

    def faded(self) -> dict[int, tuple[int, int]]:
        """The cross-fades, by the cut that stands for each."""
        return {_middle(*fade): fade for fade in self.fades}

    def shots(self) -> list[range]:
        """The frames of each shot, without those that a cross-fade mixes, and without black at either end."""
        mixed = {cut: (first, last + 1) for cut, (first, last) in self.faded().items()}
        gaps = [mixed.get(cut, (cut, cut)) for cut in self.cuts]
        starts, stops = [0, *(stop for _, stop in gaps)], [*(start for start, _ in gaps), len(self.scores)]
        black = set(self.black)
        return [_trimmed(range(start, stop), black) for start, stop in zip(starts, stops) if stop > start]


def stream_thumbnails(clip: Clip, damaged: dict[int, str] | None = None) -> Iterator[np.ndarray]:
    """Every frame, small and in the clip's own shape, at little more than the cost of decoding."""
    return stream_frames(clip, size_within(probe(clip), THUMBNAIL), rough=True, damaged=damaged)


def square_thumbnail(frame: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize((SIDE, SIDE), Image.Resampling.BOX))


def find_cuts(frames: Iterable[np.ndarray], difference: float = DIFFERENCE, similarity: float = SIMILARITY) -> Scan:
    """Scan uint8 RGB frames of any size in one pass, holding a bounded number of thumbnails."""
    source = map(square_thumbnail, frames)
    scan = Scan()
    held: list[np.ndarray] = []
    offset = 0  # the number of the first frame held
    while True:
        done = len(scan.scores) - offset
        held += islice(source, done + BLOCK + MARGIN - len(held))
        if len(held) == done:
            return scan
        stop = done + BLOCK if len(held) == done + BLOCK + MARGIN else len(held)
        block = _scan_block(np.stack(held), difference, similarity)
        scan.scores += block.scores[done:stop]
        scan.cuts += [offset + cut for cut in block.cuts if done <= cut < stop]
        scan.fades += [(offset + a, offset + b) for a, b in block.fades if done <= _middle(a, b) < stop]
        scan.black += [offset + number for number in block.black if done <= number < stop]
        dropped = max(0, stop - MARGIN)
        held, offset = held[dropped:], offset + dropped


def _trimmed(shot: range, black: set[int]) -> range:
    """A shot that is all black stays, so that it can be rejected by name."""
    shown = [number for number in shot if number not in black]
    return range(shown[0], shown[-1] + 1) if shown else shot


def _middle(first: int, last: int) -> int:
    return (first + last + 1) // 2


def _scan_block(thumbnails: np.ndarray, difference: float, similarity: float) -> Scan:
    looks = Looks(thumbnails)
    fades = [
        (first, last)
        for first, last in find_fades(looks, similarity)
        if not is_interruption(looks, first - 1, last + 1, similarity)
    ]
    cuts = [
        cut
        for cut in _hard_cuts(thumbnails, looks, difference, similarity)
        if not any(first - 1 <= cut <= last + 2 for first, last in fades)
    ]
    scores = [0.0, *map(_difference, thumbnails, thumbnails[1:])]
    return Scan(scores, sorted(cuts + [_middle(*fade) for fade in fades]), fades, _black_frames(thumbnails, looks))


def _black_frames(thumbnails: np.ndarray, looks: Looks) -> list[int]:
    """Stricter than `looks.blank`, to keep a seedling on a black ground."""
    black = thumbnails.max((1, 2, 3)) <= BLACK_PEAK
    lit = np.where(looks.blank, 0, looks.brightness)
    for marks, levels, shown in (black, looks.brightness, lit), (black[::-1], looks.brightness[::-1], lit[::-1]):
        for start in np.flatnonzero(marks[:-1] & ~marks[1:]) + 1:
            ahead = slice(start, start + FADE_FRAMES)
            dim = levels[ahead] < min(FADED_LEVEL, shown[ahead].max() / 3)
            marks[ahead] |= np.logical_and.accumulate(dim)
    return np.flatnonzero(black).tolist()


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first.astype(np.int16) - second).sum() / first.size)


def _hard_cuts(thumbnails: np.ndarray, looks: Looks, difference: float, similarity: float) -> list[int]:
    """Black and white frames show nothing, so the frames on either side of them are compared with each other."""
    shown = np.flatnonzero(~looks.blank).tolist()
    pictures = _new_pictures(looks, shown)
    cuts: list[int] = []
    for position in range(2, len(shown) - 1):  # one stray frame at either end is not a shot
        before, after = shown[max(0, position - LASTING - 1) : position], shown[position : position + LASTING + 1]
        last, first = before[-1], after[0]
        if (
            _difference(thumbnails[last], thumbnails[first]) > difference
            and _is_cut(looks, before, after, similarity)
            and not _is_next_slide(looks, pictures, last, first, similarity)
            and not is_bump(looks, last, first)
            and not is_interruption(looks, last, first, similarity)
        ):
            cuts = [*(cuts[:-1] if cuts and cuts[-1] == last else cuts), first]
    return cuts


def _new_pictures(looks: Looks, shown: list[int]) -> list[int]:
    """The frames that do not merely repeat a picture."""
    pictures = shown[:1]
    for number in shown:
        if products(looks.structure[pictures[-1]], looks.structure[number]) < HELD:
            pictures.append(number)
    return pictures


def _is_next_slide(looks: Looks, pictures: list[int], last: int, first: int, similarity: float) -> bool:
    """Where each picture is held, every step stands out among the frames. It must do so among the pictures too."""
    place = bisect_left(pictures, first)
    earlier, later = pictures[max(0, place - LASTING - 1) : place], pictures[place : place + LASTING + 1]
    steps = list(pairwise(earlier + later))
    if len(steps) < LASTING or later[:1] != [first]:
        return False
    brief = median(two - one for one, two in steps) <= REPEATS
    one_scene = brief or 2 * sum(looks.same_scene(*step, similarity) for step in steps) > len(steps)
    # A texture may be scrambled at one step in several, while its colours stay in place.
    others = (step for step in steps if step[1] != first)
    restless = looks.same_layout(last, first) and any(looks.unrelated(*step, similarity) for step in others)
    return one_scene and (restless or not _is_cut(looks, [*earlier[:-1], last], later, similarity))


def _is_cut(looks: Looks, before: list[int], after: list[int], similarity: float) -> bool:
    """Whether the picture changes for good between two runs of frames, and by more than it does within them."""
    last, first = before[-1], after[0]
    if products(looks.structure[last], looks.structure[first]) > 1 - JUMP:
        return False
    usual = [1 - looks.resemblance(*step) for run in (before, after) for step in pairwise(run)]
    if 1 - looks.resemblance(last, first) < median(usual) + JUMP / 2:
        return False
    pairs = list(product(before[-LASTING:], after[:LASTING]))
    kept, closest = max((looks.resemblance(*pair), pair) for pair in pairs)
    lost = 1 - kept
    # Quick motion scrambles detail but leaves the colours where they were. Such a change must stand out further.
    same_layout, adjacent = looks.same_layout(last, first), first == last + 1
    if same_layout and not adjacent:  # the same place, after a night in which things moved
        return False
    needed = JUMP_RATIO * median(usual) if same_layout else median(usual) + JUMP / 2
    if lost > needed and looks.unrelated(*closest, similarity) and looks.unrelated(last, first, similarity):
        return True
    same_light = adjacent and looks.relighting(last, first) < STEADY_LIGHT
    return same_light and lost > max(JUMP, JUMP_RATIO * max(usual))
