"""The paper's stages (section 3.3): S on stills, T on clips, then the text adapter, each with all else frozen."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.tracking import get_available_trackers

from magictime_core.backbones.catalogue import is_transformer
from magictime_core.dataset.report import take_in_edits
from magictime_core.errors import MagicTimeError
from magictime_core.util.devices import choose_device, if_memory_runs_out
from magictime_core.util.files import exclusive
from magictime_core.util.hashing import digest
from magictime_core.weights.adapter_files import write_adapter
from magictime_core.weights.kinds import AdapterKind

from .cache import REHEARSAL, TEXT, Cache
from .config import Config
from .footage import Footage
from .meter import say
from .model import Model
from .model_card import write_model_card
from .network import wants_fsdp
from .output import check_extension, check_folder, check_start, claim, drop_spent_checkpoints, remove_paths
from .page import write_progress_page
from .record import EVENT_FILES, LOGS, PAGE, RECORD, VERSION_1_SETTINGS, Record, adapter_path, footage_settings
from .rehearsal import rehearsal_for
from .samples import held_out_clips
from .stage import StageRun
from .unused import unused_in_stage, unused_with_clips, warn_of_launcher_options, warn_of_unused
from .video_footage import VideoFootage, buckets

SHAPING = {"captions", "frame_choice", "clean", "windows", "keyframes", "held_out", "seed", "split", "eight_bit"}
SHAPING |= {"mirror", "recipe", "rehearsal_share", "keep_prompts"}
OUT_OF_MEMORY = (
    "Memory ran out. Lower micro_batch, width, height or frames, or set gradient_checkpointing or eight_bit."
)


def train(config: Config, footage: Footage | None = None, overwrite: bool = False) -> Record:
    """Run the stages that `config.out` does not hold yet. Without `footage`, it comes from `config.data`."""
    # `accelerate launch --use_fsdp` sets this. Left set, it would make transformers load real weights into the first
    # process alone, and every process here encodes text.
    sharded = os.environ.pop("ACCELERATE_USE_FSDP", None) == "true"
    # The command that began a run in version 1 must go on with it, though some defaults have changed.
    version_1 = not overwrite and (config.out / RECORD).is_file() and Record.read(config.out).version_1
    config = config.with_defaults(VERSION_1_SETTINGS) if version_1 else config
    config = config.model_copy(update={"fsdp": True}) if sharded else config
    accelerator = start_accelerator(config)
    warn_of_launcher_options()
    if wants_fsdp(config) and not is_transformer(config.model):
        raise MagicTimeError("FSDP needs a video transformer. Train this model without it, in 8 bits if need be.")
    model = Model(config, accelerator.device, version_1)
    with output_folder(config, accelerator, overwrite):
        footage = footage or open_footage(config, model, config.cache_folder)
        introduce(config, model, footage)
        adapters = dict(model.start)
        rehearsal = rehearsal_for(config, model, footage, adapters)
        record = open_record(config.out, accelerator, overwrite, footage)  # last, so that a mistake discards nothing
        settings = {kinds: settings_of(kinds, config, model, footage) for kinds in config.groups()}
        for kinds in settings:
            record.check("+".join(kinds), kinds, settings[kinds], footage.clips)
            if 0 < record.steps_done("+".join(kinds)) < settings[kinds]["steps"]:
                check_extension(record, kinds)
        if record.version_1 and accelerator.is_main_process:
            remove_paths(config.out, model.base)
        accelerator.wait_for_everyone()
        with tracking(accelerator, record), if_memory_runs_out(OUT_OF_MEMORY):
            for kinds in settings:
                adapters |= model.read_adapters({kind: adapter_path(config.out, kind) for kind in record.trained()})
                stage = StageRun(kinds, config, model, footage, adapters, accelerator, rehearsal)
                run_stage(stage, settings[kinds], record)
        if accelerator.is_main_process:
            write_progress_page(record, model)
        if accelerator.is_main_process and config.cache is None:  # other runs may need what a shared cache holds
            tidy_cache(config.cache_folder, footage)
    return record


def tidy_cache(cache: Path, footage: Footage) -> None:
    """Keep only what another run on these clips would take long to make again."""
    for folder in TEXT, REHEARSAL:
        Cache(cache / folder).keep_only(set())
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
def tracking(accelerator: Accelerator, record: Record) -> Iterator[None]:
    """Not `end_training`, which would also end the group of processes."""
    others = set(record.out.glob(EVENT_FILES))
    accelerator.init_trackers(LOGS)
    try:
        if accelerator.is_main_process:
            record.logs += [digest(path.name) for path in set(record.out.glob(EVENT_FILES)) - others]
            record.save()
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


@contextmanager
def output_folder(config: Config, accelerator: Accelerator, overwrite: bool) -> Iterator[None]:
    check_start(config.start_from, config.out)
    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(exclusive(config.out))
            check_folder(config.out, overwrite)
        accelerator.wait_for_everyone()
        yield


def open_record(out: Path, accelerator: Accelerator, overwrite: bool, footage: Footage) -> Record:
    if accelerator.is_main_process:
        claim(out, overwrite, example_captions(footage))
    accelerator.wait_for_everyone()
    record = Record.read(out)
    accelerator.wait_for_everyone()
    return record


def open_footage(config: Config, model: Model, cache: Path) -> Footage:
    if config.data is None:
        from .mini.footage import built_in_footage

        built_in = built_in_footage(rests=config.recipe == "progress")
        if built_in.clips[0].size != model.size:
            raise MagicTimeError("The built-in footage has mini's size alone. Name your own clips with --data.")
        warn_of_unused(config, unused_with_clips(config, built_in.clips))
        return built_in
    if config.out.resolve().is_relative_to(config.data.resolve()):
        raise MagicTimeError(
            f"{config.out} is inside {config.data}, where previews would pass for clips. Choose another --out."
        )
    if PartialState().is_main_process:
        take_in_edits(config.data if config.data.is_dir() else config.data.parent)
    PartialState().wait_for_everyone()
    sizes = [model.size] if config.crop_to_size else buckets(*model.size, model.size_step)
    footage = VideoFootage(config, config.data, cache, sizes, model.identity)
    if config.captions == "title" and (bare := next((clip for clip in footage.clips if not clip.title), None)):
        raise MagicTimeError(f"captions is title, but {bare.name} has no title. Add a title column to the table.")
    warn_of_unused(config, unused_with_clips(config, footage.clips))
    return footage


def example_captions(footage: Footage) -> list[str]:
    return list(dict.fromkeys(clip.caption for clip in footage.clips))[:5]


def introduce(config: Config, model: Model, footage: Footage) -> None:
    for name, reason in getattr(footage, "skipped", {}).items():
        say(f"Skipping {name}: {reason}")
    for clip in footage.clips:
        if clip.analysis and clip.analysis.warning:
            say(f"{clip.name}: {clip.analysis.warning}")
    for name, note in model.cut_captions(footage.clips).items():
        say(f"{name}: {note}")
    if config.autocast and not model.autocast:
        warn_of_unused(config, iter([("autocast", "it needs float32, on a CPU with bfloat16 instructions")]))
    timelapses = sum(clip.timelapse for clip in footage.clips)
    clips = f"Time-lapses: {timelapses}. Ordinary clips: {len(footage.clips) - timelapses}."
    say(f"Training {config.model} with the {config.preset} preset. {clips}")
    if config.data:
        held_out = ", ".join(sorted(footage.clips[number].name for number in held_out_clips(footage.clips, config)))
        say(f"Mirrored: {sum(clip.mirror for clip in footage.clips)}. Held out: {held_out or 'none'}.")
    say(f"Watch it learn: {(config.out / PAGE).absolute().as_uri()}")


def settings_of(kinds: Sequence[AdapterKind], config: Config, model: Model, footage: Footage) -> dict[str, Any]:
    """All that decides what a stage learns. File dates are left out, so a run can move to another machine."""
    return {
        **model.sources,
        **footage_settings(footage.clips),
        "frames": model.frames,
        "size": list(model.size),
        **config.model_dump(mode="json", include=SHAPING),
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
    is_main = stage.accelerator.is_main_process
    if (done := record.steps_done(stage.name)) >= stage.stage.steps:
        say(f"{stage.name}: finished already")
    else:
        if done:
            say(f"{stage.name}: extending from {done} steps to {stage.stage.steps}")
        warn_of_unused(stage.config, unused_in_stage(stage.config, stage.kinds, stage.adapters, stage.tags))
        if not done:  # or else the record goes on describing the files that are there
            record.stages[stage.name] = {"settings": settings}
        if is_main:
            record.save()
        trained = stage.run(record)
        record.stages[stage.name] = record.stages[stage.name] | {"settings": settings, "result": stage.result()}
        if is_main:
            base, adapters = stage.model.base, stage.adapters_of(trained)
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
        drop_spent_checkpoints(record)
        write_model_card(record, example_captions(stage.footage))
    stage.accelerator.wait_for_everyone()
