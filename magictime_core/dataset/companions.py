"""What lies beside videos and tells about them: caption files, and a table with a row for each video."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import MagicTimeError
from ..files import folded, read_text
from ..tables import Row, read_table

FOLDER_TABLES = "captions.csv", "metadata.csv"
ID_COLUMNS = ("videoid", "video_id", "id")
FILE_COLUMNS = ("file", "file_name", "filename", "video", "clip", "path")
CAPTION_COLUMNS = ("caption", "captions", "prompt", "text", "name")
DOWNLOAD_ID = re.compile(r"\s*\[([\w-]+)\]$")  # yt-dlp names its files "TITLE [ID]"
MAX_CAPTION_BYTES = 1 << 16

log = logging.getLogger(__name__)


def one_line(text: str) -> str:
    """Without control codes too, which a terminal would obey."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def beside(clip: Path, suffix: str) -> Path:
    """Where a clip's companion file would be. A folder's name has no suffix to replace."""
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
    """Beside a title, a description is a video site's, and mostly links."""
    return one_line(row.first(*CAPTION_COLUMNS) or ("" if "title" in row else row["description"]))


def folder_tables(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.lower() in FOLDER_TABLES) if folder.is_dir() else []


def rows_by_video(tables: Iterable[Path], names: Sequence[str]) -> dict[str, Row]:
    """What the tables say of each video, by its relative name. Where two fill one column, the first wins."""
    found: dict[str, Row] = {}
    for table in tables:
        for name, row in _match(table, names).items():
            row["caption"] = caption_in(row)
            earlier = found.setdefault(name, row)
            earlier.update({column: cell for column, cell in row.items() if not earlier[column]})
    return found


def _match(table: Path, names: Sequence[str]) -> dict[str, Row]:
    """A row may name its video by path, file name, stem or download id."""
    rows: dict[str, Row] = {}
    for row in read_table(table, FILE_COLUMNS + ID_COLUMNS):
        key = row.first(*FILE_COLUMNS, *ID_COLUMNS).replace("\\", "/").removeprefix("./")
        if key and rows.setdefault(key, row) != row:
            raise MagicTimeError(f"{row.where}: {key!r} is listed twice, with different details.")
    exact = {spelling for name in names for spelling in _spellings(name)}
    loose = {folded(key): key for key in rows if key not in exact}

    def key_of(name: str) -> str | None:
        return next(
            filter(None, (each if each in rows else loose.get(folded(each)) for each in _spellings(name))), None
        )

    keys = {name: found for name in names if (found := key_of(name))}
    if not keys:
        raise MagicTimeError(f"No row of {table} names one of the videos, such as {names[0]!r}.")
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
