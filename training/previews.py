"""Clips from the adapters as they stand: always of the same prompts and seed, so that steps can be compared."""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from magictime_core.backbones.local import LocalBackbone
from magictime_core.diffusion.prompts import escaped
from magictime_core.pipeline.clips import generate_clip
from magictime_core.pipeline.options import Request
from magictime_core.pipeline.settings import check_request, prompts_for, steps_for

from . import network
from .rehearsal import known_prompts
from .samples import whole_clip
from .video_footage import VideoFootage

if TYPE_CHECKING:
    from .stage import StageRun

DRAFT_ABOVE_STEPS = 25
DECODING_PASSES = 4  # the VAE's work for one clip, in passes of the denoiser


def most_alike(prompts: Iterable[str], caption: str) -> str | None:
    """New captions overwrite first the prompts that share their words."""

    def shared_letters(prompt: str) -> int:
        return sum(map(len, set(re.findall(r"\w+", prompt.lower())) & set(re.findall(r"\w+", caption.lower()))))

    return max(prompts, key=shared_letters, default=None)


class Previewer:
    def __init__(self, run: "StageRun") -> None:
        self.run, self.spec = run, run.model.spec
        self.clip = run.sampler.pools[0][0]
        self.texts: dict[str, Tensor] = {}

    @cached_property
    def prompts(self) -> dict[str, bool]:
        """Each prompt, and whether it is an old one. For that there is no picture, if the model needs one."""
        run = self.run
        captions = [clip.title if run.config.captions == "title" else clip.caption for clip in run.footage.clips]
        new = run.config.preview_prompts or [captions[self.clip]]
        known = [] if self.spec.start_image == "required" else known_prompts(run.config, run.model.start)
        old = most_alike((prompt for prompt in known if prompt not in {*captions, *new}), new[0])
        return dict.fromkeys(new, False) | ({old: True} if old else {})

    @cached_property
    def pictures(self) -> dict[str, np.ndarray]:
        """The clip's own ends, for a model that needs them."""
        footage = self.run.footage
        names = [name for name in ("start_image", "end_image") if getattr(self.spec, name) == "required"]
        if not (names and isinstance(footage, VideoFootage)):
            return {}
        return dict(zip(names, footage.frames(self.clip, whole_clip(footage.clips[self.clip], 2), self.run.model.size)))

    def request(self, prompt: str) -> Request:
        model = self.run.model
        options: dict[str, Any] = {"seed": self.run.config.seed, "frames": model.frames, "size": model.size}
        options["preset"] = "draft" if self.spec.defaults.steps > DRAFT_ABOVE_STEPS else "standard"
        options.update(self.pictures)
        return Request(escaped(prompt), **options)

    def passes(self) -> int:
        """The work of previewing every prompt once, in passes of the denoiser over a whole clip."""
        steps = [step for expert in steps_for(self.request(""), self.spec) for step in expert]
        return len(self.prompts) * (sum(2 if step.cfg > 1 else 1 for step in steps) + DECODING_PASSES)

    @torch.no_grad()
    def encode_prompts(self) -> None:
        """Ahead of training, since a large text encoder does not fit beside the denoiser."""
        backbone = self.run.backbone
        try:
            network.apply_to(backbone, "text_encoder", self.run.frozen)
            for prompt in self.prompts:
                read = prompts_for(self.request(prompt), self.spec, self.run.tags)
                for text in [stage.text for stage in read.stages] + ([] if read.negative is None else [read.negative]):
                    self.texts[text] = backbone.encode_prompt(text)
        finally:
            network.release(backbone, "text_encoder")

    def backbone(self) -> LocalBackbone:
        """A shallow copy: it shares the networks in training, and whatever else it loads is freed with it."""
        backbone = copy.copy(self.run.backbone)
        backbone.tags = self.run.tags
        if self.texts:
            vars(backbone).update(text_encoder=nn.Identity(), encode_prompt=lambda text, official: self.texts[text])
        return backbone

    def clips(self) -> Iterator[tuple[str, np.ndarray]]:
        backbone = self.backbone()
        for prompt in self.prompts:
            check_request(request := self.request(prompt), self.spec)
            yield prompt, generate_clip(backbone, request).frames
