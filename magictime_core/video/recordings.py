"""Finding the recordings in a folder, and a reason for every file that is not part of one."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import MagicTimeError
from ..util.lists import first_few
from .clips import PHOTO_SUFFIXES, VIDEO_SUFFIXES, Clip, LeftOut, chapters, natural_order
from .one_scene import shows_one_scene
from .photos import PhotoFolder, read_folder, read_folders

RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".gpr", ".iiq", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw"}
    | {".rw2", ".rwl", ".sr2", ".srw", ".x3f"}
)
SIDECARS = {
    "text or a table": ".csv .description .json .jsonl .log .md .ods .toml .tsv .txt .xls .xlsx .yaml .yml",
    "subtitles": ".ass .srt .vtt",
    "a camera's small copy of a video": ".lrf .lrv .thm",
    "a camera's or a program's notes": ".aae .bdm .bup .cpi .ctg .db .dop .ifo .ini .moi .mpl .pgi .pp3 .xml .xmp",
}
SIDECAR_REASONS = {suffix: reason for reason, suffixes in SIDECARS.items() for suffix in suffixes.split()}
MAX_NAMED = 10  # files that `find_clips` warns of by name

log = logging.getLogger(__name__)


@dataclass
class Inventory:
    """Each file under a source is in one of `clips`, or in `left_out` by itself or by its folder."""

    clips: list[Clip] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def find_recordings(source: Path, exclude: Path | None = None, one_scene: bool = True) -> Inventory:
    """The file itself, or every video, animation and sequence of photos under a folder, in natural order.

    `exclude` is a folder not to enter. `one_scene` leaves out folders of unrelated pictures. No video is opened.
    """
    if not source.exists():
        raise MagicTimeError(f"{source} does not exist.")
    if not source.is_dir():
        return Inventory([Clip(source)])
    found = Inventory()
    taken: set[Path] = set()  # files that belong to a recording that was found already
    for folder, files in _walk(source, exclude, found.left_out):
        pictures, photos = read_folders(folder), read_folder(folder).photos
        if _is_new_sequence(folder, photos, taken):
            taken.update(photos)
            if not one_scene or shows_one_scene(Clip(folder)):
                found.clips.append(Clip(folder))
            else:
                reason = f"not one scene over time: its {len(photos)} pictures show different things"
                found.left_out.append(LeftOut(folder, reason))
        videos = [path for path in files if _is_video(path, pictures)]
        taken.update(chapter for path in videos for chapter in chapters(path)[1:])
        found.clips += [Clip(path) for path in videos if path not in taken]
        taken.update(videos)
        developed = {path.stem for path in files if path.suffix.lower() in PHOTO_SUFFIXES}
        found.left_out += [_why_not(path, pictures, developed) for path in files if path not in taken]
    return found


def find_clips(source: Path, one_scene: bool = True) -> list[Clip]:
    """The recordings alone, with a warning for whatever else may be missed."""
    found = find_recordings(source, one_scene=one_scene)
    missed = [each for each in found.left_out if not each.sidecar]
    for each in missed[:MAX_NAMED]:
        log.warning("%s is left out: %s.", each.path, each.reason)
    if missed[MAX_NAMED:]:
        log.warning("%d more files in %s are left out.", len(missed[MAX_NAMED:]), source)
    return found.clips


def recording_in(source: Path) -> Clip:
    """The recording that somebody means: `source` itself, or else the only one under it, as on a camera's card."""
    if not source.is_dir() or read_folder(source).photos:
        return Clip(source)
    clips = find_recordings(source).clips
    if len(clips) > 1:
        names = first_few([str(clip) for clip in clips])
        raise MagicTimeError(f"{source} holds {len(clips):,} recordings. Name one of them: {names}.")
    if not clips:
        return Clip(source)  # reading it says what is missing
    log.info("Reading %s.", clips[0])
    return clips[0]


def _walk(source: Path, exclude: Path | None, left_out: list[LeftOut]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files. Those that are not entered are added to `left_out`."""

    def unlisted(error: OSError) -> None:  # no cause to stop: cards and disks have folders that nobody may read
        left_out.append(LeftOut(Path(error.filename), f"the folder cannot be read: {error.strerror}"))

    seen, excluded = set(), exclude and exclude.resolve()
    for name, subfolders, names in os.walk(source, onerror=unlisted, followlinks=True):
        folder = Path(name)
        paths = sorted((folder / each for each in sorted(subfolders + names)), key=natural_order)
        folders = set(subfolders)
        subfolders.clear()
        if (real := folder.resolve()) in seen:
            left_out.append(LeftOut(folder, "the same folder as another, through a link", sidecar=True))
        elif real != excluded or folder == source:
            seen.add(real)
            left_out += [LeftOut(path, "hidden", sidecar=True) for path in paths if path.name.startswith(".")]
            visible = [path for path in paths if not path.name.startswith(".")]
            subfolders += [path.name for path in visible if path.name in folders]
            yield folder, [path for path in visible if path.name not in folders]


def _is_new_sequence(folder: Path, photos: tuple[Path, ...], taken: set[Path]) -> bool:
    """A camera's folders go by their parent's name only when there are several to join."""
    if len(photos) < 2 or not taken.isdisjoint(photos):
        return False
    return photos[0].parent == folder or len({path.parent for path in photos}) > 1


def _is_video(path: Path, pictures: PhotoFolder) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES or (path in pictures.headers and pictures.headers[path].animated)


def _why_not(path: Path, pictures: PhotoFolder, developed: set[str]) -> LeftOut:
    suffix = path.suffix.lower()
    if path in pictures.left_out:
        return pictures.left_out[path]
    if suffix in PHOTO_SUFFIXES:
        fault = pictures.headers[path].fault if path in pictures.headers else "cannot be opened"
        return LeftOut(path, f"it {fault}" if fault else "a single picture, not a sequence")
    if suffix in RAW_SUFFIXES and path.stem in developed:
        return LeftOut(path, "the RAW file of the photo of the same name", sidecar=True)
    if suffix in RAW_SUFFIXES:
        return LeftOut(path, "a RAW photo, which must first be developed to JPEG or TIFF")
    if suffix in SIDECAR_REASONS:
        return LeftOut(path, SIDECAR_REASONS[suffix], sidecar=True)
    return LeftOut(path, "its name does not end like a video's or a photo's")
