"""The captioned clips that a trainer reads: from a folder with caption files, a table, or a dataset built here."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from ..errors import MagicTimeError
from ..files import check_version, folded, read_json
from ..tables import SPREADSHEET_SUFFIXES, Row, read_table
from ..video.clips import VIDEO_SUFFIXES, Box, Clip, find_clips
from .companions import (
    FILE_COLUMNS,
    ID_COLUMNS,
    caption_in,
    first_file,
    folder_tables,
    one_line,
    own_caption,
    rows_by_video,
)

Kind = Literal["timelapse", "ordinary"]

FORMAT_VERSION = 1
TABLE = "clips.csv"
INFO = "dataset.json"
EXPORT_FOLDER = "video"
CHRONOMAGIC_TABLE = "caption/ChronoMagic_train.csv"
KINDS: dict[str, Kind] = {"timelapse": "timelapse", "metamorphic": "timelapse", "ordinary": "ordinary"}
MAX_INFO_BYTES = 1 << 16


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
    table: Path | None = None


def read_manifest(path: Path, caption: str | None = None) -> Manifest:
    """Every clip with its caption, without opening any video. `caption` serves the clips that have none."""
    manifest = list_clips(path, one_line(caption or ""))
    if not manifest.clips:
        cause = next(iter(manifest.skipped.values()), "It holds no videos and no folders of numbered photos.")
        raise MagicTimeError(f"There are no clips in {path}. {cause}")
    if missing := [each.id for each in manifest.clips if not each.caption]:
        names = ", ".join(manifest.rows[name]["file"] or name if manifest.table else name for name in missing[:5])
        names += f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        fix = "Put a .txt file beside each clip, or a captions.csv with the columns `file` and `caption` in the folder"
        if manifest.table:
            column = "name" if "name" in manifest.rows[missing[0]] else "caption"
            fix = f"Type them under `{column}` in {manifest.table} and save it as CSV"
        raise MagicTimeError(f"{path}: no caption for {names}. {fix}, or give one for all with --caption.")
    return manifest


def list_clips(path: Path, fallback: str = "") -> Manifest:
    """The manifest as it stands, which may be empty or lack captions."""
    is_table = path.suffix.lower() in (".csv", ".tsv", *SPREADSHEET_SUFFIXES)
    table = first_file([path] if is_table else [path / TABLE, path / CHRONOMAGIC_TABLE])
    return _from_table(table, fallback) if table else _from_folder(path, fallback)


def read_info(dataset: Path) -> dict[str, Any]:
    """What a build recorded about its dataset, or nothing for any other folder."""
    path = dataset / INFO
    # Other trainers use this file name too, for JSON lines and tables of any size.
    if not path.is_file() or path.stat().st_size > MAX_INFO_BYTES or b"magictime_format" not in path.read_bytes():
        return {}
    if not isinstance(info := read_json(path), dict) or "magictime_format" not in info:
        return {}
    check_version(path, info["magictime_format"], FORMAT_VERSION)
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


def kind_by_folder(name: str) -> Kind | None:
    """Clips are ordinary if they lie under a folder called `ordinary`."""
    return "ordinary" if "ordinary" in PureWindowsPath(name.lower()).parts[:-1] else None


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


def _is_labelled(rows: Iterable[Row]) -> bool:
    """The authors' script writes 1 under `is_transmit` in every row, which therefore says nothing."""
    return any("kind" in row or kind_by_flag(row) == "timelapse" for row in rows)


def _described(name: str, clip: Clip, row: Row, labelled: bool, fallback: str) -> CaptionedClip:
    kind = read_kind(row) or (kind_by_flag(row) if labelled else None) or kind_by_folder(name)
    return CaptionedClip(name, clip, caption_in(row) or own_caption(clip.path) or fallback, row["title"], kind)


def _from_folder(source: Path, fallback: str) -> Manifest:
    paths = {relative_name(clip.path, source): clip.path for clip in find_clips(source)}
    rows = dict.fromkeys(paths, Row([], "")) | (rows_by_video(folder_tables(source), list(paths)) if paths else {})
    labelled = _is_labelled(rows.values())
    clips = [_described(name, _range_of(paths[name], row), row, labelled, fallback) for name, row in rows.items()]
    return Manifest(clips, rows=rows)


def _from_table(table: Path, fallback: str) -> Manifest:
    rows = read_table(table, ID_COLUMNS + FILE_COLUMNS)
    labelled, sources, videos = _is_labelled(rows), source_folder(table.parent), _videos_near(table)
    manifest, uses = Manifest(table=table), Counter[str]()
    for row in rows:
        check_version(table, row.integer("magictime_format") or 1, FORMAT_VERSION)
        name = row.first(*ID_COLUMNS, *FILE_COLUMNS) or row.where
        uses[name] += 1
        name = name if uses[name] == 1 else f"{name} ({uses[name]})"
        manifest.rows[name] = row
        if clip := _find_clip(row, sources, videos):
            manifest.clips.append(_described(name, clip, row, labelled, fallback))
        else:
            wanted = row.first(*FILE_COLUMNS, *ID_COLUMNS)
            manifest.skipped[name] = f"{row.where}: there is no video {wanted!r} in {sources}."
    return manifest


def _find_clip(row: Row, sources: Path, videos: dict[str, Path]) -> Clip | None:
    if clip := clip_in(row, sources):
        return clip
    if "magictime_format" in row:  # a dataset that has left its sources behind may have exported clips, already cut
        return Clip(videos[row["videoid"]]) if row["videoid"] in videos else None
    name = row.first(*FILE_COLUMNS, *ID_COLUMNS)
    video = videos.get(name) or videos.get(folded(name))
    return _range_of(video, row) if video else None


def _range_of(path: Path, row: Row) -> Clip:
    return Clip(path, row.integer("start_frame") or 0, row.integer("stop_frame"), read_crop(row))


def _videos_near(table: Path) -> dict[str, Path]:
    """Videos by name, with and without suffix, from where ChronoMagic and its like keep them."""
    folder = table.absolute().parent
    top = folder.parent if folder.name.lower() in ("caption", "captions") else folder
    places = filter(Path.is_dir, (folder, top / "clips", top / "videos", top / EXPORT_FOLDER))
    videos = [path for place in places for path in sorted(place.iterdir()) if path.suffix.lower() in VIDEO_SUFFIXES]
    named = {name: path for path in videos for name in (path.stem, path.name)}
    return {folded(name): path for name, path in named.items()} | named
