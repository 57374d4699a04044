"""The order in which photos were shot: by their EXIF times, and by their names where those are missing."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import groupby, pairwise
from pathlib import Path

from PIL import ExifTags, Image

from .clips import natural_order

Tag = ExifTags.Base
TIME_TAGS = (
    (Tag.DateTimeOriginal, Tag.SubsecTimeOriginal, Tag.OffsetTimeOriginal),
    (Tag.DateTimeDigitized, Tag.SubsecTimeDigitized, Tag.OffsetTimeDigitized),
    (Tag.DateTime, Tag.SubsecTime, Tag.OffsetTime),  # an editor, which signs as Software, puts its own time here
)
YEAR_LAST = re.compile(r"(?<!\d)(\d\d?)[-._ ](\d\d?)[-._ ]((?:19|20)\d\d)(?!\d)")
LAST_NUMBER = re.compile(r"(\d+)\D*$")
ROLLOVER_GAP = 100  # photos that may have been deleted around the point where a counter starts again


def shooting_time(exif: Image.Exif) -> datetime | None:
    """With a time zone where the camera gives one, so that the end of summer time shuffles nothing."""
    for tags in TIME_TAGS[:-1] if Tag.Software in exif else TIME_TAGS:
        # A clock that was never set gives zeros or blanks, and Pillow trips over damaged tags.
        with suppress(ValueError, LookupError):
            details = exif.get_ifd(ExifTags.IFD.Exif)
            whole, fraction, zone = (str(details.get(tag) or exif.get(tag, "")).strip("\0 ") for tag in tags)
            fraction = (fraction if fraction.isdecimal() else "").ljust(6, "0")[:6]  # Python 3.10 takes 3 or 6 digits
            zone = zone if re.fullmatch(r"[+-]\d\d:\d\d", zone) else ""
            return datetime.fromisoformat(f"{whole.replace(':', '-', 2)}.{fraction}{zone}")
    return None


def in_shooting_order(times: Mapping[Path, datetime | None]) -> list[Path]:
    """A photo without a time, such as an empty file, stays behind the photo that its name follows."""
    folders = groupby(sorted(times, key=lambda path: path.parent.name), lambda path: path.parent.name)
    named = [path for _, photos in folders for path in _by_name(list(photos))]
    known = {path: time for path in named if (time := times[path])}
    if 2 * len(known) < len(named) or not known:
        return named
    if not all(time.tzinfo for time in known.values()):
        known = {path: time.replace(tzinfo=None) for path, time in known.items()}
    latest = next(iter(known.values()))
    filled = {path: (latest := known.get(path, latest)) for path in named}
    return _series_apart(sorted(named, key=filled.__getitem__))


def _series_apart(photos: list[Path]) -> list[Path]:
    """Two cameras that save into one folder, as left_001 and right_001, take turns in time. Each keeps its own run."""
    series = {path: LAST_NUMBER.sub("", path.stem) for path in photos}
    places = {name: place for place, name in enumerate(dict.fromkeys(series.values()))}
    switches = sum(one != other for one, other in pairwise(series.values()))
    taking_turns = switches > max(2 * len(places), len(photos) / 4)
    return sorted(photos, key=lambda path: places[series[path]]) if taking_turns else photos


def _by_name(photos: list[Path]) -> list[Path]:
    photos = sorted(sorted(photos), key=natural_order)
    if dates := _year_last_dates(photos):
        return sorted(photos, key=dates.__getitem__)
    first = _first_before_rollover(photos)
    return photos[first:] + photos[:first]


def _year_last_dates(photos: Sequence[Path]) -> dict[Path, tuple[list[str], date]] | None:
    """For names like 31-05-2026. Where both day-first and month-first fit, the one that spans less time is meant."""
    matches = {path: match for path in photos if (match := YEAR_LAST.search(path.stem))}
    if len(matches) < len(photos):
        return None
    readings = []
    for day, month in (1, 2), (2, 1):
        with suppress(ValueError):
            readings.append([date(int(match[3]), int(match[month]), int(match[day])) for match in matches.values()])
    if not readings:
        return None
    days = min(readings, key=lambda days: max(days) - min(days))
    words = (re.findall(r"[^\W\d_]+", path.stem[: match.start()]) for path, match in matches.items())
    return dict(zip(photos, zip(words, days)))


def _first_before_rollover(photos: Sequence[Path]) -> int:
    """The place of IMG_9700 in IMG_0001 ... IMG_0372, IMG_9700 ... IMG_9999. It is 0 if no counter started again."""
    counters = [match[1] for path in photos if (match := LAST_NUMBER.search(path.stem))]
    if not len(counters) == len(photos) > 1 or len(set(map(len, counters))) > 1 or len(counters[0]) < 3:
        return 0
    numbers, period = list(map(int, counters)), 10 ** len(counters[0])
    gap, place = max((after - before, place) for place, (before, after) in enumerate(pairwise(numbers), 1))
    across_the_end = numbers[0] + period - numbers[-1]
    return place if numbers == sorted(numbers) and across_the_end <= ROLLOVER_GAP < gap / 4 else 0
