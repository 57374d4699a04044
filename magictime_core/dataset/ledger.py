"""A dataset's two tables, and the user's changes to them, which outlive every rebuild."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from ..errors import MagicTimeError
from ..util.files import read_text, write_text
from ..util.tables import Row, read_comments, read_table, write_table
from .export import export_path, set_aside
from .following import Move, Origin
from .location import FORMAT_VERSION, WORK_FOLDER
from .manifest import TABLE, kind_by_flag, read_crop, read_keep, read_kind
from .sidecars import CAPTION_COLUMNS, caption_in, one_line, own_caption
from .sources import Sources
from .spreadsheets import is_mangled

REJECTED_TABLE = "rejected.csv"
# Ours comes first, because a byte-order mark would spoil the first name for other trainers.
COLUMNS = ["magictime_format", "videoid", "file", "name", "kind", "is_transmit", "category", "title"]
COLUMNS += ["start_frame", "stop_frame", "crop", "captioned_by", "reasoning", "weight"]
REJECTED_COLUMNS = ("magictime_format", "videoid", "keep", "reason", *COLUMNS[2:])
DERIVED = ("magictime_format", "videoid", "is_transmit", "reason", "captioned_by", "reasoning")
LOST = "no longer a shot: its video or the cut settings changed"
REMOVED = "removed: by an edit to the tables"

Cells = dict[str, str]
VideoId = Annotated[str, Field(pattern=r"^[^/\\:.]+$")]  # it names a file, so it must not lead out of its folder


class Ledger(BaseModel):
    """Whatever differs between the tables and what was last written to them is the user's edit."""

    edits: dict[str, Cells] = {}  # the changed cells, by id
    edited_rows: dict[VideoId, Cells] = {}  # the rest of those rows, in case their shots disappear
    written: list[dict[VideoId, Cells]] = []  # two versions while the tables are being replaced, else one
    origins: dict[VideoId, Origin] = {}  # the pictures that each id stands for

    @classmethod
    def read(cls, dataset: Path) -> "Ledger":
        path = ledger_path(dataset)
        try:
            ledger = cls.model_validate_json(read_text(path)) if path.exists() else cls()
        except ValidationError as error:
            raise MagicTimeError(f"{path} is damaged. Delete it; the tables then count as your own edits.") from error
        ledger._notice_edits(dataset)
        return ledger

    def was_kept(self, videoid: str) -> bool:
        return any(not rows[videoid].get("reason") for rows in self.written if videoid in rows)

    def overruled(self) -> set[str]:
        """The hashes of whole videos that the user wants, whatever the filters say."""
        wanted = (origin for name, origin in self.origins.items() if self.edits.get(name, {}).get("keep") == "yes")
        return {origin.content for origin in wanted if origin.content and not origin.frames}

    def anchors(self, origins: Mapping[str, Origin]) -> dict[str, str]:
        """For each edited row, the shot whose pictures it follows: itself, or the one that an added row starts in."""
        anchors, by_file = {}, defaultdict(list)
        for name, origin in origins.items():
            if origin.frames and not origin.lost:
                by_file[origin.file].append(name)
        for name, edits in self.edits.items():
            if "file" in edits:
                start = int(self.edited_rows.get(name, edits).get("start_frame") or 0)
                around = by_file[edits["file"]]
                anchors[name] = next((each for each in around if start < origins[each].stop), "".join(around[-1:]))
            elif name in origins and origins[name].frames:
                anchors[name] = name
        return {name: anchor for name, anchor in anchors.items() if anchor}

    def follow(self, old: Mapping[str, Origin], new: Mapping[str, Origin], moves: Mapping[str, Move]) -> None:
        """Carry edits over to where their pictures are now. Those whose pictures are gone wait for their return."""
        contents = {origin.file: origin.content for origin in new.values()}
        self.origins = {name: origin.model_copy() for name, origin in old.items() if name in self.edits} | dict(new)
        for name, anchor in self.anchors(old).items():
            before, edits = old[anchor], self.edits[name]
            if anchor in moves:
                edits |= _moved(edits, before, new[anchor], moves[anchor])
            elif contents.get(before.file, before.content) != before.content and not before.lost:
                # The file holds other pictures. A wish to keep the row was not about those.
                if edits.get("keep") == "yes":
                    del edits["keep"]
                    self.edited_rows.get(name, {}).pop("keep", None)
                if name == anchor:
                    self.origins[name].lost = True

    def apply(self, rows: Iterable[Cells]) -> list[Cells]:
        """The rows with the user's edits, and after them the edited rows that the build no longer makes."""
        made = {row["videoid"]: row for row in rows}
        gone = (name for name in self.edited_rows if name not in made)
        lost = {name: self.edited_rows[name] | {"videoid": name, "reason": LOST} for name in gone}
        return [_edited(row, self.edits.get(name, {})) for name, row in (made | lost).items()]

    def write(self, dataset: Path, rows: list[Cells]) -> None:
        """Stopping at any point leaves tables that match one of the recorded versions."""
        self.written.append({row["videoid"]: _editable(row) | {"reason": row.get("reason", "")} for row in rows})
        self.edited_rows |= {row["videoid"]: _editable(row) for row in rows if row["videoid"] in self.edited_rows}
        write_text(ledger_path(dataset), self.model_dump_json())
        theirs = list(dict.fromkeys(column for row in rows for column in row if column not in REJECTED_COLUMNS))
        kept, rejected = [row for row in rows if not row.get("reason")], [row for row in rows if row.get("reason")]
        _rewrite(dataset / TABLE, [*COLUMNS, *theirs], kept)
        _rewrite(dataset / REJECTED_TABLE, [*REJECTED_COLUMNS, *theirs], rejected)
        self._update_exports(dataset, {row["videoid"]: row["name"] for row in kept})
        del self.written[:-1]
        write_text(ledger_path(dataset), self.model_dump_json())

    def _notice_edits(self, dataset: Path) -> None:
        seen, sources = set(), Sources.read(dataset)
        # Version 1 has no such record.
        sources.files = sources.files or {
            name: row["file"] for rows in self.written for name, row in rows.items() if "file" in row
        }
        for table in filter(Path.is_file, (dataset / REJECTED_TABLE, dataset / TABLE)):
            listed = set()
            for row in read_table(table, "videoid", CAPTION_COLUMNS, keep_unnamed=True):
                sources.restore_name(row)
                if (name := row["videoid"]) in listed or not re.fullmatch(r"\w[\w-]{0,199}", name):
                    raise MagicTimeError(f"{row.where} needs a videoid of its own, made of letters, digits, - and _.")
                listed.add(name)
                self._notice_row(row, in_dataset=table.name == TABLE, exported=export_path(dataset, name))
            seen |= listed
        if (dataset / TABLE).is_file() and self.written:
            for name in self.written[0].keys() - seen:
                # A row that only one version has may be missing because a write failed.
                reasons = {rows[name].get("reason", "") if name in rows else None for rows in self.written}
                if reasons == {""}:
                    self.edits.setdefault(name, {})["keep"] = "no"
                elif reasons == {LOST} and (dataset / REJECTED_TABLE).is_file():
                    self.edited_rows.pop(name, None)

    def _notice_row(self, row: Row, in_dataset: bool, exported: Path) -> None:
        name, cells = row["videoid"], _editable(_canonical(row))
        versions = [rows[name] for rows in self.written if name in rows]

        def is_new(column: str, value: str) -> bool:
            written = [version.get(column, "") for version in versions]
            mangled = column in ("title", "name") and any(is_mangled(cell, value) for cell in written)
            return value not in written and not mangled and bool(value or versions)

        changes = {column: value for column, value in cells.items() if is_new(column, value)}
        if in_dataset and not cells.get("keep"):  # this table needs no such column, so an empty cell undoes nothing
            changes.pop("keep", None)
        if "kind" not in changes and (flagged := kind_by_flag(row)) and is_new("kind", flagged):
            changes["kind"] = flagged
        if "name" not in changes and (caption := own_caption(exported)) and is_new("name", caption):
            changes["name"] = caption
        if in_dataset and not self.was_kept(name):  # added, or moved over from the rejected
            changes["keep"] = cells.get("keep") or "yes"
        if changes:
            self.edits[name] = self.edits.get(name, {}) | changes
            if cells.get("start_frame") or "name" in changes or (in_dataset and "file" in changes):
                self.edited_rows[name] = cells

    def _update_exports(self, dataset: Path, captions: dict[str, str]) -> None:
        for name in {name for rows in self.written for name in rows}:
            video = export_path(dataset, name)
            text = video.with_suffix(".txt")
            if name not in captions:  # moved, not deleted: with its source gone, this may be the only copy
                for file in filter(Path.exists, (video, text)):
                    set_aside(file, dataset)
            elif video.exists() and (found := own_caption(video)) != captions[name]:
                ours = {one_line(rows[name].get("name", "")) for rows in self.written if name in rows}
                if found and found not in ours and text.exists():  # edited both here and in the table, which wins
                    set_aside(text, dataset)
                write_text(text, captions[name] + "\n")


def ledger_path(dataset: Path) -> Path:
    return dataset / WORK_FOLDER / "ledger-v1.json"  # version 2 only adds fields


def _rewrite(table: Path, columns: list[str], rows: list[Cells]) -> None:
    comments = read_comments(table, "videoid") if table.is_file() else []
    write_table(table, columns, map(_complete, rows), for_editing=True, comments=comments)


def _canonical(row: Row) -> Cells:
    """The cells as we would write them, so that a spreadsheet's way with numbers is not taken for an edit."""
    frames = {column: row.integer(column) for column in ("start_frame", "stop_frame")}
    cells = {column: "" if number is None else str(number) for column, number in frames.items()}
    cells |= {"keep": read_keep(row), "kind": read_kind(row) or "", "name": caption_in(row)}
    cells["crop"] = " ".join(map(str, read_crop(row) or ()))
    # A caption typed in a column of another name, which the trainer reads too, moves to ours.
    columns = dict.fromkeys("name" if column in CAPTION_COLUMNS else column for column in row)
    return {column: cells.get(column, row[column]) for column in columns}


def _moved(edits: Cells, before: Origin, after: Origin, move: Move) -> Cells:
    """Edited cells as they must read for the same pictures in their new place."""
    cells = {"file": after.file} if "file" in edits else {}
    for column in filter(edits.get, ("start_frame", "stop_frame")):
        old = int(edits[column])
        new = max(0, round(old * move.stretch + move.offset))
        was_trimmed = before.content != after.content and before.start <= old <= before.stop
        cells[column] = str(min(max(new, after.start), after.stop) if was_trimmed else new)
    if edits.get("crop") and before.width:
        cells["crop"] = " ".join(str(int(edge) * after.width // before.width) for edge in edits["crop"].split())
    return cells


def _editable(row: Cells) -> Cells:
    return {column: value for column, value in row.items() if column not in DERIVED}


def _edited(row: Cells, edits: Cells) -> Cells:
    """An emptied caption or kind goes back to the build's own."""
    edits = {column: value for column, value in edits.items() if value or column not in ("name", "kind")}
    return row | edits | ({"captioned_by": "edited"} if "name" in edits else {})


def _complete(row: Cells) -> Cells:
    flag = {"timelapse": "0", "ordinary": "1"}.get(row.get("kind", ""), "")
    return row | {"magictime_format": str(FORMAT_VERSION), "is_transmit": flag}
