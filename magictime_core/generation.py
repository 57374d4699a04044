"""Generating without ComfyUI: a model with its adapters applied, and requests that take their defaults from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import schedule
from .backbones.base import Backbone, Request, Take
from .backbones.catalogue import is_transformer
from .backbones.loading import load_backbone
from .devices import if_memory_runs_out
from .errors import MagicTimeError
from .evaluation.change import best, measure
from .model.card import Defaults
from .model.motion import MAX_FRAMES
from .prompts import TagChoice, checked, chosen_tags, with_tags
from .sampling import MAX_SEED, check_shape
from .stages import read_stages
from .weights.adapter_files import find_adapters, read_base
from .weights.kinds import ADAPTER_KINDS, AdapterKind

UNRECORDED = ("start_image", "end_image", "footage", "strength", "stages")  # pixels, and what the prompt already says


@dataclass(frozen=True)
class ModelChoice:
    """What to generate with. A folder of adapters knows its model; with neither, it is the release."""

    model: str | None = None
    style: str | None = None
    checkpoint: Path | None = None
    motion_module: Path | None = None
    motion_has_temporal: bool | None = None
    adapters: Path | None = None
    strengths: Mapping[AdapterKind, float] = field(default_factory=dict)  # 1 where not given
    scales: Mapping[AdapterKind, float | None] = field(default_factory=dict)  # for files that do not state theirs
    device: str | None = None
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Generator:
    backbone: Backbone
    choice: ModelChoice
    trained_tags: str = ""

    def request(self, prompt: str, seed: int = 0, tags: TagChoice = "auto", **settings: Any) -> Request:
        """A checked request. Settings that are absent or None take the model's defaults."""
        if not prompt.strip():
            raise MagicTimeError("The prompt is empty.")
        lead = chosen_tags(tags, self.trained_tags)
        stages = () if settings.get("official") else read_stages(prompt, lead)
        request = filled_in(
            self.backbone.defaults, prompt=with_tags(prompt, lead), seed=seed, stages=stages, **settings
        )
        self.backbone.check_shape(request.frames, request.width, request.height)
        return request

    def settings(self, request: Request) -> dict[str, Any]:
        """What to record with a clip. Files go by name alone, since clips get shared."""
        sources = {
            name: getattr(self.choice, name) for name in ("model", "style", "checkpoint", "motion_module", "adapters")
        }
        strengths = {f"{kind}_strength": self.choice.strengths[kind] for kind in ADAPTER_KINDS}
        asked = {name: value for name, value in vars(request).items() if name not in UNRECORDED}
        return asked | {name: Path(value).name for name, value in sources.items() if value} | strengths

    def generate(self, request: Request, on_step: Callable[[], None] = lambda: None) -> np.ndarray:
        """Bytes [frames, height, width, 3]."""
        return self.take(request, on_step).frames

    def take(self, request: Request, on_step: Callable[[], None], after: Take | None = None) -> Take:
        size = f"{request.frames} frames of {request.width}x{request.height}"
        with if_memory_runs_out(
            f"The device {self.backbone.device} ran out of memory for {size}. Choose a smaller size."
        ):
            return self.backbone.take(request, on_step, after)

    def best_of(
        self, count: int, request: Request, on_step: Callable[[], None], after: Take | None = None
    ) -> tuple[Request, Take]:
        """Sample `count` seeds, from the request's upwards, and keep the clip that transforms best."""
        winner = request, self.take(request, on_step, after)
        for offset in range(1, count):
            rival = replace(request, seed=(request.seed + offset) % (MAX_SEED + 1))
            pair = [winner, (rival, self.take(rival, on_step, after))]
            winner = pair[best([measure(take.frames) for _, take in pair])]
        return winner


def filled_in(own: Defaults, **settings: Any) -> Request:
    usual = Request("", own.negative, 0, own.steps, own.cfg, own.frames, own.width, own.height)
    request = replace(usual, **{name: value for name, value in settings.items() if value is not None})
    checked(request.negative)
    schedule.timesteps(request.steps)
    if not 0 <= request.seed <= MAX_SEED:
        raise MagicTimeError(f"The seed must be from 0 to {MAX_SEED}, not {request.seed}.")
    if not 0 <= request.cfg <= 100:
        raise MagicTimeError(f"cfg must be from 0 to 100, not {request.cfg}.")
    return request


def load_generator(choice: ModelChoice, **settings: Any) -> Generator:
    """A mistake in `settings`, those of the requests to come, is refused before gigabytes are downloaded."""
    strengths = dict.fromkeys(ADAPTER_KINDS, 1.0) | dict(choice.strengths)
    if not all(map(math.isfinite, strengths.values())):
        raise MagicTimeError("An adapter's strength must be a finite number.")
    files = adapters_in(choice.adapters) if choice.adapters else {}
    base = read_base(files.values())
    choice = on_base(choice, base)
    model, coming = choice.model or "release", filled_in(Defaults(), **settings)
    if not is_transformer(model):
        check_shape(coming.frames, coming.width, coming.height, MAX_FRAMES)
    backbone = load_backbone(
        model, choice.style, choice.checkpoint, choice.device, choice.dtype, motion_module=choice.motion_module
    )
    backbone.takes_turns = backbone.device.type == "cuda"
    wanted = [kind for kind in ADAPTER_KINDS if strengths[kind]]
    if base.get("adapters") != "none":
        files |= backbone.own_adapters([kind for kind in wanted if kind not in files])
    tags = ""
    for kind in (kind for kind in wanted if kind in files):
        adapter = backbone.read_adapter(files[kind], kind, choice.scales.get(kind), choice.motion_has_temporal)
        backbone.apply(adapter, strengths[kind])
        tags = tags or adapter.tags
    return Generator(backbone, replace(choice, model=model, strengths=strengths), tags)


def adapters_in(folder: Path) -> dict[AdapterKind, Path]:
    files = find_adapters(folder)
    if not files:
        raise MagicTimeError(f"{folder} holds no adapter. --adapters takes the folder that the trainer wrote.")
    return files


def on_base(choice: ModelChoice, base: Mapping[str, str]) -> ModelChoice:
    """Fill in what the user left open from what the adapters were trained on top of."""
    if choice.model or "model" not in base:
        return choice
    if choice.style or choice.checkpoint:
        # The release and plain SD1.5 differ in checkpoint alone, and only the release has styles.
        return replace(choice, model="release" if choice.style and base["model"] == "sd15" else base["model"])
    checkpoint = Path(base["checkpoint"]) if base.get("checkpoint") else None
    return replace(choice, model=base["model"], style=base.get("style") or None, checkpoint=checkpoint)
