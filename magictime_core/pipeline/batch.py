"""Many videos in one run, each to its own file, and picking such a run up where it stopped."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import MagicTimeError
from ..util.ownership import require_apart
from ..video.write import check_output
from .clips import unobserved
from .options import ModelChoice, Request, input_files
from .pipeline import Pipeline
from .records import CIRCUMSTANCES, differences, read_record
from .video import Bars

log = logging.getLogger(__name__)

Preview = Callable[[dict[str, Any]], None]  # told the first video's record before any is sampled


class Job(NamedTuple):
    path: Path
    choice: ModelChoice
    request: Request
    where: str = ""  # its file and line, to begin a message with


def generate_all(
    jobs: Sequence[Job], progress: Bars, overwrite: bool, resume: bool, preview: Preview | None = None
) -> list[dict[str, Any]]:
    """The path, record and scores of each video that was made. All are checked before any model is downloaded."""
    pipelines = checked_pipelines(jobs, overwrite or resume)
    for job in jobs:
        with blaming(job):
            pipelines[job.choice].check_length(job.request)
    if resume:
        jobs = [job for job in jobs if not is_done(job, pipelines[job.choice], overwrite)]
    if not jobs:
        return []
    if preview:
        preview(pipelines[jobs[0].choice].record(jobs[0].request))
    made, steps = [], sum(pipelines[job.choice].step_count(job.request) for job in jobs)
    advance = progress("Sampling", steps) if steps else unobserved  # a film from photos alone has only links
    by_model = defaultdict(list)
    for job in jobs:
        by_model[pipelines[job.choice]].append(job)
    for pipeline, its_jobs in by_model.items():  # one model in memory at a time, and each loaded once
        for job in its_jobs:
            video = pipeline.make(job.request, advance, progress)
            video.write(job.path, overwrite, progress)
            made.append({"path": str(job.path), **video.record} | ({"scores": video.scores} if video.scores else {}))
        if len(by_model) > 1:
            pipeline.unload()
    return made


def checked_pipelines(jobs: Sequence[Job], may_exist: bool) -> dict[ModelChoice, Pipeline]:
    require_apart((job.path for job in jobs), {path for job in jobs for path in input_files(job.choice, job.request)})
    pipelines: dict[ModelChoice, Pipeline] = {}
    warnings: list[str] = []
    for job in jobs:
        with blaming(job):
            pipeline = pipelines[job.choice] = pipelines.get(job.choice) or Pipeline(job.choice)
            warnings += pipeline.check(job.request)
        check_output(job.path, may_exist, pipeline.fps(job.request), job.request.quality)
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return pipelines


def is_done(job: Job, pipeline: Pipeline, overwrite: bool) -> bool:
    """What an interrupted run wrote must be what is asked for now, or old and new clips would be mixed."""
    if not (job.path.is_file() or any(job.path.glob("[!.]*"))):
        return False
    changed = differences(read_record(job.path), pipeline.record(job.request))
    reasons = [
        reason
        for name, reason in changed.items()
        if name not in CIRCUMSTANCES or (name == "precision" and job.choice.precision)
    ]
    if reasons and not overwrite:
        raise MagicTimeError(
            f"{job.path} was made differently: {'; '.join(reasons)}. Use the same settings and files, or add "
            "--overwrite to make such clips again."
        )
    return not reasons


@contextmanager
def blaming(job: Job) -> Iterator[None]:
    try:
        yield
    except MagicTimeError as error:
        raise MagicTimeError(f"{job.where}: {error}" if job.where else str(error)) from error
