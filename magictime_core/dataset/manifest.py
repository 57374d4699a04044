"""The captioned clips that a trainer reads: from a folder with caption files, a table, or a dataset built here."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Literal

from ..errors import MagicTimeError
from ..util.files import check_version, folded
from ..util.lists import first_few
from ..util.tables import SPREADSHEET_SUFFIXES, Row
from ..video.clips import VIDEO_SUFFIXES, Box, Clip
from ..video.read import probe
from ..video.recordings import find_clips
from .location import FORMAT_VERSION, read_info, source_folder
from .sidecars import (
    FILE_COLUMNS,
    ID_COLUMNS,
    caption_in,
    first_file,
    one_line,
    own_caption,
    read_caption_table,
    rows_by_video,
)
from .sources import Sources
from .spreadsheets import NameIndex

Kind = Literal["timelapse", "ordinary"]

TABLE = "clips.csv"
EXPORT_FOLDER = "video"
CHRONOMAGIC_TABLE = "caption/ChronoMagic_train.csv"
KINDS: dict[str, Kind] = {"timelapse": "timelapse", "metamorphic": "timelapse", "ordinary": "ordinary"}
ANSWERS = dict.fromkeys(("yes", "y", "x", "1", "true"), "yes") | dict.fromkeys(("no", "n", "0", "false"), "no")
RANGE_COLUMNS = "start_frame", "stop_frame", "crop"
CLIP_COLUMNS = (*RANGE_COLUMNS, "kind", "is_transmit", "keep", "weight", "title", "category", "main_category")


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
    dropped: list[CaptionedClip] = field(default_factory=list)  # those with `no` under `keep`
    rows: dict[str, Row] = field(default_factory=dict)  # the table's other cells, by id
    table: Path | None = None


def read_manifest(path: Path, caption: str | None = None) -> Manifest:
    """Every clip with its caption. `caption` serves the clips that have none."""
    manifest = list_clips(path, one_line(caption or ""))
    for each in (each for each in manifest.clips if not each.caption):
        try:
            probe(each.clip)  # nobody should have to caption a file that cannot be read
        except MagicTimeError as error:
            manifest.skipped[each.id] = str(error)
    manifest.clips = [each for each in manifest.clips if each.id not in manifest.skipped]
    if not manifest.clips:
        empty = "Each has `no` under `keep`." if manifest.dropped else "It holds no videos and no folders of photos."
        cause = next(iter(manifest.skipped.values()), empty)
        raise MagicTimeError(f"There are no clips in {path}. {cause}")
    if missing := [each.id for each in manifest.clips if not each.caption]:
        names = first_few([manifest.rows[name]["file"] or name for name in missing] if manifest.table else missing)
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
    manifest = _from_table(table, fallback) if table else _from_folder(path, fallback)
    unwanted = {name for name, row in manifest.rows.items() if read_keep(row) == "no"}
    manifest.dropped = [each for each in manifest.clips if each.id in unwanted]
    manifest.clips = [each for each in manifest.clips if each.id not in unwanted]
    return manifest


def clip_in(row: Row, sources: Path) -> Clip | None:
    """The frames that a row names, or None if there is no such file."""
    name = row.first(*FILE_COLUMNS, *ID_COLUMNS)
    path = PureWindowsPath(name)  # which takes either kind of slash
    if path.anchor or ".." in path.parts:
        raise MagicTimeError(f"{row.where}: {name!r} points outside {sources}. Name files relative to it.")
    found = sources.joinpath(*path.parts)
    return _range_of(found, row) if name and os.path.exists(found) else None  # noqa: PTH110 (never raises)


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


def read_keep(row: Row) -> str:
    """`yes`, `no` or nothing."""
    if (keep := row["keep"].lower()) and keep not in ANSWERS:
        raise MagicTimeError(f"{row.where}: keep must be yes, no or empty, not {keep[:40]!r}.")
    return ANSWERS.get(keep, "")


def read_weight(row: Row) -> float:
    """How often training draws the clip. A comma is a decimal one, but before three digits it could mark thousands."""
    match = re.fullmatch(
        r"(\d+(?:,\d{1,2})?|\d*\.\d+(?:e[+-]\d\d?)?|0,\d+) ?[x×]?", row["weight"] or "1", re.IGNORECASE
    )
    if match and 0.01 <= (weight := float(match[1].replace(",", "."))) <= 100:
        return weight
    raise MagicTimeError(
        f"{row.where}: weight must be empty or a number from 0.01 to 100, such as 1.5, not {row['weight'][:40]!r}. "
        "To leave a clip out, write no under keep."
    )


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


def is_labelled(rows: Iterable[Row]) -> bool:
    """The authors' script writes 1 under `is_transmit` in every row, which therefore says nothing."""
    return any("kind" in row or kind_by_flag(row) == "timelapse" for row in rows)


def _described(name: str, clip: Clip, row: Row, labelled: bool, fallback: str) -> CaptionedClip:
    kind = read_kind(row) or (kind_by_flag(row) if labelled else None) or kind_by_folder(name)
    return CaptionedClip(name, clip, caption_in(row) or own_caption(clip.path) or fallback, row["title"], kind)


def _from_folder(source: Path, fallback: str) -> Manifest:
    paths = {relative_name(clip.path, source): clip.path for clip in find_clips(source)}
    rows = dict.fromkeys(paths, Row([], "")) | rows_by_video(source, list(paths), CLIP_COLUMNS)
    labelled = is_labelled(rows.values())
    clips = [_described(name, _range_of(paths[name], row), row, labelled, fallback) for name, row in rows.items()]
    return Manifest(clips, rows=rows)


def _from_table(table: Path, fallback: str) -> Manifest:
    rows = read_caption_table(table, CLIP_COLUMNS)
    labelled, finder = is_labelled(rows), _Finder(table)
    manifest, repeats = Manifest(table=table), Counter[str]()
    for row in rows:
        check_version(table, row.integer("magictime_format") or 1, FORMAT_VERSION)
        finder.restore_name(row)
        name = given = row.first(*ID_COLUMNS, *FILE_COLUMNS) or row.where.rpartition(", ")[2]  # "line N", and no path
        while name in manifest.rows:
            repeats[given] += 1
            name = f"{given} ({repeats[given] + 1})"
        manifest.rows[name] = row
        if isinstance(found := finder.find(row), Clip):
            manifest.clips.append(_described(name, found, row, labelled, fallback))
        else:
            manifest.skipped[name] = f"{row.where}: {found}"
    return manifest


class _Finder:
    """Finds the frames that the rows of one table name."""

    def __init__(self, table: Path) -> None:
        self.root, self.videos = source_folder(table.parent), _videos_near(table)
        self.sources = Sources.read(table.parent)
        self.names = {path.name for path in self.root.glob("*")} | self.videos.keys()
        self.index = NameIndex(self.names)
        self.changed = cache(lambda name: self.sources.has_changed(self.root, name))
        moved = bool(read_info(table.parent)) and (self.root == table.parent or not self.root.exists())
        self.place = "its source, which has moved. Build again from there" if moved else self.root

    def restore_name(self, row: Row) -> None:
        """Undo what a spreadsheet has done to the cell that names the file."""
        self.sources.restore_name(row)
        column = next((column for column in (*FILE_COLUMNS, *ID_COLUMNS) if row[column]), None)
        if column and row[column] not in self.names:
            row[column] = self.index.original(row[column], row.where)

    def find(self, row: Row) -> Clip | str:
        """The clip, or why there is none."""
        name = row.first(*FILE_COLUMNS, *ID_COLUMNS)
        if clip := clip_in(row, self.root):
            return f"{name!r} has changed since the dataset was built. Build it again." if self.changed(name) else clip
        if "magictime_format" in row:  # a dataset that has left its sources behind may have exported clips, already cut
            if row["videoid"] in self.videos:
                return Clip(self.videos[row["videoid"]])
        elif video := self.videos.get(name) or self.videos.get(folded(name)):
            return _range_of(video, row)
        return f"there is no video {name!r} in {self.place}."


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
