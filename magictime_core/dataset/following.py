"""Finding the shots of the last build again, so that edits follow the pictures that they were made for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..video.clips import Clip
from ..video.cuts import THUMBNAIL, stream_thumbnails
from ..video.read import probe, size_within, stream_frames
from .duplicates import FINE_SIDE, PARTS, Signature, find_duplicates, same_change, shrink
from .store import Store

SAME_FRAME = 6  # the root mean square difference, in levels, that encoding a frame again may cause
FEWEST_LANDMARKS = 3
BLOCK = 256  # frames compared at once


class Origin(BaseModel):
    """Where a shot's pictures are. A video that was rejected before it had any shots has an empty range."""

    file: str
    content: str  # the file's hash
    start: int = 0
    stop: int = 0
    width: int = 0  # of the whole frame
    fingerprint: str = ""
    signature: str = ""
    lost: bool = False  # its file now holds other pictures, and the user has been told

    @property
    def frames(self) -> range:
        return range(self.start, self.stop)


@dataclass(frozen=True)
class Move:
    """An old shot is now the new one of this number, and its frame n is now frame n * stretch + offset."""

    to: int
    offset: float = 0
    stretch: float = 1


def follow(
    old: Mapping[str, Origin], new: Sequence[Origin], edited: Collection[str], root: Path, store: Store
) -> dict[str, Move]:
    """Where each old shot is now, by its id. Only those that were `edited` are searched for in files that changed."""
    moves: dict[str, Move] = {}
    taken: set[int] = set()

    def claim(found: Iterable[tuple[str, Move]]) -> None:
        for name, move in found:
            if name not in moves and move.to not in taken:
                moves[name] = move
                taken.add(move.to)

    def missing() -> dict[str, Origin]:
        return {name: old[name] for name in edited if name in old and old[name].signature and name not in moves}

    claim(_in_the_same_content(old, new, edited))
    copies = list(_copies(missing(), new, taken, store))
    claim((name, move) for name, move in copies if move.stretch == 1)
    claim(_trimmed(missing(), new, root, store))  # before copies at another speed, which a slight trim resembles
    claim(copies)
    return moves


def overlap(first: range, second: range) -> float:
    shared = min(first.stop, second.stop) - max(first.start, second.start)
    return max(0, shared) / max(1, max(first.stop, second.stop) - min(first.start, second.start))


def _in_the_same_content(
    old: Mapping[str, Origin], new: Sequence[Origin], edited: Collection[str]
) -> Iterator[tuple[str, Move]]:
    """A file may have moved, and other settings may cut it elsewhere. The shot is the one that holds its middle."""
    files: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, shot in enumerate(new):
        files[shot.content][shot.file].append(number)
    found = []
    for name, shot in old.items():
        for file, numbers in files.get(shot.content, {}).items():
            after = bisect_right(numbers, (shot.start + shot.stop) // 2, key=lambda number: new[number].start)
            if (shared := overlap(shot.frames, new[numbers[after - 1]].frames)) >= 0.5:
                renamed = PurePosixPath(file).name != PurePosixPath(shot.file).name
                found.append(((file != shot.file, name not in edited, renamed, -shared), name, numbers[after - 1]))
    return ((name, Move(number)) for _, name, number in sorted(found))


def _copies(
    old: Mapping[str, Origin], new: Sequence[Origin], taken: Collection[int], store: Store
) -> Iterator[tuple[str, Move]]:
    """Whole shots in a file that was encoded again, resized or cut down."""
    names, free = list(old), [number for number in range(len(new)) if number not in taken]
    shots = [*old.values(), *(new[number] for number in free)] if old else []
    for copy, original in sorted(duplicates_among(shots, store).items()):
        if original < len(names) <= copy:
            stretch = len(shots[copy].frames) / len(shots[original].frames)
            offset = shots[copy].start - shots[original].start * stretch
            yield names[original], Move(free[copy - len(names)], offset, stretch)


def duplicates_among(shots: Sequence[Origin], store: Store) -> dict[int, int]:
    def parts_of(number: int) -> np.ndarray:
        signature = store.load_arrays(Signature, shots[number].signature)
        return signature.parts if signature else np.full((PARTS, FINE_SIDE, FINE_SIDE, 3), np.nan)  # matches nothing

    return find_duplicates([shot.fingerprint for shot in shots], parts_of)


def _trimmed(old: Mapping[str, Origin], new: Sequence[Origin], root: Path, store: Store) -> Iterator[tuple[str, Move]]:
    """Shots that have lost or gained frames, in a file of the same name."""
    wanted: dict[str, dict[str, Signature]] = defaultdict(dict)
    contents, files = {shot.content for shot in new}, defaultdict(list)
    for name, shot in old.items():
        if shot.content not in contents and (signature := store.load_arrays(Signature, shot.signature)):
            wanted[PurePosixPath(shot.file).stem][name] = signature
    for number, shot in enumerate(new):
        files[shot.file].append(number)
    for file, numbers in files.items():
        if signatures := wanted.get(PurePosixPath(file).stem):
            with suppress(MagicTimeError):
                for name, offset in _offsets(Clip(root / file), signatures).items():
                    moved = range(old[name].start + offset, old[name].stop + offset)
                    yield name, Move(max(numbers, key=lambda number: overlap(moved, new[number].frames)), offset)


def _offsets(video: Clip, signatures: Mapping[str, Signature]) -> dict[str, int]:
    """By how many frames each shot has moved, if enough of its landmarks agree on that."""
    distances = _distances(video, np.concatenate([each.landmarks for each in signatures.values()]))
    bounds, offsets = np.cumsum([len(each.numbers) for each in signatures.values()]), {}
    for (name, signature), rows in zip(signatures.items(), np.split(distances, bounds[:-1])):
        offset, found = _best_offset(rows, signature.numbers)
        if len(found) >= FEWEST_LANDMARKS:
            size, numbers = size_within(probe(video), THUMBNAIL), (signature.numbers[found] + offset).tolist()
            frames = shrink(stream_frames(video, size, numbers, rough=True, damaged={}))
            if same_change(signature.landmarks[found], frames):  # and not another subject before the same camera
                offsets[name] = offset
    return offsets


def _distances(video: Clip, landmarks: np.ndarray) -> np.ndarray:
    """The root mean square difference of each landmark from each frame."""
    flat, frames, blocks = landmarks.reshape(len(landmarks), -1).astype(float), stream_thumbnails(video, {}), []
    while block := list(islice(frames, BLOCK)):
        others = shrink(block).reshape(len(block), -1).astype(float)
        squares = np.square(flat).sum(axis=1)[:, None] + np.square(others).sum(axis=1) - 2 * flat @ others.T
        blocks.append(np.sqrt(squares.clip(0) / flat.shape[1]).astype(np.float32))
    return np.hstack(blocks)


def _best_offset(distances: np.ndarray, numbers: np.ndarray) -> tuple[int, list[int]]:
    """Each landmark proposes the offset of its nearest frame. The one that suits most of them wins, with those."""
    limits = np.minimum(SAME_FRAME, 1.2 * distances.min(axis=1) + 0.1)

    def suited(offset: int) -> list[int]:
        there = ((row, number) for row, number in enumerate(numbers + offset) if 0 <= number < distances.shape[1])
        return [row for row, number in there if distances[row, number] <= limits[row]]

    proposals = (distances.argmin(axis=1) - numbers).tolist()
    best = max(proposals, key=lambda offset: (len(suited(offset)), proposals.count(offset)))
    return best, suited(best)
