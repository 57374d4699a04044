"""Lists of prompts, from text, CSV or JSON files."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..diffusion.prompts import TagChoice
from ..errors import MagicTimeError
from ..util.files import folded, read_json, read_text
from ..util.tables import Row, column_name, read_table
from .options import NAME_OR_PATH, OPTIONS, parsed

log = logging.getLogger(__name__)

TEXT_COLUMNS = ("prompt", "prompts", "positive_prompt", "positive", "text", "caption", "description")
ID_COLUMNS = ("videoid", "video_id", "id")
CHRONOMAGIC_COLUMNS = ("main_category", "sub_category", "is_transmit")
OTHER_COLUMNS = (*TEXT_COLUMNS, *ID_COLUMNS, *CHRONOMAGIC_COLUMNS, "name", "width", "height")
ALIASES = {"negative_prompt": "negative", "loras": "lora", "guidance_scale": "cfg", "sampler": "solver"}
LIST_SEPARATOR = "\0"  # ends each entry of a JSON list, which may itself hold a |
MAX_PROMPTS, MAX_LIST_BYTES = 100_000, 16 * 2**20
MAX_NAME_BYTES = 200
UNSAFE_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    text: str
    name: str | None = None  # a file name without its suffix: safe on every system, and unique in its list
    options: Mapping[str, Any] = field(default_factory=dict)  # what its other columns set
    where: str = field(default="", compare=False)  # its file and line, to begin a message with


def read_prompts(path: Path) -> list[Prompt]:
    """A text file has a prompt on each line. A table, or a JSON list, may add a name and any option."""
    readers = {".txt": _text_rows, ".csv": _table_rows, ".tsv": _table_rows, ".json": _json_rows}
    if path.suffix.lower() not in readers:
        raise MagicTimeError(f"{path} is not a prompt list. Use a .txt, .csv or .json file.")
    rows = readers[path.suffix.lower()](path)
    prompts = [_prompt(row, path.parent) for row in rows]
    if not prompts:
        raise MagicTimeError(f"{path} holds no prompts.")
    unused = {column for row in rows for column, cell in row.items() if cell and not _option(column, cell)}
    if names := sorted(unused - {*OTHER_COLUMNS}):
        log.warning(f"{path}: these columns set no option, and are not used: {', '.join(names)}.")
    file_names(prompts)
    return prompts


def file_names(prompts: Iterable[Prompt]) -> dict[str, Prompt]:
    """Each prompt under its own name, or else under its number and first words."""
    named: dict[str, tuple[str, Prompt]] = {}
    for number, prompt in enumerate(prompts, start=1):
        words = "-".join(re.findall(r"\w+", prompt.text.lower()))[:40]
        name = prompt.name or f"{number:04}-{words}".rstrip("-")
        on_disk = folded(name)
        if on_disk in named:
            raise MagicTimeError(f"{prompt.where}: the name {name!r} is used twice. Give each prompt its own.")
        named[on_disk] = name, prompt
    return dict(named.values())


def _prompt(row: Row, folder: Path) -> Prompt:
    # In ChronoMagic's tables, `videoid` is the name and `name` is the prompt.
    name_is_text = not any(column in row for column in TEXT_COLUMNS)
    if name_is_text and len(row) > 1 and not any(column in row for column in ID_COLUMNS):
        raise MagicTimeError(f"{row.where} has no prompt. Call the column that holds it `prompt`.")
    text = row["name"] if name_is_text else row.first(*TEXT_COLUMNS)
    name = ("" if name_is_text else row["name"]) or row.first(*ID_COLUMNS)
    if not text:
        raise MagicTimeError(f"{row.where} has no prompt.")
    if UNSAFE_NAME.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise MagicTimeError(f"{row.where}: {name[:60]!r} cannot be a file name. Use letters, digits, - and _.")
    columns = {_option(column, cell): column for column, cell in row.items() if cell}
    options = {option: _cell(row, column, option, folder) for option, column in columns.items() if option}
    if row["width"] or row["height"]:
        if "size" in options or not (row["width"] and row["height"]):
            raise MagicTimeError(f"{row.where} needs either a size, or both a width and a height.")
        options["size"] = f"{row.integer('width')}x{row.integer('height')}"
    return Prompt(text, name or None, options, row.where)


def _option(column: str, cell: str) -> str:
    """The option that a cell sets, if any. People also keep keywords under `tags`."""
    name = ALIASES.get(column, column)
    return name if name in OPTIONS and (name != "tags" or cell.lower() in get_args(TagChoice)) else ""


def _cell(row: Row, column: str, option: str, folder: Path) -> Any:
    """A file is looked for beside the list, and then in the working folder."""

    def located(name: str) -> str:
        paths = folder / name, folder / (name.rpartition("@")[0] or name)
        beside = option != "then" and any(map(os.path.exists, paths))  # Path's raises for a name that is too long
        return str(folder / name) if beside else name

    written, cell = OPTIONS[option].metadata["type"], row[column]
    if written is int:
        return row.integer(column)
    if written is float:
        return parsed(option, cell.replace(",", "."), row.where)
    if written == list[str]:
        return [
            located(part.strip())
            for part in cell.split(LIST_SEPARATOR if LIST_SEPARATOR in cell else "|")
            if part.strip()
        ]
    if written is Path or option in NAME_OR_PATH:
        return parsed(option, located(cell), row.where)
    return parsed(option, cell.lower() if get_origin(written) is Literal else cell, row.where)


def _check_count(path: Path, entries: Iterable[object]) -> None:
    if list(islice(entries, MAX_PROMPTS, MAX_PROMPTS + 1)):
        raise MagicTimeError(f"{path} has over {MAX_PROMPTS:,} entries, the limit for a prompt list. Split it.")


def _text_rows(path: Path) -> list[Row]:
    text = read_text(path, MAX_LIST_BYTES)
    if re.search(r"\S\t+\S", text):  # Excel's "Unicode Text" is a table
        return _table_rows(path)
    _check_count(path, re.finditer(r"\S.*", text))
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return [Row([("prompt", line)], f"{path}, line {number}") for number, line in lines if line and line[0] != "#"]


def _table_rows(path: Path) -> list[Row]:
    # Spreadsheets may save a million rows that hold only separators.
    _check_count(path, re.finditer(r"[^\s,;].*", read_text(path, MAX_LIST_BYTES)))
    return read_table(path, (*TEXT_COLUMNS, "name"))


def _json_rows(path: Path) -> list[Row]:
    document = read_json(path, MAX_LIST_BYTES)
    entries = document.get("prompts") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise MagicTimeError(f'{path} must hold a list of prompts, each a string or {{"prompt": "..."}}.')
    _check_count(path, entries)
    return [_json_row(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, start=1)]


def _json_row(entry: object, where: str) -> Row:
    fields = {"prompt": entry} if isinstance(entry, str) else entry
    if not isinstance(fields, dict):
        raise MagicTimeError(f'{where} must be a string or {{"prompt": "..."}}.')
    cells = {column_name(key): value for key, value in fields.items() if value is not None}
    for column in *TEXT_COLUMNS, "negative", "negative_prompt":
        if not isinstance(cells.get(column, ""), str):
            raise MagicTimeError(f"{where}: {column} must be a string.")
    cells |= {
        key: "".join(f"{each}{LIST_SEPARATOR}" for each in value)
        for key, value in cells.items()
        if isinstance(value, list)
    }
    # JSON can hold half of a surrogate pair, which no file or tokeniser takes.
    return Row(((key, str(value).encode(errors="replace").decode().strip()) for key, value in cells.items()), where)
