"""What a request means for one model: its settings, its steps, and what is wrong with it. Needs no weights."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, Literal, get_args, get_origin

from ..backbones.base import Prompts
from ..backbones.spec import MAX_SIDE, ModelSpec, Settings
from ..diffusion.curves import parse_curve
from ..diffusion.progress import chosen_curve
from ..diffusion.prompts import checked, chosen_tags, weighted_segments, with_tags
from ..diffusion.schedules import TRAINING_STEPS, Flow
from ..diffusion.stages import Stage, points_within, read_stages
from ..diffusion.steps import Step, choose_steps
from ..errors import MagicTimeError
from ..video.write import SMOOTH_FPS, check_fps, frame_count
from ..weights.few_step import FewStep
from .options import (
    MAX_SEED,
    OPTIONS,
    RESTYLE_STRENGTH,
    ModelChoice,
    Request,
    chapters_of,
    flag,
    keyframes_of,
    parse_size,
)

MAX_CHAPTERS, MAX_KEYFRAMES = 100, 1000
UPSCALE_STRENGTH = 0.3
LIMITS = {
    "seed": (0, MAX_SEED),
    "steps": (1, TRAINING_STEPS - 1),
    "cfg": (0, 100),
    "high_noise_cfg": (0, 100),
    "shift": (0.1, 100),
    "best_of": (1, 1000),
    "upscale": (1, 4),
}


def with_few_steps(spec: ModelSpec, wanted: FewStep) -> ModelSpec:
    """A distilled motion module or LoRA brings defaults of its own."""
    own = spec.defaults
    shift, high = own.shift and (wanted.shift or own.shift), own.high_noise_cfg and wanted.cfg
    defaults = replace(own, solver=wanted.solver, steps=wanted.steps, cfg=wanted.cfg, shift=shift, high_noise_cfg=high)
    return replace(spec, defaults=defaults)


def settings_for(request: Request, spec: ModelSpec) -> Settings:
    own = spec.defaults
    usual: dict[str, Any] = {"fps": SMOOTH_FPS} if request.seconds is not None else {}
    if request.size is not None:
        usual["width"], usual["height"] = parse_size(request.size)
    if own.solver == "ddim" and spec.temporal_ratio == 1 and keyframes_of(request):
        usual["solver"] = "ddpm"  # new noise lets the model redraw the ghosts that holding a keyframe leaves
    if request.preset == "draft" and own.solver in ("ddim", "unipc"):  # a few-step LoRA keeps the one it needs
        usual["solver"] = "dpmpp_2m"
    if request.cfg is not None and spec.expert_boundary:
        usual["high_noise_cfg"] = request.cfg
    given = {each.name: value for each in fields(own) if (value := getattr(request, each.name, None)) is not None}
    return replace(own, **usual | given)


def filled_in(request: Request, spec: ModelSpec) -> Request:
    """The same request with nothing left to the model, so that it means the same if a default ever changes."""
    values = dict(vars(settings_for(request, spec)))
    values["size"] = f"{values.pop('width')}x{values.pop('height')}"
    if request.restyle is not None and request.restyle_strength is None:
        values["restyle_strength"] = RESTYLE_STRENGTH
    return replace(request, **values)


def steps_for(request: Request, spec: ModelSpec) -> list[list[Step]]:
    """The steps of each expert in turn. Most models have one."""
    own = settings_for(request, spec)
    schedule = Flow(own.shift) if own.shift else spec.schedule
    strength = 1.0 if request.restyle is None else request.restyle_strength or RESTYLE_STRENGTH
    steps = choose_steps(schedule, own.steps, own.cfg, own.solver, request.preset, strength)
    if spec.expert_boundary is None:
        return [steps]
    first = sum(spec.is_high_noise(step.sigma) for step in steps)
    high = choose_steps(schedule, own.steps, own.high_noise_cfg or 0, own.solver, request.preset, strength)
    return [part for part in (high[:first], steps[first:]) if part]


def stage_points(request: Request) -> list[float]:
    return [] if request.official else [stage.point for stage in read_stages(request.prompt)]


def second_pass(request: Request, spec: ModelSpec, footage: Any) -> Request | None:
    """`--upscale` restyles the first pass's `footage` at a larger size, and is told the same progress."""
    if request.upscale in (None, 1):
        return None
    own, plain = settings_for(request, spec), request.restyle is None and not stage_points(request)
    size = spec.upscaled(own.width, own.height, request.upscale)
    progress = request.progress or ("even" if plain else None)
    return replace(request, size=size, progress=progress, restyle=footage, restyle_strength=UPSCALE_STRENGTH)


def step_count(request: Request, spec: ModelSpec) -> int:
    """For one clip, with all of its seeds and passes."""
    passes = [request] * request.best_of + list(filter(None, [second_pass(request, spec, ())]))
    return sum(len(steps) for each in passes for steps in steps_for(each, spec))


def prompts_for(request: Request, spec: ModelSpec, trained_tags: str) -> Prompts:
    own, tags = settings_for(request, spec), chosen_tags(request.tags, trained_tags)
    stages = () if request.official else read_stages(request.prompt, tags)
    negative = own.negative if is_guided(own) else None
    curve = chosen_curve(request.progress, tags, directed=bool(stages) or request.restyle is not None)
    points = points_within([each.point for each in stages], parse_curve(request.progress or "even"))
    stages = tuple(each._replace(point=point) for each, point in zip(stages, points))
    return Prompts(stages or [Stage(with_tags(request.prompt, tags), 0.0)], negative, request.official, curve)


def is_guided(settings: Settings) -> bool:
    return max(settings.cfg, settings.high_noise_cfg or 0) > 1


def check_request(request: Request, spec: ModelSpec) -> None:
    """Refuse what makes no sense, and what this model cannot do."""
    check_settings(request, spec)
    for prompt in request.prompt, *request.then:
        check_prompt(prompt, request.official, spec)


def check_settings(request: Request, spec: ModelSpec) -> None:
    check_values(request)
    own = settings_for(request, spec)
    spec.check_shape(own.frames, own.width, own.height)
    if (larger := second_pass(request, spec, ())) and max(size := parse_size(larger.size or 0)) > MAX_SIDE:
        raise MagicTimeError(f"--upscale would make {size[0]}x{size[1]}, and a side may be {MAX_SIDE}. Lower it.")
    check_fps(own.fps)
    if request.best_of > 1 and own.frames == 1:
        raise MagicTimeError("--best-of scores a clip's change, which needs more than one frame.")
    if request.seconds is not None:
        frame_count(request.seconds, own.fps)
    checked(own.negative)
    if request.shift is not None and not isinstance(spec.schedule, Flow):
        raise MagicTimeError(f"--shift is for flow-matching models such as Wan, which {spec.name} is not.")
    if request.high_noise_cfg is not None and spec.expert_boundary is None:
        raise MagicTimeError(f"--high-noise-cfg is for a model with two experts, and {spec.name} has one.")
    start, end = request.start_image is not None, request.end_image is not None
    check_pictures(spec, own.frames, start, end and not request.then, chapter=False)
    if request.then:
        check_pictures(spec, own.frames, True, end, chapter=True)
    if request.keyframe and spec.temporal_ratio > 1:
        raise MagicTimeError(
            f"{spec.name} takes pictures only at the ends of a clip. To pass through others, give pictures for 0% and "
            "100% too, and join them with --infill."
        )
    for chapter in chapters_of(request):
        if len(chapter.keyframe) > max(0, own.frames - 3):
            raise MagicTimeError(
                f"{own.frames} frames cannot pass through {len(chapter.keyframe)} keyframes. Give pictures for 0% and "
                "100% too, and join them with --infill."
            )


def check_choices(options: ModelChoice | Request) -> None:
    for name, value in vars(options).items():
        written = OPTIONS[name].metadata["type"] if name in OPTIONS else None
        if value is not None and get_origin(written) is Literal and value not in get_args(written):
            raise MagicTimeError(f"{flag(name)} must be one of {', '.join(get_args(written))}, not {value}.")
        if value is not None and name in LIMITS and not LIMITS[name][0] <= value <= LIMITS[name][1]:
            raise MagicTimeError(f"{flag(name)} must be from {LIMITS[name][0]:,} to {LIMITS[name][1]:,}, not {value}.")


def check_values(request: Request) -> None:
    check_choices(request)
    if len(request.keyframe) > MAX_KEYFRAMES:
        raise MagicTimeError(f"A film may have {MAX_KEYFRAMES:,} keyframes; this one has {len(request.keyframe):,}.")
    if len(request.then) >= MAX_CHAPTERS:
        raise MagicTimeError(f"A video may have {MAX_CHAPTERS} chapters; this one has {len(request.then) + 1:,}.")
    if request.restyle is not None and request.then:
        raise MagicTimeError("Footage is restyled as one clip. Give either --restyle or --then.")
    if (strength := request.restyle_strength) is not None:
        if request.restyle is None:
            raise MagicTimeError("--restyle-strength needs a time-lapse to redraw. Give one as --restyle.")
        if not 0 < strength <= 1:
            raise MagicTimeError(f"--restyle-strength must be above 0 and at most 1, not {strength:g}.")


def check_prompt(prompt: str, official: bool, spec: ModelSpec) -> None:
    if not checked(prompt).strip():
        raise MagicTimeError("The prompt is empty.")
    if official:
        return
    if not all(math.isfinite(weight) for _, weight in weighted_segments(prompt)):
        raise MagicTimeError("A weight in the prompt is not a finite number. Write it as in (petals:1.2).")
    if read_stages(prompt) and not spec.stages:
        raise MagicTimeError(f"{spec.name} cannot use stages in a prompt (->). Describe the change in sentences.")


def check_pictures(spec: ModelSpec, frames: int, start: bool, end: bool, chapter: bool) -> None:
    if spec.start_image == "required" and not start:
        raise MagicTimeError(f"{spec.name} continues a picture. Give it one as --start-image.")
    if spec.end_image == "required" and not end:
        advice = "so it cannot make chapters" if chapter else "so give it the second as --end-image, and no chapters"
        raise MagicTimeError(f"{spec.name} joins two pictures, {advice}.")
    if spec.end_image == "no" and end:
        raise MagicTimeError(f"{spec.name} takes no end image. SD1.5, wan2.2-i2v-a14b and wan2.1-flf2v-14b do.")
    if frames <= start + end:
        raise MagicTimeError(f"The pictures would fill the whole clip. Ask for more frames than {frames}.")


def warnings_for(request: Request, spec: ModelSpec) -> Iterator[str]:
    """What lies outside what the model learned, or will have no effect."""
    own = settings_for(request, spec)
    yield from spec.untrained(own.frames, own.width, own.height, own.cfg)
    if not is_guided(own) and own.negative not in ("", spec.defaults.negative):
        yield "The negative prompt has no effect, since it is read only where --cfg is above 1."
    if own.cfg < 1:
        yield f"A --cfg of {own.cfg:g} acts as 1, which is no guidance."
    if request.clean is False and len(keyframes_of(request)) < 2:
        yield "--no-clean has no effect on fewer than two pictures."
    if "embedding:" in request.prompt + own.negative:
        yield "Textual inversion (embedding:) works only in ComfyUI. Here it is read as plain text."
    if request.official and "->" in request.prompt:
        yield "With --official, an arrow is plain text and names no stages."
