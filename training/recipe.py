"""The paper's recipe (section 3.3): S on keyframes, T on clips, then the text adapter, each with all else frozen."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers

from magictime_core.devices import choose_device, if_memory_runs_out
from magictime_core.errors import MagicTimeError
from magictime_core.files import exclusive
from magictime_core.video.extract import Cascade
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.adapter_files import write_adapter
from magictime_core.weights.kinds import AdapterKind

from .cache import TEXT, Cache, digest
from .config import Config
from .footage import Footage
from .model import Model, adapter_files, lasting_name
from .model_card import write_model_card
from .progress import say
from .record import LOGS, Record, adapter_path, check_folder, claim
from .stage import StageRun
from .video_footage import VideoFootage, buckets

SHAPING = {"captions", "frame_choice", "windows", "keyframes", "held_out", "seed", "split", "eight_bit"}
OUT_OF_MEMORY = (
    "Memory ran out. Lower micro_batch, width, height or frames, or set gradient_checkpointing or eight_bit."
)


def train(config: Config, footage: Footage | None = None, overwrite: bool = False) -> Record:
    """Run the stages that `config.out` does not hold yet. Without `footage`, it comes from `config.data`."""
    # `accelerate launch --use_fsdp` sets this. Left set, it would make transformers load real weights into the first
    # process alone, and every process here encodes text.
    if os.environ.pop("ACCELERATE_USE_FSDP", None) == "true":
        config = config.model_copy(update={"fsdp": True})
    accelerator = start_accelerator(config)
    model = Model(config, accelerator.device)
    with output_folder(config, accelerator, overwrite):
        footage = footage or open_footage(config, model, config.cache_folder)
        introduce(config, model, footage)
        adapters = model.read_adapters(adapter_files(config.start_from) if config.start_from else {})
        record = open_record(config.out, accelerator, overwrite)  # last, so that a mistake discards nothing
        settings = {kinds: settings_of(kinds, config, model, footage) for kinds in config.groups()}
        for kinds in settings:
            record.check("+".join(kinds), kinds, settings[kinds])
        with tracking(accelerator), if_memory_runs_out(OUT_OF_MEMORY):
            for kinds in settings:
                adapters |= model.read_adapters({kind: adapter_path(config.out, kind) for kind in record.trained()})
                run_stage(StageRun(kinds, config, model, footage, adapters, accelerator), settings[kinds], record)
        if accelerator.is_main_process and config.cache is None:  # other runs may need what a shared cache holds
            tidy_cache(config.cache_folder, footage)
    return record


def tidy_cache(cache: Path, footage: Footage) -> None:
    """Keep only what another run on these clips would take long to make again."""
    Cache(cache / TEXT).keep_only(set())
    if isinstance(footage, VideoFootage):
        footage.forget_others()


def start_accelerator(config: Config) -> Accelerator:
    trackers = {"auto": ["tensorboard"] if find_spec("tensorboard") else [], "none": []}.get(config.tracker)
    if trackers is None and config.tracker not in (installed := [each.value for each in get_available_trackers()]):
        raise MagicTimeError(
            f"The tracker {config.tracker} is not installed. Choose from: {', '.join(['none', *installed])}."
        )
    patient = InitProcessGroupKwargs(timeout=timedelta(hours=6))  # one process may have all the long clips to encode
    log_with: Any = [config.tracker] if trackers is None else trackers
    return Accelerator(
        cpu=choose_device().type == "cpu", log_with=log_with or None, project_dir=config.out, kwargs_handlers=[patient]
    )


@contextmanager
def tracking(accelerator: Accelerator) -> Iterator[None]:
    """Not `end_training`, which would also end the group of processes."""
    accelerator.init_trackers(LOGS)
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


@contextmanager
def output_folder(config: Config, accelerator: Accelerator, overwrite: bool) -> Iterator[None]:
    if config.start_from and lasting_name(config.start_from) == str(config.out.resolve()):
        raise MagicTimeError(f"{config.out} is the folder to start from. Choose another --out, so that it is kept.")
    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(exclusive(config.out))
            check_folder(config.out, overwrite)
        accelerator.wait_for_everyone()
        yield


def open_record(out: Path, accelerator: Accelerator, overwrite: bool) -> Record:
    if accelerator.is_main_process:
        claim(out, overwrite)
    accelerator.wait_for_everyone()
    record = Record.read(out)
    accelerator.wait_for_everyone()
    return record


def open_footage(config: Config, model: Model, cache: Path) -> Footage:
    if config.data is None:
        from .mini.footage import built_in_footage

        built_in = built_in_footage()
        if built_in.clips[0].size != model.size:
            raise MagicTimeError("The built-in footage has mini's size alone. Name your own clips with --data.")
        return built_in
    if config.out.resolve().is_relative_to(config.data.resolve()):
        raise MagicTimeError(
            f"{config.out} is inside {config.data}, where previews would pass for clips. Choose another --out."
        )
    sizes = [model.size] if config.crop_to_size else buckets(*model.size, model.size_step)
    footage = VideoFootage(config.data, config.caption, Cascade(config.cascade), cache, sizes, model.identity)
    if config.captions == "title" and (bare := next((clip for clip in footage.clips if not clip.title), None)):
        raise MagicTimeError(f"captions is title, but {bare.name} has no title. Add a title column to the table.")
    return footage


def introduce(config: Config, model: Model, footage: Footage) -> None:
    for name, reason in getattr(footage, "skipped", {}).items():
        say(f"Skipping {name}: {reason}")
    for name, note in model.cut_captions(footage.clips).items():
        say(f"{name}: {note}")
    timelapses = sum(clip.timelapse for clip in footage.clips)
    clips = f"Time-lapses: {timelapses}. Ordinary clips: {len(footage.clips) - timelapses}."
    say(f"Training {config.model} with the {config.preset} preset. {clips}")


def settings_of(kinds: Sequence[AdapterKind], config: Config, model: Model, footage: Footage) -> dict[str, Any]:
    """All that decides what a stage learns. File dates are left out, so a run can move to another machine."""
    clips = [
        (clip.name, clip.caption, clip.title, clip.frames, clip.size, clip.timelapse, clip.cuts)
        for clip in footage.clips
    ]
    return {
        **{key: model.base.get(key) for key in ("model", "style", "checkpoint")},
        "start_from": config.start_from and lasting_name(config.start_from),
        "footage": digest(clips),
        "frames": model.frames,
        "size": list(model.size),
        **config.model_dump(include=SHAPING),
        **config.stage(kinds[-1]).model_dump(exclude={"micro_batch"}),
        **{
            f"{kind}.{key}": value
            for kind in kinds[:-1]
            for key, value in config.stage(kind)
            if key in ("rank", "form")
        },
    }


def run_stage(stage: StageRun, settings: dict[str, Any], record: Record) -> None:
    """The record names a stage finished only once its files are whole, and its checkpoint goes only after that."""
    is_main, checkpoint = stage.accelerator.is_main_process, record.checkpoint(stage.name)
    if stage.name in record.finished():
        say(f"{stage.name}: finished already")
    else:
        record.stages[stage.name] = {"settings": settings}
        if is_main:
            record.save()
        trained = stage.run(checkpoint)
        record.stages[stage.name]["result"] = stage.result()
        if is_main:
            backbone, base = stage.backbone.name, stage.model.base
            adapters = [Adapter(kind, layers, backbone, stage.tags, base) for kind, layers in trained.items()]
            if base["adapters"] == "none":  # the folder must be whole without the one that it started from
                adapters += [
                    replace(adapter, base=base)
                    for kind, adapter in stage.frozen.items()
                    if kind not in record.trained()
                ]
            for adapter in adapters:
                write_adapter(adapter_path(record.out, adapter.kind), adapter)
            record.save()
    if is_main:
        checkpoint.unlink(missing_ok=True)
        write_model_card(record, list(dict.fromkeys(clip.caption for clip in stage.footage.clips))[:5])
    stage.accelerator.wait_for_everyone()
