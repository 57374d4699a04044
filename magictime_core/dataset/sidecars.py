"""Sidecar files, which lie beside videos and tell about them: caption files, and a table with a row for each video."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from ..errors import MagicTimeError
from ..util.files import folded, read_text
from ..util.tables import Row, read_table
from .spreadsheets import NameIndex

FOLDER_TABLES = "captions.csv", "metadata.csv"
ID_COLUMNS = ("videoid", "video_id", "id")
FILE_COLUMNS = ("file", "file_name", "filename", "video", "clip", "path")
CAPTION_COLUMNS = ("caption", "captions", "prompt", "positive_prompt", "text", "name")
DOWNLOAD_ID = re.compile(r"\s*\[([\w-]+)\]$")  # yt-dlp names its files "TITLE [ID]"
MAX_CAPTION_BYTES = 1 << 16

log = logging.getLogger(__name__)


def one_line(text: str) -> str:
    """Without control codes too, which a terminal would obey."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def beside(clip: Path, suffix: str) -> Path:
    """Where a clip's sidecar file would be. A folder's name has no suffix to replace."""
    clip = clip.absolute()
    return clip.with_name((clip.name if clip.is_dir() else clip.stem) + suffix)


def first_file(paths: Iterable[Path]) -> Path | None:
    """`Path.is_file` would raise for a name that a suffix has made too long."""
    return next(filter(os.path.isfile, paths), None)


def own_caption(clip: Path) -> str:
    """The text of the clip's caption file, or nothing if it has none."""
    file = first_file([beside(clip, ".txt"), beside(clip, ".TXT"), Path(f"{clip}.txt"), clip / "caption.txt"])
    return one_line(read_text(file, MAX_CAPTION_BYTES)) if file else ""


def caption_in(row: Row) -> str:
    return one_line(row.first(*CAPTION_COLUMNS))


def read_caption_table(table: Path, known: Collection[str]) -> list[Row]:
    """A table's rows, each with its caption under `caption`. Warns of filled columns that are not `known`."""
    rows = read_table(table, FILE_COLUMNS + ID_COLUMNS)
    if not rows or "magictime_format" in rows[0]:  # in our own tables, further columns are the user's notes
        return rows
    columns = _caption_columns(table, rows[0])
    used = {next((column for column in columns if row[column]), "") for row in rows}
    used |= {*known, *FILE_COLUMNS, *ID_COLUMNS}
    if unused := [column for column in rows[0] if column not in used and any(row[column] for row in rows)]:
        log.warning("%s: these columns have no effect: %s. Captions belong under `caption`.", table, ", ".join(unused))
    for row in rows:
        row["caption"] = row.first(*columns)
    return rows


def _caption_columns(table: Path, header: Row) -> list[str]:
    """In order of precedence. `name` is a caption for ChronoMagic, but beside a description it is just a name."""
    from_a_video_site = "title" in header and table.name.lower() != "captions.csv"  # such descriptions are links
    last = (
        ["name"] if from_a_video_site else ["name", "description"] if "videoid" in header else ["description", "name"]
    )
    return [*(column for column in CAPTION_COLUMNS if column != "name"), *last]


def find_tables(root: Path, names: Sequence[str]) -> dict[Path, list[str]]:
    """The tables in the videos' folders and above them, the deepest first, each with the videos under it."""
    under = defaultdict(list)
    for name in names:
        for folder in {*PurePosixPath(name).parents, PurePosixPath()}:
            under[root / folder].append(name)
    folders = sorted(filter(Path.is_dir, under), reverse=True)
    return {path: under[at] for at in folders for path in sorted(at.iterdir()) if path.name.lower() in FOLDER_TABLES}


def rows_by_video(root: Path, names: Sequence[str], known: Collection[str], only: Path | None = None) -> dict[str, Row]:
    """What the tables say of each video, by its name relative to `root`. Where two fill one column, the first wins."""
    found: dict[str, Row] = {}
    tables = find_tables(root, names)
    if only:
        for table in (table for table in tables if not table.samefile(only)):
            log.warning("%s is not read, as --metadata names another table.", table)
        tables = {only: list(names)}
    for table, covered in tables.items():
        folder = PurePosixPath() if only else PurePosixPath(table.parent.relative_to(root).as_posix())
        local = {PurePosixPath(name).relative_to(folder).as_posix(): name for name in covered}
        matched = _match(table, list(local), known)
        if not matched and not folder.parts:
            raise MagicTimeError(f"No row of {table} names one of the videos, such as {names[0]!r}.")
        for name, row in matched.items():
            earlier = found.setdefault(local[name], row)
            earlier.update({column: cell for column, cell in row.items() if not earlier[column]})
    return found


def _match(table: Path, names: Sequence[str], known: Collection[str]) -> dict[str, Row]:
    """A row may name its video by path, file name, stem or download id."""
    exact = {spelling for name in names for spelling in _spellings(name)}
    index, rows = NameIndex(exact), dict[str, Row]()
    for row in read_caption_table(table, known):
        key = row.first(*FILE_COLUMNS, *ID_COLUMNS).replace("\\", "/").removeprefix("./")
        key = key if key in exact else index.original(key, row.where)
        if key and rows.setdefault(key, row) != row:
            raise MagicTimeError(f"{row.where}: {key!r} is listed twice, with different details.")
    loose = {folded(key): key for key in rows if key not in exact}

    def key_of(name: str) -> str | None:
        return next(
            filter(None, (each if each in rows else loose.get(folded(each)) for each in _spellings(name))), None
        )

    keys = {name: found for name in names if (found := key_of(name))}
    folders: dict[str, Path] = {}
    for name, key in keys.items():  # cameras number each card's files afresh
        if folders.setdefault(key, Path(name).parent) != Path(name).parent:
            raise MagicTimeError(f"{rows[key].where}: {key!r} is in several folders. Give its path, such as {name!r}.")
    if unused := sorted(rows.keys() - set(keys.values())):
        log.warning("%d rows of %s name no video, such as %r.", len(unused), table, unused[0])
    return {name: Row(rows[key].items(), rows[key].where) for name, key in keys.items()}


def _spellings(name: str) -> list[str]:
    path = Path(name)
    return [name, name.removesuffix(path.suffix), path.name, path.stem, *DOWNLOAD_ID.findall(path.stem)]
