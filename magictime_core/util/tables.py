"""CSV tables, read as people and spreadsheets save them, and written so that a spreadsheet runs nothing."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import MagicTimeError
from .files import read_text, write_text

MAX_ROWS_ABOVE_HEADER = 100
SPREADSHEET_SUFFIXES = ".xlsx", ".xls", ".ods", ".numbers"
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
# A spreadsheet runs a cell that starts with one of these signs, so we write an apostrophe before it. Text that has
# apostrophes there already gets one more, so that reading undoes writing exactly. Where the decimal sign is a comma,
# Excel starts a new cell at each semicolon of our tables, quoted or not.
FORMULA = re.compile(r"(^|;)('*[=+\-@])")
GUARDED_FORMULA = re.compile(r"(^|;)'('*[=+\-@])")
# As spreadsheets format them: 1,200 and 1.200 are both 1200, while 12.0 and 12,00 are 12.
WHOLE_NUMBER = re.compile(r"([+-]?(?:\d{1,30}|\d{1,3}(?:[,.'\s]\d{3}){1,9}))(?:[.,]00?)?")

Names = str | tuple[str, ...]


class Row(dict[str, str]):
    """The cells of one row by column. A column that the table lacks reads as an empty cell."""

    def __init__(self, cells: Iterable[tuple[str, str]], where: str) -> None:
        super().__init__(cells)
        self.where = where  # "FILE, line N", to begin a message with

    def __missing__(self, column: str) -> str:
        return ""

    def first(self, *columns: str) -> str:
        """The first filled cell among columns that mean the same."""
        return next((self[column] for column in columns if self[column]), "")

    def integer(self, *columns: str) -> int | None:
        """A whole number, however a spreadsheet has formatted it, or None for an empty cell."""
        if not (text := self.first(*columns)):
            return None
        if not (match := WHOLE_NUMBER.fullmatch(text)):
            raise MagicTimeError(f"{self.where}: {columns[0]} must be a whole number in digits, not {text[:40]!r}.")
        return int(re.sub(r"[,.'\s]", "", match[1]))


def column_name(heading: str) -> str:
    """`Negative Prompt` and `negative-prompt` are both `negative_prompt`."""
    return re.sub(r"[\s_-]+", "_", heading.removeprefix("\ufeff").strip().lower())


def read_table(path: Path, *required: Names, keep_unnamed: bool = False) -> list[Row]:
    """The rows under the first line that names every required column. A tuple lists one column's possible names.

    Cells are stripped. Empty rows, `#` comments, Markdown fences and repeats of the header are left out.
    So are cells under no heading, unless a table that will be written again must `keep_unnamed` as `column_N`.
    """
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise MagicTimeError(f"{path} is a spreadsheet's own file. Save or export it as CSV UTF-8, and name that.")
    text = read_text(path)
    separator, header_line, header = _find_header(path, text, required)
    rows = []
    for line, cells in _records(path, text, separator, strict=True):
        if line <= header_line or _is_comment(cells, header) or _same_headings(cells, header):
            continue
        where = f"{path}, line {line}"
        if any(cells[len(header) :]):
            raise MagicTimeError(f"{where} has more cells than the header. Put quotes around text with {separator!r}.")
        named = list(itertools.zip_longest(header, map(_unguard, cells), fillvalue=""))
        unnamed = [(f"column_{number}", cell) for number, (column, cell) in enumerate(named, 1) if cell and not column]
        rows.append(
            Row([(column, cell) for column, cell in named if column] + (unnamed if keep_unnamed else []), where)
        )
    return rows


def read_comments(path: Path, *required: Names) -> list[str]:
    """The `#` lines that `read_table` leaves out, for a table that will be written again."""
    text = read_text(path)
    separator, _, header = _find_header(path, text, required)
    records = (cells for _, cells in _records(path, text, separator, strict=True))
    return [_unguard(cells[0]) for cells in records if _is_comment(cells, header) and cells[0].startswith("#")]


def write_table(
    path: Path,
    columns: Sequence[str],
    rows: Iterable[Mapping[str, object]],
    for_editing: bool = False,
    comments: Iterable[str] = (),
) -> None:
    """Write the named columns atomically, and under them the comments. None, or a missing key, is an empty cell.

    Without a byte-order mark, Excel takes a table for the local code page: both what it reads, and what is typed in.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(_guard, columns))
    writer.writerows([_guard(row.get(column)) for column in columns] for row in rows)
    writer.writerows([_guard(comment)] for comment in comments)
    text = buffer.getvalue()
    write_text(path, "\ufeff" + text if for_editing or not text.isascii() else text)


def _find_header(path: Path, text: str, required: Sequence[Names]) -> tuple[str, int, list[str]]:
    choices = [(names,) if isinstance(names, str) else names for names in required]
    declared = re.match(r'"?sep=(.)', text, re.IGNORECASE)
    found = []
    for separator in declared[1] if declared and declared[1] != '"' else SEPARATORS:
        for line, cells in itertools.islice(_records(path, text, separator, strict=False), MAX_ROWS_ABOVE_HEADER):
            header = [column_name(_unguard(cell)) for cell in cells]
            if all(set(names).intersection(header) for names in choices):
                found.append((separator, line, header))
                break
    if not found:
        wanted = " and ".join(" or ".join(f"`{name}`" for name in names) for names in choices)
        raise MagicTimeError(f"{path} has no header row with the columns it needs: {wanted}.")
    separator, line, header = max(found, key=lambda candidate: len(candidate[2]))
    named = [column for column in header if column]
    if len(set(named)) < len(named):
        raise MagicTimeError(f"{path}, line {line}: two columns have the same name. Rename or remove one.")
    # With one column there is nothing to separate, and people leave their commas unquoted.
    return separator if len(header) > 1 else NO_SEPARATOR, line, header


def _records(path: Path, text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with the line it starts on."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:  # a lenient pass only tries out a separator
            raise MagicTimeError(f"{path}, line {line}: {error}. Check the quote marks in this row.") from error


def _is_comment(cells: list[str], header: list[str]) -> bool:
    return len(header) > 1 and not any(cells[1:]) and cells[0].startswith(("#", "```"))


def _same_headings(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and all(column_name(cell) == name for cell, name in zip(cells, header))


def _guard(value: object) -> object:
    return FORMULA.sub(r"\1'\2", value.strip()) if isinstance(value, str) else value


def _unguard(cell: str) -> str:
    return GUARDED_FORMULA.sub(r"\1\2", cell)
