"""Keeping what the starting adapters knew: they film their own prompts, and those clips join the footage."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from magictime_core.backbones.base import Images
from magictime_core.backbones.local import LocalBackbone
from magictime_core.diffusion.prompts import escaped
from magictime_core.pipeline.clips import generate_clip
from magictime_core.pipeline.options import Request
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.adapter_files import MAX_PROMPTS
from magictime_core.weights.kinds import AdapterKind

from . import network
from .cache import REHEARSAL, Cache, digest, share_out, stamp
from .config import Config
from .footage import Clip, Footage, View
from .meter import counted, say
from .mini.captions import prompt
from .mini.scenes import COLOURS, SUBJECTS
from .model import Model

LEAST_USES = 8  # of a filmed clip
DRAFT_FROM = 20  # steps; a model that takes fewer has none to spare
# The release's files name no prompts. These are changes of the kinds that the paper shows.
RELEASE_PROMPTS = (
    "Time-lapse of a rose blooming, from a closed bud to a fully open flower",
    "Time-lapse of a sunflower opening, its yellow petals unfolding around a dark centre",
    "Time-lapse of a bean germinating, a green shoot rising from the soil and unfolding its leaves",
    "Time-lapse of an ice cube melting, from a solid block to a puddle of water",
    "Time-lapse of dough rising and baking in an oven, from pale and flat to golden and puffed",
    "Time-lapse of cupcakes baking, the batter rising in its cases and browning",
    "Time-lapse of a modern house being built in Minecraft, from the foundation to the roof",
    "Time-lapse of a 3D printer building a small figure, layer by layer",
)
BUILT_IN = {
    "release": RELEASE_PROMPTS,
    "mini": tuple(prompt(subject, colour) for colour in COLOURS for subject in SUBJECTS),
}


def known_prompts(config: Config, start: Mapping[AdapterKind, Adapter]) -> list[str]:
    """What the starting adapters can show. Without adapter T they show no change, so there is none to keep."""
    if "temporal" not in start:
        return []
    return list(config.keep_prompts or BUILT_IN.get(config.start_from or "") or start["temporal"].prompts)


def typical(captions: Sequence[str]) -> list[str]:
    """The captions that most clips have."""
    return [caption for caption, _ in Counter(captions).most_common(MAX_PROMPTS)]


class Rehearsal:
    """The user's footage, followed by a clip for each prompt that is to be kept."""

    def __init__(self, footage: Footage, prompts: Sequence[str], start: network.Adapters, model: Model) -> None:
        self.footage, self.start, self.model = footage, dict(start), model
        self.numbers = range(len(footage.clips), len(footage.clips) + len(prompts))
        self.clips = [*footage.clips, *(Clip(text, text, model.frames, model.size, title=text) for text in prompts)]
        self.cache = Cache(model.config.cache_folder / REHEARSAL)

    @cached_property
    def maker(self) -> str:
        files = stamp([Path(adapter.source) for adapter in self.start.values()])
        return digest(self.model.identity, files, self.model.frames, self.model.size, self.model.config.seed)

    def key(self, number: int, frames: Sequence[int] = ()) -> str:
        return f"{digest(self.maker, self.clips[number].caption)}-{digest(frames)[:16]}"

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        share_out(lambda numbers: self.film(backbone, numbers), self.numbers)
        share_out(lambda own: self.encode(backbone, own), [view for view in views if view.clip in self.numbers])
        self.footage.prepare(backbone, [view for view in views if view.clip not in self.numbers])

    def film(self, backbone: LocalBackbone, numbers: Sequence[int]) -> None:
        if not (missing := [number for number in numbers if self.key(number) not in self.cache]):
            return
        model, config = self.model, self.model.config
        backbone.cpu_offload = backbone.device.type == "cuda"  # the text encoder may not fit beside the denoiser
        for adapter in self.start.values():
            backbone.apply(adapter)
        backbone.tags = next((adapter.tags for adapter in self.start.values() if adapter.tags), "")
        for number in counted("Filming what the adapters know", missing, len(missing)):
            request = Request(
                escaped(self.clips[number].caption),
                seed=config.seed + zlib.crc32(self.clips[number].caption.encode()),
                frames=model.frames,
                size=model.size,
                preset="draft" if model.spec.defaults.steps >= DRAFT_FROM else "standard",
            )
            self.cache[self.key(number)] = torch.from_numpy(generate_clip(backbone, request).frames)
        backbone.cpu_offload = False
        network.release(backbone, "denoiser", "text_encoder")

    @torch.no_grad()
    def encode(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        for view in views:
            if (key := self.key(view.clip, view.frames)) not in self.cache:
                pixels = self.cache[self.key(view.clip)][list(view.frames)].to(backbone.device)
                self.cache[key] = backbone.encode(pixels.permute(0, 3, 1, 2) / 127.5 - 1)

    def latents(self, views: Sequence[View]) -> Tensor:
        def of(view: View) -> Tensor:
            own = view.clip in self.numbers
            return self.cache[self.key(view.clip, view.frames)] if own else self.footage.latents([view])[0]

        return torch.stack([of(view).float().cpu() for view in views])

    def images(self, views: Sequence[View]) -> Images:
        return self.footage.images(views)


def worth_filming(config: Config, frames: int) -> int:
    """How many clips the run is long enough to learn from. A short trial should not spend its time on filming."""
    stages = {kinds: config.stage(kinds[-1]) for kinds in config.groups()}
    clips = sum(each.steps * each.batch / (frames if kinds == ("spatial",) else 1) for kinds, each in stages.items())
    return math.ceil(clips * config.rehearsal_share / LEAST_USES)


def rehearsal_for(config: Config, model: Model, footage: Footage, start: network.Adapters) -> Rehearsal | None:
    if "temporal" not in start or not config.rehearsal_share or config.recipe == "paper":
        return None
    if model.spec.start_image == "required":
        say(f"The adapters may forget what they knew: {config.model} cannot film it without pictures.")
        return None
    if not (known := known_prompts(config, start)):
        say("The adapters name no prompts, so they may forget what they knew. List some under keep_prompts.")
    own = {clip.caption for clip in footage.clips}  # the footage has the last word on these
    words = set(" ".join(own).lower().split())  # new captions overwrite first the prompts that share their words
    prompts = sorted((p for p in known if p not in own), key=lambda p: -len(words.intersection(p.lower().split())))
    prompts = prompts[: worth_filming(config, model.frames)]
    return Rehearsal(footage, prompts, start, model) if prompts else None
