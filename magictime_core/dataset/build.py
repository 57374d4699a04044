"""From a pile of videos to a dataset (section 3.2): survey, caption, apply the user's edits, export and write."""

import logging
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import clear_abandoned, exclusive
from ..util.ownership import require_apart
from ..util.tables import Row
from .captioners import Captioner, model_name
from .captioning import Answers, Captioning, Question
from .curate import Filters
from .export import export_clip, export_path
from .fusion import KEYFRAMES, Prompts, read_caption_prompts
from .ledger import LOST, REJECTED_TABLE, REMOVED, Cells, Ledger, ledger_path
from .location import read_info, source_folder, without_paths, write_info
from .manifest import EXPORT_FOLDER, TABLE, clip_in
from .migration import remove_old_records
from .pool import WorkerPool
from .report import claim_report, take_in_edits, write_report
from .sources import Sources
from .store import Store
from .survey import Candidate, Footage, Rules, find_footage, survey

UNCAPTIONED = ("no answer", "bad answer")
NOT_A_TIMELAPSE = "not a time-lapse: the verdict of the captioner"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    rules: Rules = field(default_factory=Rules)
    captioner: Captioner | None = None  # without one, titles are the captions
    prompts: Prompts = field(default_factory=read_caption_prompts)
    keyframes: int = KEYFRAMES
    keep_ordinary: bool = False
    export_size: int | None = None  # the longest side of exported clips, if any are wanted
    dry_run: bool = False


@dataclass(frozen=True)
class Summary:
    videos: int
    clips: int
    uncaptioned: int  # those of the clips that have no title to serve as a caption
    rejected: dict[str, int]  # by the first words of the reason
    requests: int  # what captioning needed when the build began, if no answer had to be asked for again
    images: int


def build(source: Path, out: Path, options: Options, pool: WorkerPool) -> Summary:
    """Build the dataset in `out`, or bring it up to date. A dry run only splits, and keeps that for the build."""
    source, out = source.resolve(), out.resolve()
    _check_target(source, out)
    require_apart([out / TABLE, out / REJECTED_TABLE], [options.rules.metadata])
    footage = find_footage(source, out)
    root, videos = footage.root, footage.videos
    writes = pool.rank == 0 and not options.dry_run
    with exclusive(out) if pool.rank == 0 else nullcontext():
        if writes:
            claim_report(out)
            take_in_edits(out)
            write_info(out, root, source, next(iter(videos)))
            clear_abandoned(out / EXPORT_FOLDER)  # other trainers would take a killed build's files for clips
        ledger, store = _read_ledger(out, pool), Store(out)
        surveyed = survey(footage, options.rules, ledger, store, pool)
        candidates = surveyed.candidates
        _warn_of_idle_filters(candidates, options.rules.filters)
        answers, costs = _caption(candidates, ledger, options, store, pool)
        made = [_row(each, answers.get(each.id), options, ledger) for each in candidates]
        ledger = _read_ledger(out, pool)  # captioning may have taken hours, with the tables open to edits
        surveyed.update(ledger)
        rows = [_decide(row, ledger.edits.get(row["videoid"], {}), options.dry_run) for row in ledger.apply(made)]
        if not options.dry_run and (options.export_size or (out / EXPORT_FOLDER).is_dir()):
            _export(rows, root, out, options.export_size, pool)
        for row in rows:
            row["reason"] = without_paths(row["reason"], root, out)
        if writes:
            ledger.write(out, rows)
            _sources(footage, candidates, rows).write(out)
            remove_old_records(out)
            write_report(out, WorkerPool(pool.workers, pool.track))
    rejected = Counter(row["reason"].partition(":")[0] for row in rows if row["reason"])
    requests, images = sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)
    kept = [row for row in rows if not row["reason"]]
    uncaptioned = 0 if options.captioner else sum(not row.get("name") for row in kept)
    return Summary(len(videos), len(kept), uncaptioned, dict(rejected.most_common()), requests, images)


def _check_target(source: Path, out: Path) -> None:
    if source.is_relative_to(out):
        raise MagicTimeError(f"{out} holds the videos themselves. Give the dataset a folder of its own.")
    taken = out.is_file() or (out.is_dir() and any(path.name[0] != "." for path in out.iterdir()))
    if info := read_info(out):
        root, names = source_folder(out), [str(info.get("first_video", "")), *Sources.read(out).hashes]
        earlier = root / str(info.get("only", ""))
        if earlier not in (source, out) and any(os.path.exists(root / name) for name in names if name != "."):  # noqa: PTH110
            raise MagicTimeError(f"{out} was built from {earlier}. Add videos there, or choose another folder.")
    elif taken and not ledger_path(out).exists():
        raise MagicTimeError(f"{out} already exists and is not a dataset. Choose a new or empty folder.")


def _warn_of_idle_filters(candidates: list[Candidate], filters: Filters | None) -> None:
    if filters and filters != Filters() and not any(each.video.published for each in candidates):
        log.warning("The filters on titles, views and hashtags have no effect: no video has views or hashtags.")


def _sources(footage: Footage, candidates: list[Candidate], rows: list[Cells]) -> Sources:
    return Sources(
        hashes={each.file: each.content for each in candidates if each.content},
        files={row["videoid"]: row.get("file", "") for row in rows},
        sidecars={footage.name(each.path): each.reason for each in footage.left_out if each.sidecar},
    )


def _read_ledger(out: Path, pool: WorkerPool) -> Ledger:
    return pool.gather(Ledger.read(out) if pool.rank == 0 else Ledger())[0]


def _caption(
    candidates: list[Candidate], ledger: Ledger, options: Options, store: Store, pool: WorkerPool
) -> tuple[dict[str, Answers], list[tuple[int, int]]]:
    """The answers by id, and the requests and images that each shot still needed."""
    if not options.captioner:
        return {}, []
    captioning = Captioning(options.captioner, options.prompts, store, options.keyframes, options.rules.retry_failed)
    answers, wanted = {}, {}
    for each in candidates:
        if each.shot and not _has_own_caption(each, options):
            hint = each.video.caption or each.title
            question = Question(each.shot.of(each.path), each.shot.fingerprint, hint, each.video.hashtags or ())
            answers[each.id] = captioning.known(question)
            edits = ledger.edits.get(each.id, {})
            if not edits.get("name") and (edits.get("keep") or ("no" if each.reason else "yes")) == "yes":
                wanted[each.id] = question
    costs = pool.gather([captioning.cost(question) for question in wanted.values()])[0]
    if not options.dry_run:
        completed = pool.map("Captioning", captioning.complete, list(wanted.values()), options.captioner.concurrency)
        answers |= zip(wanted, completed)
    return answers, costs


def _has_own_caption(each: Candidate, options: Options) -> bool:
    """The caption of a whole video does not tell what one of its shots shows, so there a model takes it as a hint."""
    return bool(each.video.caption) and not (each.siblings and options.captioner)


def _row(each: Candidate, answers: Answers | None, options: Options, ledger: Ledger) -> Cells:
    row = {"videoid": each.id, "file": each.file, "title": each.title, "reason": each.reason, "name": ""}
    if not each.shot:
        return row
    row |= {"start_frame": str(each.shot.start), "stop_frame": str(each.shot.stop)}
    row |= {"crop": " ".join(map(str, each.shot.crop or ())), "category": each.video.category}
    row |= {"kind": each.video.kind or "timelapse", "weight": each.video.weight}
    if _has_own_caption(each, options):
        return row | {"name": each.video.caption, "captioned_by": "source"}
    if not (answers and options.captioner):
        return row | {"name": each.title, "captioned_by": "title"}
    if not (verdict := answers.verdict):
        overruled = ledger.edits.get(each.id, {}).get("keep") == "yes"
        return row | {"reason": (answers.failure or each.reason) if overruled else (each.reason or answers.failure)}
    row |= {
        "name": verdict.caption,
        "captioned_by": model_name(options.captioner.model),
        "reasoning": verdict.reasoning,
    }
    row["category"] = each.video.category or verdict.category
    if not (verdict.timelapse or each.video.kind):
        row |= {"kind": "ordinary", "reason": each.reason or ("" if options.keep_ordinary else NOT_A_TIMELAPSE)}
    return row


def _decide(row: Cells, edits: Cells, dry_run: bool) -> Cells:
    """The user has the last word on whether a shot stays, so long as it has a caption or would be given one."""
    reason, keep = row["reason"], edits.get("keep")
    wanted = keep == "yes" or reason.startswith(UNCAPTIONED) or (reason == NOT_A_TIMELAPSE and edits.get("kind"))
    captioned = row.get("name") or row.get("captioned_by") == "title"
    added = reason == LOST and "file" in edits  # by the user, who may give it a caption later
    if keep == "no":
        reason = REMOVED
    elif wanted and (captioned or added or (dry_run and keep and row.get("start_frame"))):
        reason = ""
    return row | {"reason": reason, "kind": row.get("kind") or ("" if reason else "timelapse")}


def _export(rows: list[Cells], root: Path, out: Path, longest: int | None, pool: WorkerPool) -> None:
    def export(row: Cells) -> str:
        try:
            if clip := clip_in(Row(row.items(), f"{out / TABLE}, {row['videoid']}"), root):
                export_clip(clip, export_path(out, row["videoid"]), longest)
        except MagicTimeError as error:
            if isinstance(error.__cause__, OSError):  # a full disk is no fault of this clip
                raise
            return f"not exported: {error}"
        return ""

    kept = [row for row in rows if not row["reason"]]
    for row, failure in zip(kept, pool.map("Exporting", export, kept)):
        row["reason"] = failure
