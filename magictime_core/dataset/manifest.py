"""The captioned clips that a trainer reads: from a folder with caption files, a table, or a dataset built here."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from ..errors import MagicTimeError
from ..files import check_version, read_json, read_text
from ..tables import Row, read_table
from ..video.clips import VIDEO_SUFFIXES, Box, Clip, find_clips

Kind = Literal["timelapse", "ordinary"]

FORMAT_VERSION = 1
TABLE = "clips.csv"
INFO = "dataset.json"
EXPORT_FOLDER = "video"
CHRONOMAGIC_TABLE = "caption/ChronoMagic_train.csv"
ID_COLUMNS = ("videoid", "video_id", "id")
FILE_COLUMNS = ("file", "file_name", "filename", "video", "path")
CAPTION_COLUMNS = ("caption", "prompt", "text", "name", "description")
KINDS: dict[str, Kind] = {"timelapse": "timelapse", "metamorphic": "timelapse", "ordinary": "ordinary"}
MAX_CAPTION_BYTES = 1 << 16


@dataclass(frozen=True)
class CaptionedClip:
    id: str
    clip: Clip
    caption: str
    title: str = ""
    kind: Kind | None = None  # None is unlabelled


@dataclass
class Manifest:
    clips: list[CaptionedClip] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by id
    rows: dict[str, Row] = field(default_factory=dict)  # the table's other cells, by id


def read_manifest(path: Path, caption: str | None = None) -> Manifest:
    """Every clip with its caption, without opening any video. `caption` serves the clips that have none."""
    manifest = list_clips(path, " ".join((caption or "").split()))
    if not manifest.clips:
        cause = next(iter(manifest.skipped.values()), "It holds no videos and no folders of numbered photos.")
        raise MagicTimeError(f"There are no clips in {path}. {cause}")
    if missing := [each.id for each in manifest.clips if not each.caption]:
        names = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        fix = "Fill in the empty cells" if manifest.rows else "Put a .txt file of the same name beside each clip"
        raise MagicTimeError(f"{path}: no caption for {names}. {fix}, or give one for all with --caption.")
    return manifest


def list_clips(path: Path, fallback: str = "") -> Manifest:
    """The manifest as it stands, which may be empty or lack captions."""
    tables = [path] if path.suffix.lower() in (".csv", ".tsv") else [path / TABLE, path / CHRONOMAGIC_TABLE]
    table = next(filter(Path.is_file, tables), None)
    return _from_table(table, fallback) if table else _from_folder(path, fallback)


def read_info(dataset: Path) -> dict[str, Any]:
    """What a build recorded about its dataset, or nothing for any other folder."""
    info = read_json(dataset / INFO) if (dataset / INFO).is_file() else None
    if not isinstance(info, dict) or "magictime_format" not in info:
        return {}  # other trainers use this file name too
    check_version(dataset / INFO, info["magictime_format"], FORMAT_VERSION)
    return info


def source_folder(dataset: Path) -> Path:
    """The folder that the file names in a dataset's table are relative to."""
    info = read_info(dataset)
    places = [(dataset.resolve() / str(info[key])).resolve() for key in ("source", "absolute_source") if key in info]
    holding = [place for place in places if (place / str(info.get("first_video", ""))).exists()]
    return [*holding, *places, dataset][0]


def clip_in(row: Row, sources: Path) -> Clip | None:
    """The frames that a row names, or None if there is no such file."""
    name = row.first(*FILE_COLUMNS, *ID_COLUMNS)
    path = PureWindowsPath(name)  # which takes either kind of slash
    if path.anchor or ".." in path.parts:
        raise MagicTimeError(f"{row.where}: {name!r} points outside {sources}. Name files relative to it.")
    found = sources.joinpath(*path.parts)
    return _range_of(found, row) if path.parts and os.path.exists(found) else None  # noqa: PTH110 (never raises)


def beside(clip: Path, suffix: str) -> Path:
    """Where a clip's companion file would be. A folder's name has no suffix to replace."""
    clip = clip.absolute()
    return clip.with_name((clip.name if clip.is_dir() else clip.stem) + suffix)


def own_caption(clip: Path) -> str:
    """The text of the clip's caption file, or nothing if it has none."""
    files = [beside(clip, ".txt"), beside(clip, ".TXT"), Path(f"{clip}.txt"), clip / "caption.txt"]
    file = next(filter(Path.is_file, files), None)
    return " ".join(read_text(file, MAX_CAPTION_BYTES).split()) if file else ""


def kind_by_folder(name: str) -> Kind | None:
    """Clips are ordinary if they lie under a folder called `ordinary`."""
    return "ordinary" if "ordinary" in name.lower().split("/")[:-1] else None


def relative_name(clip: Path, source: Path) -> str:
    return clip.resolve().name if clip == source else clip.relative_to(source).as_posix()


def read_kind(row: Row) -> Kind | None:
    spelling = re.sub(r"[\s_-]", "", row["kind"].lower())
    if spelling and spelling not in KINDS:
        raise MagicTimeError(f"{row.where}: kind must be timelapse or ordinary, not {row['kind'][:40]!r}.")
    return KINDS.get(spelling)


def read_crop(row: Row) -> Box | None:
    if not row["crop"]:
        return None
    if not (match := re.fullmatch(r"(\d{1,6})[ ,]+(\d{1,6})[ ,]+(\d{1,6})[ ,]+(\d{1,6})", row["crop"])):
        raise MagicTimeError(f"{row.where}: crop must be four numbers: left, top, right and bottom.")
    left, top, right, bottom = map(int, match.groups())
    return left, top, right, bottom


def kind_by_flag(row: Row) -> Kind | None:
    """ChronoMagic's `is_transmit` is 0 for a clip that is sampled from end to end, and 1 for any other."""
    spelling = re.sub(r"[.,]0+$", "", row["is_transmit"].lower())
    flags: dict[str, Kind | None] = {"": None, "0": "timelapse", "false": "timelapse"}
    flags |= {"1": "ordinary", "true": "ordinary"}
    if spelling not in flags:
        raise MagicTimeError(f"{row.where}: is_transmit must be 0 or 1, not {row['is_transmit'][:40]!r}.")
    return flags[spelling]


def _from_folder(source: Path, fallback: str) -> Manifest:
    named = {relative_name(clip.path, source): clip for clip in find_clips(source)}
    return Manifest(
        [
            CaptionedClip(name, clip, own_caption(clip.path) or fallback, kind=kind_by_folder(name))
            for name, clip in named.items()
        ]
    )


def _from_table(table: Path, fallback: str) -> Manifest:
    rows = read_table(table, ID_COLUMNS + FILE_COLUMNS)
    # The authors' script writes 1 in every row, which therefore says nothing.
    labelled = any("kind" in row or kind_by_flag(row) == "timelapse" for row in rows)
    sources, videos = source_folder(table.parent), _videos_near(table)
    manifest, uses = Manifest(), Counter[str]()
    for row in rows:
        check_version(table, row.integer("magictime_format") or 1, FORMAT_VERSION)
        name = row.first(*ID_COLUMNS, *FILE_COLUMNS)
        clip = _find_clip(row, sources, videos)
        uses[name] += 1
        name = name if uses[name] == 1 else f"{name} ({uses[name]})"
        manifest.rows[name or row.where] = row
        if clip is None:
            wanted = row.first(*FILE_COLUMNS, *ID_COLUMNS)
            manifest.skipped[name or row.where] = f"{row.where}: there is no video {wanted!r} in {sources}."
            continue
        kind = read_kind(row) or (kind_by_flag(row) if labelled else None)
        caption = " ".join(row.first(*CAPTION_COLUMNS).split()) or own_caption(clip.path) or fallback
        manifest.clips.append(CaptionedClip(name, clip, caption, row["title"], kind))
    return manifest


def _find_clip(row: Row, sources: Path, videos: dict[str, Path]) -> Clip | None:
    if clip := clip_in(row, sources):
        return clip
    if "magictime_format" in row:  # a dataset that has left its sources behind may have exported clips, already cut
        return Clip(videos[row["videoid"]]) if row["videoid"] in videos else None
    video = videos.get(row.first(*FILE_COLUMNS, *ID_COLUMNS))
    return _range_of(video, row) if video else None


def _range_of(path: Path, row: Row) -> Clip:
    return Clip(path, row.integer("start_frame") or 0, row.integer("stop_frame"), read_crop(row))


def _videos_near(table: Path) -> dict[str, Path]:
    """Videos by name, with and without suffix, from where ChronoMagic and its like keep them."""
    folder = table.absolute().parent
    top = folder.parent if folder.name.lower() in ("caption", "captions") else folder
    places = filter(Path.is_dir, (folder, top / "clips", top / "videos", top / EXPORT_FOLDER))
    videos = [path for place in places for path in sorted(place.iterdir()) if path.suffix.lower() in VIDEO_SUFFIXES]
    return {name: path for path in videos for name in (path.stem, path.name)}
