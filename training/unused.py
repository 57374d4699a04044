"""Settings that the user gave, and that can have no effect on this run."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence

from accelerate import PartialState

from magictime_core.backbones.catalogue import is_transformer
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind

from .config import Config, Stage
from .footage import Clip
from .samples import held_out_clips

log = logging.getLogger(__name__)
Reasons = Iterator[tuple[str, str]]  # a setting, and why it has no effect
LAUNCHER_OPTIONS = {  # those of `accelerate launch`, with the values that ask for nothing, and ours for the same job
    "mixed_precision": ("no", "precision"),
    "gradient_accumulation_steps": ("1", "batch and micro_batch"),
}


def warn_of_unused(config: Config, reasons: Reasons) -> None:
    """A preset's values are passed over: it serves every kind of run."""
    unused = {key: reason for key, reason in reasons if key in config.given and PartialState().is_main_process}
    for reason in dict.fromkeys(unused.values()):
        keys = [key for key in unused if unused[key] == reason]
        log.warning("%s %s no effect: %s.", ", ".join(keys), "has" if len(keys) == 1 else "have", reason)


def warn_of_launcher_options() -> None:
    for option, (nothing, ours) in LAUNCHER_OPTIONS.items():
        if os.environ.get(f"ACCELERATE_{option.upper()}", nothing) != nothing and PartialState().is_main_process:
            log.warning("accelerate's --%s has no effect: set %s.", option, ours)


def unused_with_clips(config: Config, clips: Sequence[Clip]) -> Reasons:
    yield from unused_for_data(config, clips)
    yield from unused_for_watching(config, clips)
    yield from unused_in_stages(config, clips)
    if config.recipe == "paper" or not config.start_from:
        reason = "only the default recipe rehearses, and only with start_from"
        yield from ((key, reason) for key in ("rehearsal_share", "keep_prompts"))
    elif not config.rehearsal_share:
        yield "keep_prompts", "rehearsal_share is 0"
    if not is_transformer(config.model) or "open-sora" in config.model.lower():
        yield "split", "this model has separate layers for space and time"
    if PartialState().num_processes == 1:
        yield "fsdp", "there is one process. Start several with accelerate launch"


def unused_for_data(config: Config, clips: Sequence[Clip]) -> Reasons:
    if config.data is None:
        yield from (
            (key, "the footage is built in") for key in ("caption", "cascade", "crop_to_size", "clean", "mirror")
        )
    if config.captions == "title":
        yield "caption", "captions is title"
    if config.caption and not any(clip.caption.split() == config.caption.split() for clip in clips):
        yield "caption", "every clip has a caption of its own"
    if config.groups() == [("spatial",)]:
        keys = ("windows", *([] if config.preview_every != 0 else ["frames"]))
        keys += () if config.data and config.frame_choice == "change" else ("frame_choice", "cascade")
        yield from ((key, "the spatial stage learns from stills") for key in keys)
    if ("spatial",) not in config.groups():
        yield "keyframes", "only a spatial stage of its own learns from stills"
    if config.clean and config.frame_choice != "change":
        yield "clean", "only frame_choice change cleans frames"
    if config.frame_choice == "uniform" and config.recipe == "paper":
        yield "windows", "frame_choice is uniform"


def unused_for_watching(config: Config, clips: Sequence[Clip]) -> Reasons:
    if config.held_out == 0:
        if config.evaluate_every:
            yield "evaluate_every", "held_out is 0"
    elif config.held_out and not held_out_clips(clips, config):
        share = math.ceil(100 / len(clips)) / 100
        advice = f"Set held_out to {share:g} or more" if len(clips) > 1 else "Add clips"
        yield "held_out", f"it holds out none of the {len(clips)} clips, so unused frames are tested instead. {advice}"
    elif not config.evaluate_every:
        yield "held_out", "evaluate_every is 0, so the clips are left out of training but never tested"
    if config.preview_every == 0:
        yield "preview_prompts", "preview_every is 0"


def unused_in_stages(config: Config, clips: Sequence[Clip]) -> Reasons:
    leaders = {kind: kinds[-1] for kinds in config.groups() for kind in kinds}
    for kind in ADAPTER_KINDS:
        stage = config.stage(kind)
        if kind not in leaders:
            running = [config.stage(leader) for leader in leaders.values()]
            for key, value in stage:  # --steps sets every stage, and that is no mistake
                if key != "steps" or all(value != other.steps for other in running):
                    yield f"{kind}.{key}", f"{kind} is not among the stages"
        elif (leader := leaders[kind]) != kind:
            for key in Stage.model_fields:
                if key != "rank" and getattr(stage, key) != getattr(config.stage(leader), key):
                    yield f"{kind}.{key}", f"joint stages follow the settings under {leader}"
        if stage.ordinary_share and len({clip.timelapse for clip in clips}) == 1:
            yield f"{kind}.ordinary_share", "the clips are all time-lapses, or all ordinary"
        if stage.micro_batch > stage.batch:
            yield f"{kind}.micro_batch", f"a step has only {stage.batch} samples. Raise {kind}.batch"


def unused_in_stage(
    config: Config, kinds: Sequence[AdapterKind], adapters: Mapping[AdapterKind, Adapter], tags: str
) -> Reasons:
    """`adapters` are those that the stage starts with, and `tags` what it puts in front of captions."""
    stage = config.stage(kinds[-1])
    if config.recipe == "paper" and any(
        each.progress is not None for each in adapters.values() if each.kind == "temporal"
    ):
        yield "recipe", "the adapters to start from have learned progress, so they go on being told it"
    if tags and not stage.tagged:
        yield f"{kinds[-1]}.tagged", "an adapter in use has learned with tags, so this stage needs them too"
    if not tags and stage.untagged_share:
        yield f"{kinds[-1]}.untagged_share", f"the stage has no tags. Set {kinds[-1]}.tagged"
    for kind in filter(adapters.__contains__, kinds):
        if {len(lora.down) for lora in adapters[kind].layers.values()} != {config.stage(kind).rank}:
            yield f"{kind}.rank", "the layers of the adapter to start from keep their rank"
        if kind == "spatial" and config.spatial.form == "output":
            yield "spatial.form", "the layers of the adapter to start from go on as a LoRA"
