"""The part of a build that needs no captioner: find the videos, curate them, split them, and drop unusable shots."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import MagicTimeError
from ..hashing import digest
from ..video.clips import Clip
from ..video.extract import Cascade
from ..video.read import probe
from ..video.recordings import find_clips
from .curate import METADATA_COLUMNS, Filters, Metadata, describe, metadata_in, title_of
from .ledger import Ledger
from .manifest import RANGE_COLUMNS, is_labelled, relative_name
from .pool import WorkerPool
from .screening import find_duplicates
from .sidecars import beside, first_file, rows_by_video
from .split import Shot, split
from .store import Store

LIVE_PHOTO_SECONDS = 4
UNLISTABLE = re.compile(r"[\\\r\ud800-\udfff]|(?<=^.):|^\s|\s$")  # these would not be read back as the same file
FAULTS = {"blank": "blank: its frames are one flat colour", "frozen": "frozen: nothing moves or changes"}


@dataclass(frozen=True)
class Rules:
    metadata: Path | None = None
    filters: Filters | None = field(default_factory=Filters)
    cascade: Cascade = field(default_factory=Cascade)
    min_frames: int = 16
    retry_failed: bool = False


@dataclass
class Candidate:
    """A shot, or a whole video that was rejected before it had any."""

    path: Path
    file: str  # the path relative to the source folder
    video: Metadata
    reason: str = ""
    shot: Shot | None = None
    siblings: int = 0  # how many other shots its video has

    @property
    def id(self) -> str:
        """Safe as a file name and in a spreadsheet, and the same whatever other videos come and go."""
        stem = "_".join(re.findall(r"[^\W_]+", Path(self.file).stem))[:40] or "clip"
        return f"{stem}_{digest(self.file)[:8]}" + (f"_{self.shot.start}" if self.shot else "")

    @property
    def title(self) -> str:
        return title_of(self.path, self.video)


def find_videos(source: Path, out: Path) -> tuple[Path, dict[str, Path]]:
    """The folder that names are relative to, and the videos by name. The dataset may lie inside its source."""
    paths = [clip.path for clip in find_clips(source) if not clip.path.is_relative_to(out)]
    if not paths:
        raise MagicTimeError(f"{source} holds no videos and no folders of numbered photos.")
    root = source.parent if source in paths else source
    return root, {relative_name(path, root): path for path in paths}


def survey(
    root: Path, videos: dict[str, Path], rules: Rules, ledger: Ledger, store: Store, pool: WorkerPool
) -> list[Candidate]:
    rows = rows_by_video(root, list(videos), METADATA_COLUMNS, rules.metadata)
    if ranged := next((row for row in rows.values() if row.first(*RANGE_COLUMNS)), None):
        raise MagicTimeError(
            f"{ranged.where} gives a range of frames or a crop, but a build finds its own. "
            "Train on that table as it is, with --data, or remove those columns."
        )
    labelled = is_labelled(rows.values())
    listed = {name: metadata_in(row, labelled) for name, row in rows.items()}

    def examine(name: str) -> list[Candidate]:
        return _examine(Candidate(videos[name], name, Metadata()), listed.get(name), rules, ledger, store)

    candidates = [each for found in pool.map("Splitting", examine, list(videos)) for each in found]
    _reject_duplicates(candidates, ledger)
    return candidates


def _examine(whole: Candidate, listed: Metadata | None, rules: Rules, ledger: Ledger, store: Store) -> list[Candidate]:
    shown = UNLISTABLE.sub("?", whole.file)
    if shown != whole.file:
        return [Candidate(Path(shown), shown, whole.video, "unreadable: a table cannot hold its name; rename it")]
    try:
        whole.video = describe(whole.path, whole.file, listed)
    except (MagicTimeError, OSError) as error:
        return [replace(whole, reason=f"unreadable: {error}")]
    overruled = ledger.edits.get(whole.id, {}).get("keep") == "yes"
    if whole.video.unwanted and not overruled:
        return [replace(whole, reason="removed: your table has `no` under `keep`")]
    if rules.filters and not overruled and (objection := rules.filters.objection(whole.video)):
        return [replace(whole, reason=objection)]
    outcome = split(whole.path, rules.cascade, store, rules.retry_failed)
    if outcome.failure:
        return [replace(whole, reason=f"unreadable: {outcome.failure}")]
    live = "Live Photo: the few seconds that a phone keeps with a photo" if _is_live_photo(whole.path) else ""
    return [
        replace(whole, reason=live or _fault(shot, rules.min_frames), shot=shot, siblings=len(outcome.shots) - 1)
        for shot in outcome.shots
    ]


def _is_live_photo(path: Path) -> bool:
    """An iPhone saves one as a photo and a short QuickTime movie of the same name."""
    photos = (beside(path, suffix) for suffix in (".HEIC", ".heic", ".JPG", ".jpg", ".JPEG", ".jpeg"))
    return path.suffix.lower() == ".mov" and bool(first_file(photos)) and probe(Clip(path)).seconds < LIVE_PHOTO_SECONDS


def _fault(shot: Shot, min_frames: int) -> str:
    if (frames := shot.stop - shot.start) < min_frames:
        return f"too short: {frames} of the {min_frames} frames needed"
    return FAULTS.get(shot.fault, "")


def _reject_duplicates(candidates: list[Candidate], ledger: Ledger) -> None:
    """The copy to keep is the one already in the dataset, else the largest, else the one with a video to itself."""

    def precedence(entry: tuple[Candidate, Shot]) -> tuple[bool, int, int, int]:
        each, shot = entry
        return not ledger.was_kept(each.id), -shot.width * shot.height, each.siblings, len(each.file)

    usable = sorted(((each, each.shot) for each in candidates if each.shot and not each.reason), key=precedence)
    for copy, original in find_duplicates([shot.fingerprint for _, shot in usable]).items():
        usable[copy][0].reason = f"duplicate: the same as {usable[original][0].id}"
