"""A model with its adapters, which turns requests into videos."""

import gc
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from ..backbones.catalogue import spec_of
from ..backbones.loading import load_backbone
from ..backbones.local import LocalBackbone
from ..backbones.spec import ModelSpec
from ..diffusion.curves import EVEN, Curve
from ..diffusion.progress import T_IN_LINKS
from ..diffusion.prompts import chosen_tags, weighted_segments
from ..diffusion.solvers import Observer
from ..errors import MagicTimeError
from ..mini.prompts import prompt_for_mini
from ..util.devices import if_memory_runs_out
from ..video.reel import Reel
from ..video.write import frame_count
from ..weights.bases import resolve_base
from ..weights.container import open_weights
from ..weights.few_step import expert_of, few_step_sampling
from ..weights.fingerprint import fingerprint, remember
from ..weights.kinds import ADAPTER_KINDS, TOKEN_KEY
from ..weights.recognise import lora_family, weights_in
from ..weights.sources import Source, adapters_in
from ..weights.stack import Applied, choose_adapters
from .clips import Generated, best_clip, describe_scores, winning_seed
from .infill import SavedLinks, as_link, infilled, link_requests, link_size, require_both_ends, steps_left
from .inputs import check_inputs
from .options import (
    ModelChoice,
    Request,
    chapters_of,
    divided,
    from_keywords,
    infill_model,
    input_files,
)
from .plan import Plan, plan_for
from .records import describe, options_of, report_differences
from .reels import clip_reel, keyframe_reel
from .settings import (
    check_choices,
    check_request,
    check_values,
    filled_in,
    prompts_for,
    settings_for,
    step_count,
    warnings_for,
    with_few_steps,
)
from .video import Bars, Video, tqdm_bars

Use = Literal["clips", "ordinary clips", "links"]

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
        own = spec_of(self.model)
        self.infiller, handed_on = self.choose_infiller(own)
        self.loras = [lora for lora in choice.lora if lora.strength and lora not in handed_on]
        self.spec = for_few_steps(own, [choice.motion_module, *(lora.path for lora in self.loras)])
        self.use: Use | None = None  # what the weights are loaded for

    @property
    def other_infiller(self) -> "Pipeline | None":
        return None if self.infiller is self else self.infiller

    def choose_infiller(self, own: ModelSpec) -> tuple["Pipeline | None", list[Source]]:
        """The pipeline that makes links, which may be this one, and the LoRAs that are for it and not for this one."""
        choice = self.choice
        if not (named := infill_model(choice)):
            return None, []
        other = ModelChoice(**named, device=choice.device, precision=choice.precision)
        spec = spec_of(model := resolve_base(other.adapters, other.model).model)
        require_both_ends(spec)
        if model == self.model and set(other.adapters) <= set(choice.adapters):
            return self, []
        loras = [each for each in choice.lora if family_of(each.path) == spec.family]
        encoder = choice.text_encoder if own.family == "sd15" else None
        return Pipeline(replace(other, lora=loras, text_encoder=encoder)), loras * (own.family != spec.family)

    @classmethod
    def from_pretrained(cls, model: str | Path | None = None, **options: Any) -> "Pipeline":
        """`model` is a name, folder or file. Adapters know theirs, so with `adapters=` it may be left out."""
        pipeline = cls(from_keywords(ModelChoice, {"model": model, **options}))
        if not pipeline.other_infiller:  # two models load in turn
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
        with tqdm_bars() as progress:
            return self.make(request, progress("Sampling", self.step_count(request)), progress)

    def plan(self, request: Request, steerable: bool) -> Plan:
        return plan_for(request, self.spec, steerable, infills=self.infiller is self)

    def check(self, request: Request, steerable: bool = True) -> list[str]:
        """Refuse a request that cannot be made, and give the warnings for one that can."""
        check_values(request)
        check_inputs(request)
        plan = self.plan(request, steerable)
        if plan.linked and self.other_infiller:
            return [f"These keyframes go straight to --infill, so {self.spec.name} and its settings have no effect."]
        if plan.linked:
            return self.check_links(plan.clip)
        check_request(plan.clip, self.spec)
        return list(warnings_for(plan.clip, self.spec))

    def check_links(self, request: Request) -> list[str]:
        link = as_link(request)
        for prompt in request.prompt, *request.then:
            check_request(replace(link, prompt=prompt, then=()), self.spec)
        return list(warnings_for(link, self.spec))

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
        """Without those of links, whose number is known only later."""
        plan = self.plan(request, steerable=True)
        return 0 if plan.linked else (1 + len(request.then)) * step_count(plan.clip, self.spec)

    def fps(self, request: Request) -> float:
        return settings_for(replace(request, size=None), (self.infiller or self).spec).fps

    def make(self, request: Request, observe: Observer, progress: Bars) -> Video:
        """The model's work is done when this returns. Interpolating and scaling wait until the frames are read."""
        self.check(request, steerable := self.is_steerable(request))
        self.check_length(request)
        plan, record, fps, scores = self.plan(request, steerable), self.record(request), self.fps(request), []

        def chapter(request: Request, previous: Generated | None) -> Generated:
            request = replace(request, prompt=self.worded(request.prompt, request.official))
            clip, scored = self.best_clip(request, previous, observe, "clips")
            if scored:
                scores.append(scored)
                log.info(describe_scores(scored))
            return clip

        reel = keyframe_reel(plan) if plan.linked else clip_reel(plan, self.spec, chapter)
        if scores and not request.then:
            record |= {"seed": winning_seed(scores[0]), "first_seed": request.seed}
        count = None if request.seconds is None else frame_count(request.seconds, fps)
        infiller, saved = self.infiller or (self if plan.linked else None), None
        if infiller:
            if self.other_infiller:
                self.unload()
            links, saved = self.links_for(request, plan, infiller), SavedLinks.of(record)
            links = replace(links, seed=record["seed"])  # the winner's, which is all that a remake knows
            reel = infiller.infill(reel, links, plan.curve, count, saved, progress)
            if self.other_infiller:
                infiller.unload()
        wanted = (plan.curve or EVEN).film(count or len(reel.frames)) if count or plan.curve or infiller else None
        video = Video(reel, wanted, fps, record, scores, list(input_files(self.choice, request)), request.quality)
        return replace(video, when_shown=saved.delete) if saved else video

    def links_for(self, request: Request, plan: Plan, infiller: "Pipeline") -> Request:
        """What links are asked for. Another model keeps to its own settings."""
        clip = plan.clip
        if infiller is self:
            return clip if plan.linked else replace(clip, best_of=1, upscale=None, restyle=None, restyle_strength=None)
        size = link_size(infiller.spec, plan.size, request)
        return Request(clip.prompt, then=clip.then, seed=clip.seed, progress=clip.progress, size=size)

    def infill(
        self,
        reel: Reel,
        request: Request,
        curve: Curve | None,
        count: int | None,
        saved: SavedLinks,
        progress: Bars,
    ) -> Reel:
        first, *others = (self.worded(prompt, request.official) for prompt in (request.prompt, *request.then))
        links = link_requests(reel, replace(request, prompt=first, then=others), self.spec, curve, count)
        advance = progress("Infilling", steps_left(links, self.spec, saved))
        return infilled(
            reel, links, self.spec, lambda link: self.best_clip(link, None, advance, "links")[0].frames, saved
        )

    def best_clip(
        self, request: Request, previous: Generated | None, observe: Observer, use: Use
    ) -> tuple[Generated, dict[int, float]]:
        self.load(use if chosen_tags(request.tags, self.tags) or not self.learned_progress else "ordinary clips")
        return best_clip(self.backbone, request, previous, observe)

    def worded(self, prompt: str, official: bool) -> str:
        return prompt_for_mini(prompt) if self.model == "mini" and not self.choice.adapters and not official else prompt

    def is_steerable(self, request: Request) -> bool:
        return self.learned_progress and bool(chosen_tags(request.tags, self.tags))

    def record(self, request: Request) -> dict[str, Any]:
        """Everything that a video depends on. This downloads the model's files, and loads none."""
        filled = replace(filled_in(request, self.spec), fps=self.fps(request))
        if request.size is None and not request.upscale:
            filled = replace(filled, size="{}x{}".format(*self.plan(request, steerable=False).size))
        record = describe(self.choice, request, filled, self.hashes)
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
        hashes = {name: " ".join(map(fingerprint, paths)) for name, paths in files.items() if paths}
        if other := self.other_infiller:
            hashes |= {f"infill_{name}": each for name, each in other.hashes.items()}
        return self.backbone.hashes() | hashes

    @cached_property
    def adapters(self) -> list[Applied]:
        strengths = {kind: getattr(self.choice, f"{kind}_strength") for kind in ADAPTER_KINDS}
        return choose_adapters(self.model, self.choice.adapters, strengths)

    @cached_property
    def tags(self) -> str:
        """What the adapters learned to see in front of a prompt."""
        return next(filter(None, (open_weights(each.path).metadata.get("tags") for each in self.adapters)), "")

    @cached_property
    def with_token(self) -> list[Applied]:
        return [
            each for each in self.adapters if each.kind == "temporal" and TOKEN_KEY in open_weights(each.path).shapes
        ]

    @property
    def learned_progress(self) -> bool:
        return sum(each.strength for each in self.with_token) > 0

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
            text_encoder=None if self.other_infiller and self.spec.family == "sd15" else choice.text_encoder,
        )
        backbone.spec = self.spec  # with the defaults of any few-step file
        backbone.cpu_offload = backbone.device.type == "cuda"
        return backbone

    def load(self, use: Use = "clips") -> None:
        if self.use and self.adapters_for(use) == self.adapters_for(self.use):
            return
        if self.use:
            self.backbone.unload("denoiser")
            self.backbone.unload("text_encoder")
        try:
            with if_memory_runs_out(f"{self.spec.name} does not fit in memory. Close other programs, or set --device."):
                self.apply_adapters(self.adapters_for(use))
        except BaseException:
            self.unload()  # or the next try would apply some adapters twice
            raise
        self.use = use

    def adapters_for(self, use: Use) -> list[Applied]:
        """An ordinary clip moves as the base does, so it goes without an adapter T that learned progress."""
        if use == "ordinary clips":
            return [each for each in self.adapters if each not in self.with_token]
        damped = [each for each in self.adapters if use == "links" and each.kind == "temporal" and not self.with_token]
        return [each._replace(strength=each.strength * (T_IN_LINKS if each in damped else 1)) for each in self.adapters]

    def apply_adapters(self, adapters: list[Applied]) -> None:
        choice, backbone = self.choice, self.backbone
        for path, kind, strength in adapters:
            scale = getattr(choice, f"{kind}_scale")
            backbone.apply(backbone.read_adapter(path, kind, scale, choice.motion_has_temporal), strength)
        for lora in self.loras:
            for adapter in backbone.read_lora(lora.path):
                backbone.apply(adapter, lora.strength, expert_of(lora.path) if self.spec.expert_boundary else None)
        for kind in set(ADAPTER_KINDS) - {each.kind for each in self.adapters}:
            if getattr(choice, f"{kind}_scale") is not None:
                log.warning(f"--{kind}-scale has no effect, because no {kind} adapter applies.")
        if choice.motion_has_temporal is not None and not any(each.kind == "temporal" for each in self.adapters):
            log.warning("--motion-has-temporal has no effect, because no temporal adapter applies.")
        backbone.tags = self.tags

    def unload(self) -> None:
        """Free the weights. They load again on the next call, from the files as they are then."""
        self.use = None
        for name in "backbone", "adapters", "hashes", "tags", "with_token":
            vars(self).pop(name, None)
        gc.collect()  # offloaded layers and their hooks refer to each other


def family_of(lora: Path) -> str | None:
    return lora_family(open_weights(weights_in(lora)).shapes)


def for_few_steps(spec: ModelSpec, files: list[Path | None]) -> ModelSpec:
    if not (wanted := few_step_sampling(filter(None, files))):
        return spec
    log.info(f"Using the defaults of {wanted.name}: {wanted.steps} steps of {wanted.solver}, with cfg {wanted.cfg:g}.")
    return with_few_steps(spec, wanted)
