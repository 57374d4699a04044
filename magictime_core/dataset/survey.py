"""The part of a build that needs no captioner: find the videos, curate them, split them, and drop unusable shots."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from ..errors import MagicTimeError
from ..util.hashing import digest
from ..util.tables import SPREADSHEET_SUFFIXES
from ..video.clips import Clip, LeftOut
from ..video.extract import Cascade
from ..video.read import probe
from ..video.recordings import find_recordings
from .curate import METADATA_COLUMNS, Filters, Metadata, describe, metadata_in, title_of
from .following import Move, Origin, duplicates_among, follow
from .ledger import Ledger
from .manifest import RANGE_COLUMNS, is_labelled
from .migration import first_version_origins
from .pool import WorkerPool
from .sidecars import FOLDER_TABLES, beside, first_file, rows_by_video
from .sources import content_hash
from .split import Shot, split
from .store import Store

LIVE_PHOTO_SECONDS = 4
MAX_ALIKE = 20  # files of one folder that each get a row for the same reason
UNLISTABLE = re.compile(r"[\\\r\ud800-\udfff]|(?<=^.):|^\s|\s$")  # these would not be read back as the same file
FAULTS = {
    "blank": "blank: its frames are one flat colour",
    "frozen": "frozen: nothing moves or changes",
    "unrelated": "not one scene over time: its pictures show different things",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    metadata: Path | None = None
    filters: Filters | None = field(default_factory=Filters)
    cascade: Cascade = field(default_factory=Cascade)
    min_frames: int = 16
    retry_failed: bool = False


@dataclass(frozen=True)
class Footage:
    """What a source holds. Names are relative to `root`."""

    root: Path
    videos: dict[str, Path]
    left_out: list[LeftOut]

    def name(self, path: Path) -> str:
        return UNLISTABLE.sub("?", path.relative_to(self.root).as_posix())


@dataclass
class Candidate:
    """A shot, or a whole file that was rejected before it had any."""

    path: Path
    file: str  # the path relative to the source folder
    video: Metadata = field(default_factory=Metadata)
    reason: str = ""
    shot: Shot | None = None
    siblings: int = 0  # how many other shots its video has
    content: str = ""  # the file's hash
    lasting_id: str = ""  # a shot keeps its id for as long as its pictures can be found

    @property
    def id(self) -> str:
        """Safe as a file name and in a spreadsheet, and the same whatever other videos come and go."""
        stem = "_".join(re.findall(r"[^\W_]+", self.path.stem))[:40] or "clip"
        return self.lasting_id or f"{stem}_{digest(self.file)[:8]}" + (f"_{self.shot.start}" if self.shot else "")

    @property
    def title(self) -> str:
        return title_of(self.path, self.video)

    @property
    def origin(self) -> Origin:
        if not (shot := self.shot):
            return Origin(file=self.file, content=self.content)
        facts = shot.model_dump(include={"start", "stop", "fingerprint", "signature"})
        return Origin(file=self.file, content=self.content, width=shot.width + 2 * (shot.crop or [0])[0], **facts)


@dataclass(frozen=True)
class Survey:
    candidates: list[Candidate]
    old: dict[str, Origin]  # the shots of the last build, by id
    moves: dict[str, Move]  # where those are now

    def update(self, ledger: Ledger) -> None:
        ledger.follow(self.old, {each.id: each.origin for each in self.candidates}, self.moves)


def find_footage(source: Path, out: Path) -> Footage:
    """The dataset may lie inside its source. A folder of photos that has videos in it too is called `.`."""
    found = find_recordings(source, exclude=out)
    paths, missed = [clip.path for clip in found.clips], [each for each in found.left_out if not each.sidecar]
    if not paths:
        why = f" {missed[0].path.name}: {missed[0].reason}." if missed else ""
        raise MagicTimeError(f"{source} holds no videos and no folders of numbered photos.{why}")
    root = source.parent if paths == [source] else source
    return Footage(root, {path.relative_to(root).as_posix(): path for path in paths}, found.left_out)


def survey(footage: Footage, rules: Rules, ledger: Ledger, store: Store, pool: WorkerPool) -> Survey:
    listed, overruled = _read_metadata(footage, rules.metadata), ledger.overruled()

    def examine(name: str) -> list[Candidate]:
        whole = Candidate(footage.videos[name], name, content=content_hash(footage.videos[name]))
        wanted = whole.content in overruled or ledger.edits.get(whole.id, {}).get("keep") == "yes"
        return _examine(whole, listed.get(name), rules, wanted, store)

    candidates = [each for found in pool.map("Splitting", examine, list(footage.videos)) for each in found]
    shots = [each for each in candidates if each.shot]
    new = [each.origin for each in shots]
    old = ledger.origins or first_version_origins(ledger, new, footage.root, store.dataset)
    moves = follow(old, new, ledger.anchors(old).values(), footage.root, store)
    _assign_ids(shots, moves, reserved=moves.keys() | (ledger.edits.keys() & old.keys()))
    _reject_duplicates(shots, ledger, store)
    return Survey(candidates + _left_out(footage), old, moves)


def _read_metadata(footage: Footage, table: Path | None) -> dict[str, Metadata]:
    for each in footage.left_out:
        is_table = each.path.suffix.lower() in (".csv", ".tsv", *SPREADSHEET_SUFFIXES) and each.path.name[0] != "."
        if is_table and each.path.name.lower() not in FOLDER_TABLES and not (table and table.resolve() == each.path):
            log.warning("%s is not read. If it holds captions, name it with --metadata.", each.path)
    rows = rows_by_video(footage.root, list(footage.videos), METADATA_COLUMNS, table)
    if ranged := next((row for row in rows.values() if row.first(*RANGE_COLUMNS)), None):
        raise MagicTimeError(
            f"{ranged.where} gives a range of frames or a crop, but a build finds its own. "
            "Train on that table as it is, with --data, or remove those columns."
        )
    labelled = is_labelled(rows.values())
    return {name: metadata_in(row, labelled) for name, row in rows.items()}


def _examine(whole: Candidate, listed: Metadata | None, rules: Rules, overruled: bool, store: Store) -> list[Candidate]:
    shown = UNLISTABLE.sub("?", whole.file)
    if shown != whole.file:
        return [Candidate(Path(shown), shown, reason="unreadable: a table cannot hold its name; rename it")]
    try:
        whole.video = describe(whole.path, whole.file, listed)
    except (MagicTimeError, OSError) as error:
        return [replace(whole, reason=f"unreadable: {error}")]
    if whole.video.unwanted and not overruled:
        return [replace(whole, reason="removed: your table has `no` under `keep`")]
    if rules.filters and not overruled and (objection := rules.filters.objection(whole.video)):
        return [replace(whole, reason=objection)]
    outcome = split(whole.path, rules.cascade, store, rules.retry_failed)
    if outcome.failure or not outcome.shots:
        return [replace(whole, reason=f"unreadable: {outcome.failure or 'it has no frames outside its fades'}")]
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


def _assign_ids(shots: list[Candidate], moves: dict[str, Move], reserved: set[str]) -> None:
    """New pictures never get an id that carries edits, even where they take the place of the old ones."""
    for name, move in moves.items():
        shots[move.to].lasting_id = name
    for each in shots:
        if not each.lasting_id and each.id in reserved:
            each.lasting_id = next(name for number in count(2) if (name := f"{each.id}-{number}") not in reserved)


def _reject_duplicates(shots: list[Candidate], ledger: Ledger, store: Store) -> None:
    """The copy to keep is the one already in the dataset, else the largest, else the one with a video to itself."""

    def precedence(each: Candidate) -> tuple[bool, int, int, int]:
        assert each.shot
        return not ledger.was_kept(each.id), -each.shot.width * each.shot.height, each.siblings, len(each.file)

    usable = sorted((each for each in shots if not each.reason), key=precedence)
    for copy, original in duplicates_among([each.origin for each in usable], store).items():
        usable[copy].reason = f"duplicate: the same as {usable[original].id}"


def _left_out(footage: Footage) -> list[Candidate]:
    """Files that are in no recording. A card full of RAW photos gets one row, not thousands."""
    groups = defaultdict(list)
    for each in footage.left_out:
        if not each.sidecar:
            groups[each.path.parent, each.reason if ":" in each.reason else f"left out: {each.reason}"].append(
                each.path
            )
    rows = []
    for (_, reason), paths in groups.items():
        if len(paths) > MAX_ALIKE:
            paths, reason = paths[:1], f"{reason}; so are {len(paths) - 1:,} more files in its folder"
        rows += [Candidate(Path(name := footage.name(path)), name, reason=reason) for path in paths]
    return rows
