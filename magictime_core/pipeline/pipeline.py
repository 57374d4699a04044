"""A model with its adapters, which turns requests into videos."""

import gc
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..backbones.catalogue import spec_of
from ..backbones.loading import load_backbone
from ..backbones.local import LocalBackbone
from ..backbones.spec import ModelSpec
from ..diffusion.progress import NO_TOKEN
from ..diffusion.prompts import chosen_tags, weighted_segments
from ..diffusion.solvers import Observer
from ..errors import MagicTimeError
from ..mini.prompts import prompt_for_mini
from ..util.devices import if_memory_runs_out
from ..video.write import frame_count
from ..weights.bases import resolve_base
from ..weights.container import open_weights
from ..weights.few_step import expert_of, few_step_sampling
from ..weights.fingerprint import fingerprint, remember
from ..weights.kinds import ADAPTER_KINDS, TOKEN_KEY
from ..weights.sources import adapters_in
from ..weights.stack import Applied, choose_adapters
from .clips import Generated, best_clip, chapters_of, describe_scores, unobserved, winning_seed
from .inputs import check_inputs
from .options import ModelChoice, Request, divided, from_keywords, input_files
from .records import describe, options_of, report_differences
from .settings import (
    check_choices,
    check_request,
    filled_in,
    prompts_for,
    settings_for,
    steps_for,
    warnings_for,
    with_few_steps,
)
from .video import Video

log = logging.getLogger(__name__)


class Pipeline:
    """Keywords are the options of `magictime generate`.

    pipeline = Pipeline.from_pretrained("mini")
    pipeline("a red flower blooms", seed=7).save("flower.mp4")
    """

    def __init__(self, choice: ModelChoice) -> None:
        """Nothing is downloaded or loaded until it is needed, so a mistake in a request costs no waiting."""
        check_choices(choice)
        base = resolve_base(
            choice.adapters, choice.model, choice.style, choice.checkpoint, choice.vae, choice.text_encoder
        )
        self.choice, self.model = replace(choice, **vars(base)), base.model
        for source in choice.adapters:  # a mistake shows now, and not after other clips are made
            adapters_in(source.path)
        self.loras = [lora for lora in choice.lora if lora.strength]
        self.spec = for_few_steps(spec_of(self.model), [choice.motion_module, *(lora.path for lora in self.loras)])
        self.loaded = False
        self.ordinary = False  # whether the weights are loaded for clips without the tags

    @classmethod
    def from_pretrained(cls, model: str | Path | None = None, **options: Any) -> "Pipeline":
        """`model` is a name, folder or file. Adapters know theirs, so with `adapters=` it may be left out."""
        pipeline = cls(from_keywords(ModelChoice, {"model": model, **options}))
        pipeline.load()
        return pipeline

    @classmethod
    def remake(cls, clip: str | Path, **changes: Any) -> Video:
        """Make a clip again from its record, with any options changed."""
        choice, request = divided(options_of(Path(clip), changes) | changes)
        pipeline = cls(choice)
        pipeline.check(request)
        report_differences(Path(clip), pipeline.record(request), changes)
        return pipeline.generate(request)

    def __call__(self, prompt: str, **options: Any) -> Video:
        return self.generate(from_keywords(Request, {"prompt": prompt, **options}))

    def generate(self, request: Request) -> Video:
        for warning in self.check(request):
            log.warning(warning)
        with tqdm(total=self.step_count(request), desc="Sampling", leave=False, disable=None) as bar:
            video = self.stream(request, lambda *_: bar.update())
            return replace(video, generated=list(video.generated))

    def check(self, request: Request) -> list[str]:
        """Refuse a request that cannot be made, and give the warnings for one that can."""
        check_request(request, self.spec)
        check_inputs(request)
        return list(warnings_for(request, self.spec))

    def check_length(self, request: Request) -> None:
        """Refuse a prompt that would be cut unasked. This needs the tokenizer."""
        for chapter in () if request.official or not self.spec.text_tokens else chapters_of(request):
            stages, negative, *_ = prompts_for(chapter, self.spec, self.tags)
            for text in " ".join(stage.text for stage in stages), negative or "":
                if unread := self.backbone.unread_tokens("".join(piece for piece, _ in weighted_segments(text))):
                    raise MagicTimeError(
                        f'The prompt "{text[:40]}..." has {unread} tokens more than the {self.spec.text_tokens} that '
                        f"{self.spec.name} reads. Shorten it, or set --official to cut it there."
                    )

    def step_count(self, request: Request) -> int:
        return (1 + len(request.then)) * request.best_of * sum(map(len, steps_for(request, self.spec)))

    def stream(self, request: Request, observe: Observer = unobserved) -> Video:
        """A video whose later chapters are sampled only as its frames are read, which can be done once."""
        if request.progress is not None and not self.learned_progress:
            raise MagicTimeError(NO_TOKEN)
        self.check_length(request)
        record, own, scores = self.record(request), settings_for(request, self.spec), []

        def chapter(request: Request, previous: Generated | None) -> Generated:
            if self.model == "mini" and not self.choice.adapters and not request.official:
                request = replace(request, prompt=prompt_for_mini(request.prompt))
            self.load(ordinary=self.learned_progress and not chosen_tags(request.tags, self.tags))
            clip, scored = best_clip(self.backbone, request, previous, observe)
            if scored:
                scores.append(scored)
                log.info(describe_scores(scored))
            return clip

        def frames(clip: Generated) -> Iterator[np.ndarray]:
            yield from clip.frames
            for following in rest:
                clip = chapter(following, clip)
                yield from clip.frames[1:]  # the first is the last of the chapter before

        first, *rest = chapters_of(filled_in(request, self.spec))
        generated, length = frames(chapter(first, None)), 1 + (1 + len(rest)) * (own.frames - 1)
        if scores and not rest:
            record |= {"seed": winning_seed(scores[0]), "first_seed": request.seed}
        count = length if request.seconds is None else frame_count(request.seconds, own.fps)
        return Video(generated, length, count, own.fps, record, scores, list(input_files(self.choice, request)))

    def record(self, request: Request) -> dict[str, Any]:
        """Everything that a video depends on. This downloads the model's files, and loads none."""
        record = describe(self.choice, request, filled_in(request, self.spec), self.hashes)
        record["tagged"] = bool(chosen_tags(request.tags, self.tags))
        return record | {"device": self.backbone.device.type, "precision": str(self.backbone.dtype).split(".")[1]}

    @cached_property
    def hashes(self) -> dict[str, str]:
        files = {
            f"{kind}_adapter": [each.path for each in self.adapters if each.kind == kind] for kind in ADAPTER_KINDS
        }
        choice = self.choice
        files |= {name: [each.path for each in getattr(choice, name)] for name in ("adapters", "lora")}
        remember(self.model, choice.checkpoint, choice.motion_module, choice.vae, choice.text_encoder)
        remember(*(each.path for each in (*choice.adapters, *choice.lora)))
        return self.backbone.hashes() | {
            name: " ".join(map(fingerprint, paths)) for name, paths in files.items() if paths
        }

    @cached_property
    def adapters(self) -> list[Applied]:
        strengths = {kind: getattr(self.choice, f"{kind}_strength") for kind in ADAPTER_KINDS}
        return choose_adapters(self.model, self.choice.adapters, strengths)

    @cached_property
    def tags(self) -> str:
        """What the adapters learned to see in front of a prompt."""
        return next(filter(None, (open_weights(each.path).metadata.get("tags") for each in self.adapters)), "")

    @cached_property
    def learned_progress(self) -> bool:
        return sum(each.strength for each in self.adapters if has_token(each)) > 0

    @cached_property
    def backbone(self) -> LocalBackbone:
        choice = self.choice
        dtype = getattr(torch, choice.precision) if choice.precision else None
        backbone = load_backbone(
            self.model,
            choice.style,
            choice.checkpoint,
            choice.device,
            dtype,
            motion_module=choice.motion_module,
            vae=choice.vae,
            text_encoder=choice.text_encoder,
        )
        backbone.cpu_offload = backbone.device.type == "cuda"
        return backbone

    def load(self, ordinary: bool = False) -> None:
        """For `ordinary` clips, an adapter T that learned progress is left out: the model moves as its base does."""
        if self.loaded and ordinary == self.ordinary:
            return
        if self.loaded:
            self.backbone.unload("denoiser")
            self.backbone.unload("text_encoder")
        self.ordinary = ordinary
        try:
            with if_memory_runs_out(f"{self.spec.name} does not fit in memory. Close other programs, or set --device."):
                self.apply_adapters()
        except BaseException:
            self.unload()  # or the next try would apply some adapters twice
            raise
        self.loaded = True

    def apply_adapters(self) -> None:
        choice, adapters, backbone = self.choice, self.adapters, self.backbone
        for path, kind, strength in (each for each in adapters if not (self.ordinary and has_token(each))):
            scale = getattr(choice, f"{kind}_scale")
            backbone.apply(backbone.read_adapter(path, kind, scale, choice.motion_has_temporal), strength)
        for lora in self.loras:
            for adapter in backbone.read_lora(lora.path):
                backbone.apply(adapter, lora.strength, expert_of(lora.path) if self.spec.expert_boundary else None)
        for kind in set(ADAPTER_KINDS) - {each.kind for each in self.adapters}:
            if getattr(choice, f"{kind}_scale") is not None:
                log.warning(f"--{kind}-scale has no effect, because no {kind} adapter applies.")
        if choice.motion_has_temporal is not None and not any(each.kind == "temporal" for each in adapters):
            log.warning("--motion-has-temporal has no effect, because no temporal adapter applies.")
        backbone.tags = self.tags

    def unload(self) -> None:
        """Free the weights. They load again on the next call, from the files as they are then."""
        self.loaded = False
        for name in "backbone", "adapters", "hashes", "tags", "learned_progress":
            vars(self).pop(name, None)
        gc.collect()  # offloaded layers and their hooks refer to each other


def has_token(adapter: Applied) -> bool:
    return adapter.kind == "temporal" and TOKEN_KEY in open_weights(adapter.path).shapes


def for_few_steps(spec: ModelSpec, files: list[Path | None]) -> ModelSpec:
    if not (wanted := few_step_sampling(filter(None, files))):
        return spec
    log.info(f"Using the defaults of {wanted.name}: {wanted.steps} steps of {wanted.solver}, with cfg {wanted.cfg:g}.")
    return with_few_steps(spec, wanted)
