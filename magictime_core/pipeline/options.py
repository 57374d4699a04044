"""Every option of generating, declared once. The command, prompt lists, records and `Pipeline` all read them here."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

from ..diffusion.curves import POINT, spread
from ..diffusion.prompts import TagChoice
from ..diffusion.steps import Preset, SolverName
from ..errors import MagicTimeError
from ..util.files import expanded
from ..video.clips import Quality
from ..weights.kinds import CARD_FILE
from ..weights.sources import Source, adapters_in, parse_source

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

Picture: TypeAlias = "str | Path | Image.Image | np.ndarray"
PrecisionName = Literal["float16", "bfloat16", "float32"]

MODEL, SAMPLING, DIRECTING, FILM, RARE = "Model", "Sampling", "Directing", "The film", "Rarely needed"
NAME_OR_PATH = "model", "infill", "vae", "text_encoder"  # options that take a built-in or hub name too
FLOW = "flow"
MAX_FILM_SIDE = 16384
RESTYLE_STRENGTH = 0.4
MAX_SEED = 2**64 - 1


def option(written: object, group: str, text: str, default: Any = None, flags: str | None = None) -> Any:
    """`written` is the option's type where it is typed as text: on the command line, or in a table."""
    return field(default=default, metadata={"type": written, "group": group, "help": text, "flags": flags})


class Keyframe(NamedTuple):
    picture: Any  # a `Picture`
    moment: Any = None  # from 0 to 1, or None for one that is spread evenly


def parse_keyframe(given: Any) -> Keyframe:
    """PICTURE@60%, a pair of a picture and 0.6, or a picture alone. A name that exists is taken whole."""
    picture, moment = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    is_name = isinstance(picture, str | Path) and moment is None and not os.path.exists(picture)  # noqa: PTH110
    if is_name and (match := POINT.search(str(picture))):
        percent = float(match[1].replace(",", "."))
        picture, moment = str(picture)[: match.start()].rstrip(), percent / 100 if match[2] else math.nan
    if moment is not None and not (isinstance(moment, Real) and 0 <= float(moment) <= 1):
        raise MagicTimeError(f"A --keyframe needs a moment from @0% to @100%, or in Python from 0 to 1: {given!s:.80}.")
    return Keyframe(expanded(picture) if isinstance(picture, str) else picture, moment)


@dataclass(frozen=True)
class ModelChoice:
    """What to generate with. Adapters know their model; with neither, it is the release."""

    model: str | None = option(str, MODEL, "release (the default), mini, another name, a folder, or a single file.")
    style: str | None = option(str, MODEL, "RealisticVision (the default), ToonYou or RcnzCartoon.")
    checkpoint: Path | None = option(Path, MODEL, "Your own SD1.5 checkpoint.")
    vae: str | None = option(str, MODEL, "A VAE in place of the model's: a file, or a hub repository.")
    text_encoder: str | None = option(str, MODEL, "A video transformer's text encoder: a file, or a hub repository.")
    adapters: Sequence[Source] = option(
        list[str], MODEL, "What the trainer wrote; mine@0.5 sets a strength. Repeatable.", ()
    )
    lora: Sequence[Source] = option(list[str], MODEL, "An ordinary LoRA; FILE@0.5 sets a strength. Repeatable.", ())
    infill: str | None = option(
        str, FILM, "What makes the frames between keyframes: flow (the default), a model, or adapters."
    )
    spatial_strength: float = option(float, MODEL, "Adapter S, the look: 1 as trained (the default), 0 for none.", 1.0)
    temporal_strength: float = option(
        float, MODEL, "Adapter T, the change: 1 as trained (the default), 0 for none.", 1.0
    )
    text_strength: float = option(float, MODEL, "The text adapter: likewise.", 1.0)
    motion_module: Path | None = option(Path, RARE, "Your own AnimateDiff motion module.")
    motion_has_temporal: bool | None = option(
        bool, RARE, "Whether it already contains T.", flags="--motion-has-temporal/--motion-lacks-temporal"
    )
    spatial_scale: float | None = option(float, RARE, "Adapter S's alpha / rank, if its file does not say.")
    temporal_scale: float | None = option(float, RARE, "The same for adapter T.")
    text_scale: float | None = option(float, RARE, "The same for the text adapter.")
    device: str | None = option(str, RARE, "Such as cpu or cuda:1. Default: the fastest.")
    precision: PrecisionName | None = option(PrecisionName, RARE, "Default: half on CUDA.")

    def __post_init__(self) -> None:
        """Paths may be given as text and the other way round, and one adapter needs no list."""
        kinds = dict.fromkeys(NAME_OR_PATH, str) | {"checkpoint": Path, "motion_module": Path}
        for name, kind in kinds.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, kind(value))
        for name in "adapters", "lora":
            object.__setattr__(self, name, tuple(map(parse_source, as_list(getattr(self, name)))))


@dataclass(frozen=True, eq=False)
class Request:
    """One video. What is None takes the model's own value."""

    prompt: str = ""
    negative: str | None = option(str, SAMPLING, "What to steer away from. Default: the model's.")
    tags: TagChoice = option(TagChoice, SAMPLING, "Put the time-lapse tags first. auto follows the adapters.", "auto")
    official: bool = option(
        bool, SAMPLING, "Read prompts as the authors do: plain, and cut if long.", False, "--official"
    )
    seed: int = option(int, SAMPLING, "One seed gives one clip. Default: 0.", 0)
    steps: int | None = option(int, SAMPLING, "Default: the model's, 25 for the release.")
    cfg: float | None = option(float, SAMPLING, "Guidance. Default: the model's, 8 for the release.")
    frames: int | None = option(int, SAMPLING, "Frames to generate. Default: the model's, 16 for the release.")
    size: str | int | tuple[int, int] | None = option(
        str, FILM, "WIDTHxHEIGHT, such as 1080x1920. Default: the model's, or the keyframes'."
    )
    best_of: int = option(int, SAMPLING, "Try this many seeds, and keep the clip that scores best.", 1)
    preset: Preset = option(Preset, SAMPLING, "draft does about a third of the work, to try a prompt.", "standard")
    solver: SolverName | None = option(SolverName, SAMPLING, "Default: the model's, or a few-step LoRA's.")
    shift: float | None = option(float, SAMPLING, "Wan: higher spends more steps on the layout. Default: the model's.")
    progress: str | None = option(
        str, FILM, 'How the change runs: even (the default), ease, reverse, loop, or as in "0 -> 1 @80% -> 1".'
    )
    start_image: Picture | None = option(Path, DIRECTING, "A picture to start on.")
    end_image: Picture | None = option(Path, DIRECTING, "A picture to end on.")
    keyframe: Sequence[Keyframe] = option(
        list[str], DIRECTING, "A picture to pass through; bud.jpg@60% says when. Repeatable.", ()
    )
    keep: Picture | None = option(Path, DIRECTING, "A mask: where it is white, the start picture stays as it is.")
    clean: bool | None = option(
        bool, DIRECTING, "Align the pictures and level their light. Default: yes.", None, "--clean/--no-clean"
    )
    then: Sequence[str] = option(list[str], DIRECTING, "The prompt of a further chapter. Repeatable.", ())
    restyle: str | Path | np.ndarray | None = option(Path, DIRECTING, "A real time-lapse to redraw.")
    restyle_strength: float | None = option(
        float, DIRECTING, f"Near 0 keeps it, 1 ignores it. Default: {RESTYLE_STRENGTH}."
    )
    seconds: float | None = option(float, FILM, "Its length. Default: as long as the model's frames last.")
    fps: float | None = option(float, FILM, "Frames a second. Default: the model's, or 24 with --seconds.")
    upscale: float | None = option(float, FILM, "Redraw it so many times as large, in a second, shorter pass.")
    quality: Quality | None = option(Quality, FILM, "Of the saved file. Default: standard.")
    high_noise_cfg: float | None = option(float, RARE, "Guidance for the first of Wan 2.2's experts. Default: --cfg.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "then", tuple(as_list(self.then)))
        object.__setattr__(self, "keyframe", tuple(map(parse_keyframe, as_list(self.keyframe))))
        if self.progress is not None:
            object.__setattr__(self, "progress", str(self.progress))  # one value to hold may come as a number
        for name in PICTURES:
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, expanded(value))


Options = TypeVar("Options", ModelChoice, Request)
PICTURES = "start_image", "end_image", "keep", "restyle"
OPTIONS: dict[str, Field] = {each.name: each for each in (*fields(ModelChoice), *fields(Request)) if each.metadata}
RETIMING = {  # those that `retime` takes too
    "film": ("seconds", "fps", "size", "progress", "quality", "clean"),
    "infill": (
        *("infill", "adapters", "lora", "style", "checkpoint", "vae", "text_encoder", "device", "precision"),
        *("negative", "seed", "steps", "cfg", "frames", "solver", "shift", "temporal_strength"),
    ),
}


def as_list(value: Any) -> Sequence[Any]:
    """One entry stands for a list of one, and so does a pair of a path and its strength."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], int | float)
    is_one = is_pair or isinstance(value, str | Path | Source | Keyframe) or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_one or getattr(value, "ndim", 4) < 4 else list(value)


def parsed(name: str, value: object, where: str) -> Any:
    """An option's value, in the type that it has on the command line."""
    from pydantic import ValidationError

    try:
        return _validator(name).validate_python(value)
    except ValidationError as error:
        raise MagicTimeError(f"{where}: {name} cannot be {value!r:.40}. {error.errors()[0]['msg']}.") from error


@cache
def _validator(name: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(OPTIONS[name].metadata["type"])


def from_keywords(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Python's keywords, checked as the command line checks its options. NumPy's numbers pass too."""
    own, values = {each.name for each in fields(kind)}, {}
    for name, value in keywords.items():
        if name not in own:
            place = "from_pretrained" if kind is Request else "the call"
            raise MagicTimeError(f"{name} belongs in {place}." if name in OPTIONS else f"There is no option {name}.")
        if name == "prompt" and not isinstance(value, str):
            raise MagicTimeError("The prompt is one string. For several clips, call the pipeline for each.")
        if value is not None:
            is_plain = name in OPTIONS and OPTIONS[name].metadata["type"] in (int, float, bool)
            plain = value.item() if is_plain and hasattr(value, "item") else value
            values[name] = parsed(name, plain, "Pipeline") if is_plain else value
    return kind(**values)


def divided(options: Mapping[str, Any]) -> tuple[ModelChoice, Request]:
    model = {each.name for each in fields(ModelChoice)}
    choice = from_keywords(ModelChoice, {name: value for name, value in options.items() if name in model})
    request = from_keywords(Request, {name: value for name, value in options.items() if name not in model})
    # Pictures at both ends leave nothing for the default model to do.
    named = choice.model or choice.adapters or choice.style or choice.checkpoint
    return as_only_model(choice) if not named and has_both_ends(keyframes_of(request)) else choice, request


def as_only_model(choice: ModelChoice) -> ModelChoice:
    """The choice, with what `infill` names as its model."""
    named = infill_model(choice)
    return replace(choice, model=named.get("model"), adapters=[*choice.adapters, *named.get("adapters", ())])


def infill_model(choice: ModelChoice) -> dict[str, Any]:
    """`infill` as fields of a `ModelChoice`: a model, or adapters, which know theirs. Flow has none."""
    if not choice.infill or choice.infill.lower() == FLOW:
        return {}
    with suppress(MagicTimeError, OSError):
        if not ((path := expanded(choice.infill)) / CARD_FILE).exists() and adapters_in(path):
            return {"adapters": [path]}
    return {"model": choice.infill}


def input_files(choice: ModelChoice, request: Request) -> Iterator[Path]:
    values = [
        *vars(choice).values(),
        *vars(request).values(),
        *(each.path for each in (*choice.adapters, *choice.lora)),
        *(each.picture for each in request.keyframe),
    ]
    return (value for value in values if isinstance(value, Path))


def parse_size(size: str | int | Sequence[int]) -> tuple[int, int]:
    text = str(size) if isinstance(size, str | int) else "x".join(map(str, size))
    match = re.fullmatch(r"\s*(\d{1,6})\s*(?:[x×*]\s*(\d{1,6})\s*)?", text, re.IGNORECASE)
    if not match:
        raise MagicTimeError(f"--size takes a width and a height, such as 512x768, not {size}.")
    width, height = int(match[1]), int(match[2] or match[1])
    if min(width, height) < 2 or max(width, height) > MAX_FILM_SIDE:
        raise MagicTimeError(f"The sides of --size must be from 2 to {MAX_FILM_SIDE:,} pixels, not {width}x{height}.")
    return width, height


def keyframes_of(request: Request) -> list[Keyframe]:
    """All of its pictures, in order. Those without a moment share the time between their neighbours evenly."""
    start = [] if request.start_image is None else [Keyframe(request.start_image, 0.0)]
    end = [] if request.end_image is None else [Keyframe(request.end_image, 1.0)]
    given = [*start, *request.keyframe, *end]
    if not given:
        return []
    if all(each.moment is not None for each in given):
        given.sort(key=lambda each: each.moment)
    moments = spread([each.moment for each in given], "keyframe")
    return [each._replace(moment=moment) for each, moment in zip(given, moments)]


def with_pictures(request: Request, keyframes: Sequence[Keyframe]) -> Request:
    ends = {round(each.moment, 6): each.picture for each in keyframes}
    inner = [each for each in keyframes if 0 < round(each.moment, 6) < 1]
    return replace(request, start_image=ends.get(0), end_image=ends.get(1), keyframe=inner)


def has_both_ends(keyframes: Sequence[Keyframe]) -> bool:
    return len(keyframes) > 1 and (keyframes[0].moment, keyframes[-1].moment) == (0, 1)


def with_seed(request: Request, offset: int) -> Request:
    return replace(request, seed=(request.seed + offset) % (MAX_SEED + 1))


def chapters_of(request: Request) -> Iterator[Request]:
    """Each has its own seeds, and the pictures that fall in it. One on a seam closes the chapter before."""
    prompts, keyframes = (request.prompt, *request.then), keyframes_of(request)
    for number, prompt in enumerate(prompts):
        own = [each._replace(moment=round(each.moment * len(prompts) - number, 6)) for each in keyframes]
        chapter = replace(with_seed(request, number * request.best_of), prompt=prompt, then=())
        yield with_pictures(chapter, [each for each in own if each.moment > 0 or number == 0])


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
