"""A finished film from a recording, a folder of photos or a generated clip."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import __version__
from ..diffusion.curves import parse_curve
from ..errors import MagicTimeError
from ..util.files import expanded
from ..video.clips import Clip
from ..video.footage import LARGEST, Footage, Watch, plain_reel, recording_reel
from ..video.pictures import at_most
from ..video.recordings import recording_in
from ..video.write import SMOOTH_FPS, check_fps, frame_count, read_settings
from .infill import SavedLinks, link_size
from .options import RETIMING, as_only_model, divided, flag, infill_model, parse_size
from .pipeline import Pipeline
from .records import picture_hash
from .settings import check_choices
from .video import Bars, Video, counted, tqdm_bars

log = logging.getLogger(__name__)

SECONDS = 10.0
ANY_CHANGE = "A time-lapse from a fixed camera, in which the subject changes slowly and steadily."


def retime(clip: str | Path, **options: Any) -> Video:
    """Keywords are the options of `magictime retime`."""
    given = {name: value for name, value in options.items() if value is not None}
    with tqdm_bars() as progress:
        return retimed(recording_in(expanded(clip)).path, given, progress)


def retimed(path: Path, options: dict[str, Any], progress: Bars) -> Video:
    if unknown := options.keys() - {"prompt", *RETIMING["film"], *RETIMING["infill"]}:
        raise MagicTimeError(f"retime has no option {min(unknown)}.")
    choice, request = divided({"seconds": SECONDS, "fps": SMOOTH_FPS} | options)
    check_choices(request)
    seconds, fps = request.seconds or 0, request.fps or 0
    check_fps(fps)
    count, curve = frame_count(seconds, fps), parse_curve(request.progress or "even")
    footage, made_with = Footage.of(Clip(path)), read_settings(path) or {}
    if footage.info.frames < 2:
        raise MagicTimeError(f"{path} has one frame. To make a film from a picture, use generate --start-image.")
    own = footage.info.width, footage.info.height
    size = at_most(own, LARGEST) if request.size is None else parse_size(request.size)
    record = {name: value for name in RETIMING["film"] if (value := getattr(request, name)) is not None}
    record |= {"source": path.absolute().name, "size": f"{size[0]}x{size[1]}", "version": __version__}

    pipeline = Pipeline(as_only_model(choice)) if infill_model(choice) else None
    links = replace(
        request, prompt=request.prompt or str(made_with.get("prompt", ANY_CHANGE)), progress=None, clean=None
    )
    if pipeline:
        links = replace(links, size=link_size(pipeline.spec, size, request))
        for warning in pipeline.check_links(links):
            log.warning(warning)
    for name in () if pipeline else sorted(options.keys() & {"prompt", *RETIMING["infill"]} - {"infill"}):
        log.warning(f"{flag(name)} has no effect without a model to --infill.")

    wanted = curve.film(count)
    if "prompt" in made_with and request.clean is None:  # a generated clip has no nights or bumps
        reel = plain_reel(footage, size)
    else:
        reel = recording_reel(footage, size, wanted, request.clean is not False, watcher(progress))
    video = Video(reel, wanted, fps, record, inputs=[path, *Clip(path).files()], quality=request.quality)
    if not pipeline:
        return video
    record["infill"] = pipeline.record(links)
    saved = SavedLinks.of(record, picture_hash(path))
    return replace(video, reel=pipeline.infill(reel, links, curve, count, saved, progress), when_shown=saved.delete)


def watcher(progress: Bars) -> Watch:
    return lambda frames, total: counted(frames, progress("Scanning", total))
