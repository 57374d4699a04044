"""A folder of photos as a recording: which of its pictures belong, and their frames."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import MagicTimeError
from ..util.threads import ahead, frame_threads
from .animations import is_animation
from .clips import PHOTO_SUFFIXES, VIDEO_SUFFIXES, Box, Clip, LeftOut, OnDamage, Size
from .pictures import UnreadablePictureError, open_picture, picture_size, read_picture, upright_size, white_level
from .shooting_order import LAST_NUMBER, in_shooting_order, shooting_time

CARD_FOLDER = re.compile(r"[1-9]\d\d[A-Z\d_]{5}")  # as the DCF standard names them: 100CANON, 101_PANA
THUMBNAIL_ENDING = re.compile(r"(\.mp4|[-_. ]\D*)$")  # as in a.mp4.jpg and a-poster.jpg
FEW = 2  # pictures of one name and size, which make no series of their own
WHITE_SAMPLES = 16


@dataclass(frozen=True)
class Header:
    """What a picture file tells without being decoded. One that does not open has only a `fault`."""

    size: Size | None = None
    time: datetime | None = None
    animated: bool = False
    fault: str = ""


@dataclass(frozen=True, eq=False)
class PhotoFolder:
    """`photos` are in the order of shooting, damaged ones included. `headers` has every picture, photo or not."""

    photos: tuple[Path, ...]
    headers: dict[Path, Header]
    left_out: dict[Path, LeftOut]

    @cached_property
    def size(self) -> Size:
        """That of most of the photos."""
        sizes = Counter(size for path in self.photos if (size := self.headers[path].size))
        if not sizes:
            first = self.photos[0]
            raise MagicTimeError(f"No photo in {first.parent} can be read: {first.name} {self.headers[first].fault}.")
        usual = sizes.most_common(1)[0][0]
        with suppress(UnreadablePictureError):  # a PNG may keep its orientation behind its pixels
            return picture_size(next(path for path in self.photos if self.headers[path].size == usual))
        return usual

    @cached_property
    def white(self) -> int | None:
        """One white level for all, or the nights of a 16-bit recording would pass for 12-bit days."""
        levels = []
        for path in self.photos[:: 1 + len(self.photos) // WHITE_SAMPLES]:
            with suppress(UnreadablePictureError), open_picture(path) as image:
                levels.append(white_level(image))
        return max(levels, default=None)


def read_folder(folder: Path) -> PhotoFolder:
    """The folder's own photos or, if it has none, those of the folders that a camera filled one after another."""
    own = read_folders(folder)
    cards = read_folders(*_card_folders(folder)) if len(own.photos) < 2 else own
    return cards if cards.photos else own


def photo_frames(clip: Clip, numbers: np.ndarray, size: Size, rough: bool, on_damage: OnDamage) -> Iterator[np.ndarray]:
    """The photos at rising `numbers`. The next one in the clip that decodes stands in for one that does not."""
    folder = read_folder(clip.path)
    white, frames = folder.white, range(len(folder.photos))[clip.start : clip.stop]

    def read(number: int) -> np.ndarray | UnreadablePictureError:
        path = folder.photos[number]
        crop = clip.crop and _crop_in(folder.headers[path].size or folder.size, clip.crop, folder.size)
        try:
            return read_picture(path, *size, crop, rough, white)
        except UnreadablePictureError as error:
            return error

    stand_in, serves_until = None, -1  # one search serves a whole run of damaged photos
    for number, frame in zip(numbers.tolist(), ahead(read, numbers.tolist(), frame_threads())):
        if isinstance(frame, np.ndarray):
            yield frame
            continue
        if number >= serves_until:
            for other in chain(range(number + 1, frames.stop), range(number - 1, frames.start - 1, -1)):
                if isinstance(found := read(other), np.ndarray):
                    stand_in, serves_until = found, other if other > number else frames.stop
                    break
        if stand_in is None:
            raise MagicTimeError(f"No photo of {clip} can be read: {frame.reason}.")
        on_damage(number, frame.reason)
        yield stand_in.copy()


def _crop_in(own: Size, crop: Box, shown: Size) -> Box:
    """A crop of the clip's frames, in the pixels of a photo of any size that is scaled to cover them."""
    scale = min(own[0] / shown[0], own[1] / shown[1])
    x, y = ((side - scale * frame_side) / 2 for side, frame_side in zip(own, shown))
    left, top, right, bottom = (round(edge * scale + margin) for edge, margin in zip(crop, (x, y, x, y)))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _card_folders(folder: Path) -> tuple[Path, ...]:
    """Outside DCIM the names must also end alike, in letters, or folders named after days would be joined."""
    cards = sorted(path for path in folder.iterdir() if CARD_FOLDER.fullmatch(path.name) and os.access(path, os.R_OK))
    endings = {path.name[3:] for path in cards}
    alike = len(endings) == 1 and not min(endings).isdecimal()
    return tuple(filter(Path.is_dir, cards)) if alike or folder.absolute().name.upper() == "DCIM" else ()


def read_folders(*folders: Path) -> PhotoFolder:
    """The pictures that lie directly in these folders.

    Each shot of a recording asks for them again, so looking at every file each time would take quadratic time.
    A folder's own date shows that files came or went. A photo that is rewritten in place is noticed at once in a
    small folder, and after a second for each thousand files in a large one.
    """
    memo = _memo(folders, tuple((status.st_ino, status.st_mtime_ns) for status in map(Path.stat, folders)))
    if not memo.contents or time.monotonic() >= memo.trusted_until:
        stamps = dict(chain.from_iterable(map(_stamps, folders)))
        if not memo.contents or stamps != memo.stamps:
            memo.contents, memo.stamps = _sort_out([Path(name) for name in sorted(stamps)]), stamps
        memo.trusted_until = time.monotonic() + len(stamps) // 1000
    return memo.contents


@dataclass
class _Memo:
    contents: PhotoFolder | None = None
    stamps: dict[str, tuple[int, int]] | None = None
    trusted_until: float = 0


@lru_cache(maxsize=32)
def _memo(_folders: tuple[Path, ...], _version: object) -> _Memo:
    return _Memo()


def _stamps(folder: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # a link that leads in a circle, or a file that has just gone
                if not entry.name.startswith(".") and entry.is_file():
                    status = entry.stat()
                    yield entry.path, (status.st_size, status.st_mtime_ns)


def _sort_out(files: Sequence[Path]) -> PhotoFolder:
    headers = {path: _read_header(path) for path in files if path.suffix.lower() in PHOTO_SUFFIXES}
    stills = {path: header for path, header in headers.items() if not header.animated}
    videos = [
        path for path in files if path.suffix.lower() in VIDEO_SUFFIXES or (path in headers and path not in stills)
    ]
    left_out: dict[Path, LeftOut] = {}
    for rule in (lambda rest: _thumbnails(rest, videos)), _second_formats, _unordered, _strays:
        left_out |= {each.path: each for each in rule(stills)}
        stills = {path: header for path, header in stills.items() if path not in left_out}
    photos = in_shooting_order({path: header.time for path, header in stills.items()})
    return PhotoFolder(tuple(photos), headers, left_out)


def _read_header(path: Path) -> Header:
    try:
        with open_picture(path) as image:
            exif = Image.Image.getexif(image)  # a PNG's own method decodes all of it, to look behind the pixels
            return Header(upright_size(image, exif), shooting_time(exif), is_animation(image))
    except UnreadablePictureError as error:
        return Header(fault=error.fault)


def _thumbnails(stills: dict[Path, Header], videos: Sequence[Path]) -> Iterator[LeftOut]:
    """A picture with a shooting time is a photo, even if a phone kept a short video of the same name."""
    named = {video.with_suffix(""): video for video in videos}
    for path, header in stills.items() if named else ():
        video = named.get(path.with_suffix("")) or named.get(path.parent / THUMBNAIL_ENDING.sub("", path.stem))
        if video and not header.time:
            yield LeftOut(path, f"a thumbnail of {video.name}", sidecar=True)


def _second_formats(stills: dict[Path, Header]) -> Iterator[LeftOut]:
    kept: dict[str, Path] = {}
    for path in sorted(stills, key=lambda path: (not stills[path].size, PHOTO_SUFFIXES.index(path.suffix.lower()))):
        if (first := kept.setdefault(str(path).removesuffix(path.suffix), path)) is not path:
            yield LeftOut(path, f"{first.name} is read in its place, as it has the same name", sidecar=True)


def _unordered(stills: dict[Path, Header]) -> Iterator[LeftOut]:
    """Among numbered photos, one without a number is a cover or a logo. Where none has one, times will do."""
    unnumbered = [path for path in stills if not LAST_NUMBER.search(path.stem)]
    for path in unnumbered:
        if len(stills) - len(unnumbered) > 1:
            yield LeftOut(path, "not one of the photos beside it: its name has no number")
        elif not stills[path].time:
            yield LeftOut(path, "a picture with no number in its name and no shooting time, so it has no place in time")


def _strays(stills: dict[Path, Header]) -> Iterator[LeftOut]:
    """Such as logo-512.png. A photo that differs only in its name or only in its size still belongs."""
    kinds = {path: (re.sub(r"\d+", "0", path.stem), header.size) for path, header in stills.items() if header.size}
    counts = Counter(kinds.values())
    series = [kind for kind, count in counts.items() if count > FEW]
    names, sizes = {name for name, _ in series}, {size for _, size in series}
    for path, (name, size) in kinds.items():
        if series and name not in names and size not in sizes:
            yield LeftOut(path, "not one of the photos beside it: it differs in both name and size")
