"""Version 1 tied edits to a file's name and a shot's first frame. This works out which pictures they were made for."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..util.hashing import digest
from ..video.clips import Clip
from .duplicates import same_scene
from .following import Origin
from .ledger import Ledger, ledger_path
from .location import WORK_FOLDER

OLD_RECORDS = "split-v1", "preview-v1"


def first_version_origins(ledger: Ledger, new: Sequence[Origin], root: Path, dataset: Path) -> dict[str, Origin]:
    """Origins for the rows that have none. Fingerprints that version 1 kept show whether a file has changed since."""
    rows = ledger.edited_rows | {name: row for version in ledger.written for name, row in version.items()}
    if not rows:
        return {}
    prints, written = _old_fingerprints(dataset), ledger_path(dataset).stat().st_mtime if ledger.written else 0
    by_name, by_file, origins = defaultdict(list), {shot.file: shot for shot in new}, {}
    for shot in new:
        by_name[PurePosixPath(shot.file).name].append(shot)
    untouched = {file for file in by_file if all(each.stat().st_mtime <= written for each in Clip(root / file).files())}
    for name, row in rows.items():
        file, (prefix, _, first) = row.get("file", ""), name.rpartition("_")
        if not (prefix.endswith(digest(file)[:8]) and first.isdecimal()):  # the user's own row, or a whole video's
            continue
        start, stop = int(first), int(row.get("stop_frame") or 0)
        was_edited = "stop_frame" in ledger.edits.get(name, {})
        known = [(end, each) for end, each in prints.get(start, []) if was_edited or end == stop]
        here = by_file.get(file) or by_file.get(PurePosixPath(file).parent.as_posix())  # cards are joined now
        if here and (here.file in untouched or not prints):
            if was_edited:
                stop = next((shot.stop for shot in new if shot.file == here.file and shot.stop > start), stop)
            origins[name] = Origin(file=file, content=here.content, start=start, stop=stop)
            continue
        origins[name] = Origin(file=file, content="unknown", start=start, stop=stop)
        for shot in by_name[PurePosixPath(file).name]:
            if any(len(shot.frames) == end - start and same_scene(shot.fingerprint, each) for end, each in known):
                place = {"file": file, "content": "unknown", "start": start, "stop": start + len(shot.frames)}
                origins[name] = shot.model_copy(update=place)  # with its signature, by which it will be followed
    return origins


def remove_old_records(dataset: Path) -> None:
    """They are made again in their new form, and the old ones hold paths."""
    for folder in (dataset / WORK_FOLDER / name for name in OLD_RECORDS):
        for record in folder.glob(f"{'[0-9a-f]' * 32}.json"):
            record.unlink()
        with suppress(OSError):
            folder.rmdir()


def _old_fingerprints(dataset: Path) -> dict[int, list[tuple[int, str]]]:
    """The end and fingerprint of each shot, by its first frame."""
    prints = defaultdict(list)
    for record in (dataset / WORK_FOLDER / OLD_RECORDS[0]).glob("*.json"):
        with suppress(LookupError, TypeError, ValueError):
            for shot in json.loads(record.read_bytes())["shots"]:
                prints[shot["start"]].append((shot["stop"], shot["fingerprint"]))
    return dict(prints)
