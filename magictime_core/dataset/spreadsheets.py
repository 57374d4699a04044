"""File names that a spreadsheet took for numbers or dates: Excel saves `002` as `2`, and `2026-05-01` as `5/1/2026`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal

from ..errors import MagicTimeError

NUMBER = re.compile(r"\d{1,30}([.,]\d{1,30})?(e\+?\d{1,2})?", re.IGNORECASE)
DATE_FORMS = ["%Y-%m-%d", "%m-%d-%Y", "%d-%m-%Y", "%m-%d-%y", "%d-%m-%y", "%Y-%m", "%b-%y"]
DATE_FORMS += ["%d-%b-%y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"]
LOOSE_DATE = re.compile(r"\d+-[A-Z][a-z]{2}|\d+/\d+/\d+( [\d:]+( [AP]M)?)?")
DAY_ZERO = date(1899, 12, 30)  # from which a date is counted, once its cell is formatted as a number
LIKELY_DAYS = range(30_000, 60_000)

Value = Decimal | date


def readings(text: str) -> set[Value]:
    """The numbers and dates that a cell may stand for. 01/05/2026 is two dates."""
    values: set[Value] = set()
    if NUMBER.fullmatch(text):
        values.add(Decimal(text.replace(",", ".")))
        if text.isdecimal() and int(text) in LIKELY_DAYS:
            values.add(DAY_ZERO + timedelta(int(text)))
    elif re.fullmatch(r"\w{1,9}([-/., ]{1,2}\w{1,9})?[-/., ]{1,2}\d{1,4}", text):
        for form in DATE_FORMS:
            with suppress(ValueError):
                values.add(datetime.strptime(re.sub("[/., ]+", "-", text), form).date())
    return values


def is_mangled(written: str, cell: str) -> bool:
    """Whether a cell is a spreadsheet's spelling of what was written there. A loose date, as 1-2, has many."""
    loose = re.fullmatch(r"\d[\d :./-]*", written) and not readings(written) and LOOSE_DATE.fullmatch(cell)
    rounded = written.isdecimal() and "E+" in cell  # 20260501101112 becomes 2.02605E+13
    return bool(loose or rounded or readings(written) & readings(cell))


class NameIndex:
    """Names, to be looked up by what a spreadsheet has made of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[Value, set[str]] = defaultdict(set)
        for name in names:
            for value in readings(name):
                self._names[value].add(name)

    def original(self, cell: str, where: str) -> str:
        """The name that the cell once was, or else the cell itself."""
        names = sorted({name for value in readings(cell) for name in self._names.get(value, ())})
        if len(names) > 1:
            raise MagicTimeError(f"{where}: {cell!r} may be {names[0]!r} or {names[1]!r}. Write it as ./{names[0]}.")
        return names[0] if names else cell
