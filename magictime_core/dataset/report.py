"""report.html: one page that shows a whole dataset and edits its table, and needs nothing beside it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..util.files import read_text, write_text
from ..util.hashing import digest
from ..util.ownership import LABEL, require_ours
from ..util.pages import write_page
from ..util.tables import MAX_ROWS_ABOVE_HEADER, Row, column_name, read_comments, read_table
from ..video.clips import Clip
from .captioners import model_name
from .ledger import LOST, REJECTED_TABLE, REMOVED
from .location import WORK_FOLDER, source_folder, without_paths
from .manifest import TABLE, Manifest, clip_in, list_clips
from .pool import WorkerPool
from .previews import Preview, preview
from .sidecars import FILE_COLUMNS, ID_COLUMNS, caption_in, one_line
from .sources import Sources
from .statistics import CAPTION_LENGTHS, DURATIONS, Bars, commonest, guess_category, histogram, word_cloud
from .store import Store, StoreError

REPORT = "report.html"
FRAME_SIDES = {150: 320, 600: 192, 3000: 128}  # up to so many clips get frames so large, or the page would be huge
SMALLEST_SIDE = 80

log = logging.getLogger(__name__)


@dataclass
class Entry:
    """A clip on the page, or something that was rejected."""

    id: str
    cells: Row  # what the page writes into clips.csv
    clip: Clip | None = None
    caption: str = ""
    kind: str = ""
    reason: str = ""
    in_table: bool = True  # else it is in rejected.csv
    seconds: float = 0
    size: str = ""
    warning: str = ""

    @property
    def category(self) -> str:
        return self.cells.first("category", "main_category").lower() or guess_category(self.caption)


def write_report(dataset: Path, pool: WorkerPool) -> Path:
    """Report on any folder that the trainer can read, as its tables and captions stand now."""
    if not dataset.is_dir():
        raise MagicTimeError(f"{dataset} is not a folder. Name the one that holds the dataset.")
    claim_report(dataset)
    folder = dataset.resolve()
    manifest, sources, root = list_clips(folder), Sources.read(folder), source_folder(folder)
    entries = _listed(manifest, folder) + _rejected(folder, root, manifest, sources)
    if not entries:
        raise MagicTimeError(f"There are no clips in {dataset}.")
    readable = sum(bool(entry.clip) for entry in entries)
    longest = next((side for most, side in FRAME_SIDES.items() if readable <= most), SMALLEST_SIDE)

    def look(entry: Entry) -> Preview | None:
        try:
            return preview(entry.clip, entry.kind != "ordinary", longest, Store(folder)) if entry.clip else None
        except StoreError:
            raise
        except (MagicTimeError, OSError) as error:
            entry.clip, entry.reason = None, entry.reason or f"unreadable: {error}"
            return None

    def measure(entry: Entry) -> None:
        if seen := look(entry):  # its pictures are let go, and fetched again as the page is written
            entry.seconds, entry.size = seen.seconds, f"{seen.width}×{seen.height}"
            entry.warning = " ".join(seen.warnings)

    def documents() -> Iterator[dict[str, Any]]:
        for entry in entries:
            entry.reason = without_paths(entry.reason, folder, root)
            yield _document(entry, look(entry), sources)

    pool.map("Reporting", measure, entries)
    kept = [entry for entry in entries if not entry.reason]
    if warned := [entry for entry in kept if entry.warning]:
        first = warned[0].cells.first(*FILE_COLUMNS, *ID_COLUMNS)
        log.warning(
            "Clips with a warning in the report: %d. The first is %s: %s", len(warned), first, warned[0].warning
        )
    write_page(
        dataset / REPORT,
        "dataset.html",
        name=folder.name,
        has_table=(folder / TABLE).exists(),
        minutes=sum(entry.seconds for entry in kept) / 60,
        charts=_charts(kept),
        cloud=word_cloud(entry.caption for entry in kept),
        sidecars=sources.sidecars,
        headings=_headings(manifest, entries),
        comments=read_comments(manifest.table, FILE_COLUMNS + ID_COLUMNS) if manifest.table else [],
        entries=documents(),
    )
    return dataset / REPORT


def claim_report(dataset: Path) -> None:
    """Refuse to go on if report.html is the user's.

    Version 1 left no seal to show edits, so a copy of its page is kept, without the paths that it held.
    """
    path = dataset / REPORT
    if path.is_file():
        with path.open("rb") as file:
            is_report = b": a MagicTime dataset</title>" in file.read(2000)
            is_first_version = is_report and not any(LABEL.encode() in line for line in file)
        if is_first_version:
            folders, page = (dataset.resolve(), source_folder(dataset)), read_text(path)
            page = re.sub(r"(?<=>)[^<>]+(?=</p>)", lambda text: without_paths(text[0], *folders), page)
            write_text(dataset / WORK_FOLDER / f"report-{digest(page)[:8]}.html", page)
            path.unlink()
    require_ours(path)


def _listed(manifest: Manifest, folder: Path) -> list[Entry]:
    """An entry for each row of the table, in its order. A folder without one gets the rows that would describe it."""
    clips, dropped = {each.id: each for each in manifest.clips}, {each.id: each for each in manifest.dropped}
    as_saved = read_table(manifest.table, FILE_COLUMNS + ID_COLUMNS, keep_unnamed=True) if manifest.table else []
    entries = []
    for number, (name, row) in enumerate(manifest.rows.items()):
        each = clips.get(name) or dropped.get(name)
        if manifest.table:
            cells = Row(as_saved[number].items(), row.where)
            cells.update({column: row[column] for column in FILE_COLUMNS + ID_COLUMNS if column in cells})
        else:
            assert each
            own = {column: cell for column, cell in row.items() if column not in FILE_COLUMNS + ID_COLUMNS}
            file = each.clip.path.relative_to(folder).as_posix()
            cells = Row(({"file": file} | own | {"caption": each.caption}).items(), row.where)
        if each:
            entries.append(Entry(name, cells, each.clip, each.caption, each.kind or "", REMOVED * (name in dropped)))
        else:
            entries.append(Entry(name, cells, caption=caption_in(row), reason=f"missing: {manifest.skipped[name]}"))
    return entries


def _rejected(folder: Path, root: Path, manifest: Manifest, sources: Sources) -> list[Entry]:
    """A row that the user has brought back is in both tables until the next build."""
    table, changed, entries = folder / REJECTED_TABLE, cache(partial(sources.has_changed, root)), []
    for row in read_table(table, "videoid") if table.is_file() else []:
        if row["videoid"] not in manifest.rows:
            sources.restore_name(row)
            reason = row.pop("reason", "") or "no reason given"
            is_shot = row["start_frame"] and not reason.startswith(LOST) and not changed(row["file"])
            clip = clip_in(row, root) if is_shot else None
            entries.append(Entry(row["videoid"], row, clip, row["name"], row["kind"], reason, in_table=False))
    return entries


def _document(entry: Entry, seen: Preview | None, sources: Sources) -> dict[str, Any]:
    """An entry as the page's script reads it."""
    cells, file = dict(entry.cells), entry.cells.first(*FILE_COLUMNS, *ID_COLUMNS)
    if cells.get("captioned_by"):  # version 1 wrote a model's whole path
        cells["captioned_by"] = model_name(cells["captioned_by"])
    in_name = "videoid" in cells and "name" in cells and caption_in(entry.cells) == one_line(cells["name"])
    return {
        "id": entry.id,
        "file": file,
        "pictures": digest(sources.hashes.get(file, file), cells.get("start_frame")),
        "caption": entry.caption,
        "captionColumn": "name" if in_name else "caption",
        "kind": entry.kind,
        "category": entry.category,
        "reason": entry.reason,
        "inTable": entry.in_table,
        "start": entry.clip.start if entry.clip else 0,
        "cropped": bool(entry.clip and entry.clip.crop),
        "cells": cells,
        "preview": seen and seen.model_dump(),
    }


def _headings(manifest: Manifest, entries: list[Entry]) -> list[tuple[str, str]]:
    """Each column of the table, with its heading as the user spelled it."""
    columns = dict.fromkeys(column for entry in entries if entry.in_table for column in entry.cells)
    top = read_text(manifest.table).split("\n", MAX_ROWS_ABOVE_HEADER)[:-1] if manifest.table else []
    lines = [{column_name(cell): cell.strip() for cell in re.split(r'[,;\t|"]', line)} for line in top]
    spelled = max(lines, key=lambda line: len(line.keys() & columns.keys()), default={})
    return [(column, spelled.get(column, column)) for column in columns]


def _charts(kept: list[Entry]) -> dict[str, Bars]:
    return {
        "Duration in seconds": histogram((entry.seconds for entry in kept), DURATIONS),
        "Resolution": commonest(entry.size for entry in kept),
        "Words in the caption": histogram((len(entry.caption.split()) for entry in kept), CAPTION_LENGTHS),
        "Category": commonest(entry.category for entry in kept),
    }
