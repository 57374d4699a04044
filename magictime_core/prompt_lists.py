"""Lists of prompts, from text, CSV or JSON files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from .errors import MagicTimeError
from .files import folded, read_json, read_text
from .tables import Row, column_name, read_table

TEXT_COLUMNS = ("prompt", "prompts", "text", "caption")
NEGATIVE_COLUMNS = ("negative", "negative_prompt")
MAX_PROMPTS, MAX_LIST_BYTES = 100_000, 16 * 2**20
MAX_NAME_BYTES = 200
UNSAFE_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    text: str
    name: str | None = None  # a file name without its suffix: safe on every system, and unique in its list
    negative: str | None = None
    seed: int | None = None
    where: str = field(default="", compare=False)  # its file and line, to begin a message with


def read_prompts(path: Path) -> list[Prompt]:
    """A text file has a prompt on each line. A table, or a JSON list, may add a name, a negative prompt and a seed."""
    readers = {".txt": _text_rows, ".csv": _table_rows, ".tsv": _table_rows, ".json": _json_rows}
    if path.suffix.lower() not in readers:
        raise MagicTimeError(f"{path} is not a prompt list. Use a .txt, .csv or .json file.")
    prompts = [_prompt(row) for row in readers[path.suffix.lower()](path)]
    if not prompts:
        raise MagicTimeError(f"{path} holds no prompts.")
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


def _prompt(row: Row) -> Prompt:
    # In ChronoMagic's tables, which have no other column for it, `name` is the prompt.
    name_is_text = not any(column in row for column in TEXT_COLUMNS)
    text = row["name"] if name_is_text else row.first(*TEXT_COLUMNS)
    name = row.first("videoid", "video_id", "id") or ("" if name_is_text else row["name"])
    seed = row.integer("seed")
    if not text:
        raise MagicTimeError(f"{row.where} has no prompt.")
    if UNSAFE_NAME.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise MagicTimeError(f"{row.where}: {name[:60]!r} cannot be a file name. Use letters, digits, - and _.")
    if seed is not None and not 0 <= seed < 2**64:
        raise MagicTimeError(f"{row.where}: the seed must be between 0 and 2^64 - 1, not {seed}.")
    return Prompt(text, name or None, row.first(*NEGATIVE_COLUMNS) or None, seed, row.where)


def _check_count(path: Path, entries: Iterable[object]) -> None:
    if list(islice(entries, MAX_PROMPTS, MAX_PROMPTS + 1)):
        raise MagicTimeError(f"{path} has over {MAX_PROMPTS:,} entries, the limit for a prompt list. Split it.")


def _text_rows(path: Path) -> list[Row]:
    text = read_text(path, MAX_LIST_BYTES)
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
    for column in TEXT_COLUMNS + NEGATIVE_COLUMNS:
        if not isinstance(cells.get(column, ""), str):
            raise MagicTimeError(f"{where}: {column} must be a string.")
    # JSON can hold half of a surrogate pair, which no file or tokeniser takes.
    return Row(((key, str(value).encode(errors="replace").decode().strip()) for key, value in cells.items()), where)
