"""From a video to its shots."""

import logging
import math
from dataclasses import astuple, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..util.hashing import digest
from ..video import analysis as analysing
from ..video.analysis import Analysis, Samples, analyse, analyse_clip, analyse_thumbnails, scene_cuts
from ..video.clips import Box, Clip, ClipInfo
from ..video.cuts import THUMBNAIL, Scan, stream_thumbnails
from ..video.extract import Cascade
from ..video.one_scene import shows_one_scene
from ..video.read import probe, read_frames, size_within, stream_frames
from .duplicates import Signature, fingerprint
from .location import without_paths
from .screening import exact_crop, find_bars, is_blank, is_frozen
from .store import Store, StoreError, clip_key

MIN_SAMPLES, MAX_SAMPLES = 6, 32  # thumbnails by which one shot is judged

log = logging.getLogger(__name__)


class Shot(BaseModel):
    start: int
    stop: int
    crop: Box | None
    width: int
    height: int
    fault: str  # "blank", "frozen", "unrelated" or nothing
    fingerprint: str
    signature: str  # its key in the store

    def of(self, path: Path) -> Clip:
        return Clip(path, self.start, self.stop, self.crop)


class Split(BaseModel):
    VERSION: ClassVar[int] = 2
    shots: list[Shot] = []
    failure: str = ""


def split(path: Path, cascade: Cascade, store: Store, retry_failed: bool = False) -> Split:
    """The video's shots, or why it cannot be read. Either outcome is kept for as long as the file stays the same."""
    try:
        key = digest(clip_key(Clip(path)), astuple(cascade), analysing.VERSION)
    except OSError as error:
        return Split(failure=f"{path.name}: {error.strerror}.")
    found = store.load(Split, key)
    if found and not (found.failure and retry_failed):
        return found
    cascade.scan([])  # a model that fails to load is no fault of this video
    try:
        found = Split(shots=_read_shots(path, cascade, store))
    except StoreError:
        raise
    except (MagicTimeError, OSError) as error:
        found = Split(failure=without_paths(str(error), path.parent))
    store.save(key, found)
    return found


def analysis_of(clip: Clip, store: Store) -> Analysis:
    """What the trainer will find in the clip. Splitting leaves it behind for most shots. Any other is read now."""
    if not (found := store.load_arrays(Analysis, _analysis_key(clip))):
        store.save_arrays(_analysis_key(clip), found := analyse_clip(clip))
    return found


def _analysis_key(clip: Clip) -> str:
    return digest(clip_key(clip), analysing.VERSION)


def _read_shots(path: Path, cascade: Cascade, store: Store) -> list[Shot]:
    whole, info = Clip(path), probe(Clip(path))
    samples, is_paper = Samples(info.frames), cascade.name == "paper"
    frames = stream_frames(whole, damaged=samples.damaged) if is_paper else stream_thumbnails(whole, samples.damaged)
    scan = found = cascade.scan(samples.watch(frames))
    if samples.damaged:
        first = next(iter(samples.damaged.values()))
        log.warning("%s: skipping damaged frames, %d in all. %s.", path, len(samples.damaged), first)
    if not is_paper:  # a night, a hand or a bump of the tripod starts no new shot
        cuts = set(scene_cuts(samples, scan.cuts, scan.fades))
        scan = replace(scan, cuts=sorted(cuts), fades=[fade for cut, fade in scan.faded().items() if cut in cuts])
    shots = [_examine(path, info, frames, samples, store) for frames in scan.shots()]
    for shot in shots:
        if not (is_paper or shot.crop) and (analysis := _analyse_held(range(shot.start, shot.stop), samples, found)):
            store.save_arrays(_analysis_key(shot.of(path)), analysis)
    return shots


def _analyse_held(frames: range, samples: Samples, scan: Scan) -> Analysis | None:
    """What `analyse_clip` would give for a shot, if that can be had without decoding it again."""
    if len(frames) == samples.frames:
        return analyse(samples, scan.cuts, scan.fades)
    if len(samples.numbers) < samples.frames:
        return None
    damaged = {number - frames.start: samples.damaged[number] for number in frames if number in samples.damaged}
    return analyse_thumbnails(samples.thumbnails[frames.start : frames.stop], len(frames), damaged)


def _examine(path: Path, info: ClipInfo, frames: range, samples: Samples, store: Store) -> Shot:
    numbers, thumbnails = _sample(path, info, frames, samples)
    clip = Clip(path, frames.start, frames.stop, _crop(path, frames.start, thumbnails))
    left, top, right, bottom = clip.crop or (0, 0, info.width, info.height)
    bars = left / info.width, top / info.height
    rows, columns = thumbnails.shape[1:3]
    across, down = (min(math.ceil(bar * side), (side - 1) // 2) for bar, side in zip(bars, (columns, rows)))
    inside = thumbnails[:, down : rows - down, across : columns - across]
    fault = "blank" if is_blank(inside) else "frozen" if is_frozen(inside) else ""
    # A whole folder has passed this test already, but may hold snapshots beside its time-lapse.
    if not fault and path.is_dir() and len(frames) < info.frames and not shows_one_scene(replace(clip, crop=None)):
        fault = "unrelated"
    store.save_arrays(key := clip_key(clip), Signature.of(thumbnails, numbers, bars))
    return Shot(
        start=frames.start,
        stop=frames.stop,
        crop=clip.crop,
        width=right - left,
        height=bottom - top,
        fault=fault,
        fingerprint=fingerprint(thumbnails, bars),
        signature=key,
    )


def _sample(path: Path, info: ClipInfo, frames: range, samples: Samples) -> tuple[list[int], np.ndarray]:
    """The numbers and thumbnails of some frames, evenly spread over a shot."""
    places = _spread(range(*np.searchsorted(samples.numbers, [frames.start, frames.stop])))
    if len(places) >= min(len(frames), MIN_SAMPLES):
        return samples.numbers[places].tolist(), samples.thumbnails[places]
    numbers = _spread(frames)  # a short shot in a long video falls between those held
    return numbers, read_frames(Clip(path), numbers, size_within(info, THUMBNAIL), damaged={})


def _crop(path: Path, number: int, samples: np.ndarray) -> Box | None:
    if not any(bars := find_bars(samples)):
        return None
    left, top, right, bottom = crop = exact_crop(read_frames(Clip(path), [number])[0], bars, samples.shape[1:3])
    return crop if (left or top) and left < right and top < bottom else None


def _spread(numbers: range) -> list[int]:
    positions = np.linspace(0, len(numbers) - 1, min(MAX_SAMPLES, len(numbers))).round().astype(int)
    return [numbers[position] for position in positions]
