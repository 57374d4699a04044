"""report.html: one page that shows a whole dataset and edits its table, and needs nothing beside it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..errors import MagicTimeError
from ..util.files import read_text, write_text
from ..util.hashing import digest
from ..util.ownership import LABEL, require_ours
from ..util.pages import write_page
from ..util.tables import MAX_ROWS_ABOVE_HEADER, Row, column_name, read_comments, read_table, write_table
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
EDITS = "report-edits*.json"  # a browser numbers a second download
FRAME_SIDES = {150: 320, 600: 192, 3000: 128}  # up to so many clips get frames so large, or the page would be huge
SMALLEST_SIDE = 80

log = logging.getLogger(__name__)


@dataclass
class Entry:
    """A clip on the page, or something that was rejected."""

    id: str
    cells: Row  # its row in clips.csv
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

    @property
    def file(self) -> str:
        return self.cells.first(*FILE_COLUMNS, *ID_COLUMNS)

    def pictures(self, sources: Sources) -> str:
        """What an edit was made for. Rows without ids are told apart by their ranges."""
        start = "" if self.cells.first(*ID_COLUMNS) else self.cells["start_frame"]
        return digest(sources.hashes.get(self.file, self.file), start)


class Edit(BaseModel):
    """As the page saves it. What was not changed there is None."""

    id: str
    pictures: str
    was: str  # the caption when the page was written
    caption: str | None
    keep: bool | None


def take_in_edits(folder: Path) -> None:
    """Move the edits that the page saved into the table, which may have changed since the page was written."""
    if not (files := sorted(folder.glob(EDITS), key=lambda file: file.stat().st_mtime_ns)):
        return
    folder = folder.resolve()
    manifest, sources = list_clips(folder), Sources.read(folder)
    entries = _listed(manifest, folder) + _rejected(folder, source_folder(folder), manifest, sources)
    by_pictures = {(entry.id, entry.pictures(sources)): entry for entry in entries}
    for file in files:
        try:
            edits = TypeAdapter(list[Edit]).validate_json(read_text(file))
        except ValidationError as error:
            raise MagicTimeError(f"{file} is not as the report saved it. Move it away, and save again.") from error
        for edit in edits:
            if entry := by_pictures.get((edit.id, edit.pictures)):
                _apply(edit, entry)
            else:
                lost = f' Its caption was to be "{edit.caption}".' if edit.caption else ""
                log.warning("%s edits %s, which is gone or has other pictures now.%s", file.name, edit.id, lost)
    headings = _headings(manifest, entries)
    rows = [{headings[column]: cell for column, cell in each.cells.items()} for each in entries if each.in_table]
    comments = read_comments(manifest.table, FILE_COLUMNS + ID_COLUMNS) if manifest.table else []
    write_table(folder / TABLE, list(headings.values()), rows, for_editing=True, comments=comments)
    for file in files:
        file.unlink()
    log.info("The report's edits are now in %s.", folder / TABLE)


def _apply(edit: Edit, entry: Entry) -> None:
    cells = entry.cells
    if edit.caption is not None:
        if entry.caption not in (edit.was, edit.caption):
            log.warning('The report\'s caption for %s replaces "%s", which it did not show.', entry.id, entry.caption)
        in_name = "videoid" in cells and "name" in cells and caption_in(cells) == one_line(cells["name"])
        cells["name" if in_name else "caption"] = edit.caption
    if edit.keep is not None:
        cells["keep"] = "yes" if edit.keep else "no"
        entry.in_table |= edit.keep


def write_report(dataset: Path, pool: WorkerPool) -> Path:
    """Report on any folder that the trainer can read, as its tables and captions stand now."""
    if not dataset.is_dir():
        raise MagicTimeError(f"{dataset} is not a folder. Name the one that holds the dataset.")
    claim_report(dataset)
    take_in_edits(dataset)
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
        first = warned[0]
        log.warning(
            "Clips with a warning in the report: %d. The first is %s: %s", len(warned), first.file, first.warning
        )
    write_page(
        dataset / REPORT,
        "dataset.html",
        name=folder.name,
        minutes=sum(entry.seconds for entry in kept) / 60,
        charts=_charts(kept),
        cloud=word_cloud(entry.caption for entry in kept),
        sidecars=sources.sidecars,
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
    by = entry.cells["captioned_by"]  # version 1 wrote a model's whole path
    return {
        "id": entry.id,
        "file": entry.file,
        "pictures": entry.pictures(sources),
        "caption": entry.caption,
        "kind": entry.kind,
        "category": entry.category,
        "reason": entry.reason,
        "inTable": entry.in_table,
        "start": entry.clip.start if entry.clip else 0,
        "cropped": bool(entry.clip and entry.clip.crop),
        "cells": {"captioned_by": by and model_name(by), "reasoning": entry.cells["reasoning"]},
        "preview": seen and seen.model_dump(),
    }


def _headings(manifest: Manifest, entries: list[Entry]) -> dict[str, str]:
    """Each column of the table, with its heading as the user spelled it."""
    columns = dict.fromkeys(column for entry in entries if entry.in_table for column in entry.cells)
    top = read_text(manifest.table).split("\n", MAX_ROWS_ABOVE_HEADER)[:-1] if manifest.table else []
    lines = [{column_name(cell): cell.strip() for cell in re.split(r'[,;\t|"]', line)} for line in top]
    spelled = max(lines, key=lambda line: len(line.keys() & columns.keys()), default={})
    return {column: spelled.get(column, column) for column in columns}


def _charts(kept: list[Entry]) -> dict[str, Bars]:
    return {
        "Duration in seconds": histogram((entry.seconds for entry in kept), DURATIONS),
        "Resolution": commonest(entry.size for entry in kept),
        "Words in the caption": histogram((len(entry.caption.split()) for entry in kept), CAPTION_LENGTHS),
        "Category": commonest(entry.category for entry in kept),
    }
