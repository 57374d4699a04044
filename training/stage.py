"""One stage of the recipe: encode, set the network up, and learn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, islice, tee, zip_longest
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.amp import GradScaler

from magictime_core.backbones.local import LocalBackbone
from magictime_core.diffusion.prompts import TAGS
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import MAX_PROMPTS
from magictime_core.weights.kinds import AdapterKind

from . import network
from .adapters import TrainableToken
from .cache import TEXT, Cache, digest, stamp
from .config import Config
from .footage import Footage, FrameByFrame
from .loop import fit
from .losses import Embeddings, Objective
from .model import Model
from .record import Record
from .rehearsal import Rehearsal, known_prompts, typical
from .samples import Sampler, held_out_clips
from .spans import SpanSampler
from .watch import Watcher


@dataclass
class StageRun:
    kinds: Sequence[AdapterKind]
    config: Config
    model: Model
    footage: Footage
    adapters: network.Adapters  # what there is so far: frozen, or the starting point of this stage
    accelerator: Accelerator
    rehearsal: Rehearsal | None = None

    def __post_init__(self) -> None:
        self.name, self.stage = "+".join(self.kinds), self.config.stage(self.kinds[-1])
        self.backbone: LocalBackbone = self.model.backbone
        self.temporal = list(self.kinds) != ["spatial"]
        self.frozen = {kind: adapter for kind, adapter in self.adapters.items() if kind not in self.kinds}
        # Adapters that learned with tags will be used with them, so whatever joins them must see the tags too.
        inherited = next((adapter.tags for adapter in self.adapters.values() if adapter.tags), "")
        self.token = self.new_token() if self.learns_token() else None
        self.knows_progress = bool(self.token) or has_token(self.frozen.get("temporal"))
        self.tags = inherited or (TAGS if self.stage.tagged or self.knows_progress else "")

        clips, held_out = self.footage.clips, held_out_clips(self.footage.clips, self.config)
        numbers = [number for number in range(len(clips)) if number not in held_out]
        frames = self.model.frames if self.temporal else 1
        self.sampler = Sampler(self.name, clips, numbers, self.config, self.stage, frames, self.tags)
        self.shown = self.footage  # what samples are taken from
        if self.knows_progress:
            self.shown, ratio = self.rehearsal or self.footage, self.model.spec.temporal_ratio
            rehearsed = self.rehearsal.numbers if self.rehearsal else ()
            settings = self.config, self.stage, frames, self.tags
            self.sampler = SpanSampler(
                self.name, self.shown.clips, numbers, *settings, temporal_ratio=ratio, rehearsed=rehearsed
            )
            self.shown = FrameByFrame(self.shown) if ratio == 1 else self.shown
        self.tester = self.sampler.tester(sorted(held_out) if self.config.evaluate_every else [])

    def learns_token(self) -> bool:
        """Generating reads the token of adapter T. S begins it, unless T has one already or will never get it."""
        temporal, wanted = self.adapters.get("temporal"), self.config.recipe == "progress"
        if "temporal" in self.kinds:
            return wanted or has_token(temporal)
        goes_on = temporal is None or "temporal" in self.config.stages
        return wanted and "spatial" in self.kinds and goes_on and not has_token(temporal)

    def new_token(self) -> TrainableToken:
        tables = [self.adapters[kind].progress for kind in ("temporal", "spatial") if kind in self.adapters]
        start = next((table for table in tables if table is not None), None)
        return TrainableToken(start, self.backbone.token_width, self.backbone.device, f"{self.config.seed} token")

    def adapters_of(self, trained: Mapping[AdapterKind, dict[str, LoRA]]) -> list[Adapter]:
        """As they are saved, with the token as it is now."""
        table = self.token.table().detach() if self.token else None
        adapters = [
            Adapter(kind, layers, self.model.spec.family, self.tags, self.model.base)
            for kind, layers in trained.items()
        ]
        return [
            replace(
                each,
                progress=None if each.kind == "text" else table,
                prompts=self.prompts() if each.kind == "temporal" else (),
            )
            for each in adapters
        ]

    def prompts(self) -> tuple[str, ...]:
        """Some that the adapters now know: new ones, and as many of the old as leave room for those."""
        clips = [clip for clip in self.footage.clips if clip.timelapse]
        new = typical([clip.title if self.config.captions == "title" else clip.caption for clip in clips])
        old = known_prompts(self.config, self.rehearsal.start) if self.rehearsal else []
        return tuple(dict.fromkeys(filter(None, chain(*zip_longest(new, old)))))[:MAX_PROMPTS]

    @cached_property
    def objective(self) -> Objective:
        """Encode the clips, then the captions. Each encoder leaves memory before the next part comes in."""
        self.shown.prepare(self.backbone, self.sampler.views() + [sample.view for sample in self.tester.test_samples])
        network.release(self.backbone, "vae")
        embeddings = None if "text" in self.kinds else self.embed()
        return Objective(
            self.backbone,
            self.shown,
            embeddings,
            self.temporal,
            self.stage.high_noise,
            self.model.autocast,
            self.knows_progress,
        )

    def embed(self) -> Embeddings:
        adapter = stamp([Path(self.frozen["text"].source)]) if "text" in self.frozen else None
        embeddings = Embeddings(Cache(self.config.cache_folder / TEXT), digest(self.model.identity, adapter))
        captions = sorted({*self.sampler.captions(), *(sample.caption for sample in self.tester.test_samples)})
        if embeddings.missing(captions):
            network.apply_to(self.backbone, "text_encoder", self.frozen)
        embeddings.prepare(self.backbone, captions)
        network.release(self.backbone, "text_encoder")
        return embeddings

    def run(self, record: Record) -> dict[AdapterKind, dict[str, LoRA]]:
        objective, self.watcher = self.objective, Watcher(self, record)
        self.watcher.prepare()
        self.learning = learning = network.set_up(self.backbone, self.kinds, self.adapters, self.config)
        self.backbone.learning_token = self.token
        parameters, losses = network.named_parameters(learning), StepLosses(objective, self.sampler, self.accelerator)
        if self.token:
            parameters |= {f"token.{role}": each for role, each in self.token.factors.parameters().items()}
        scaler = GradScaler(self.backbone.device.type, enabled=self.backbone.dtype == torch.float16)
        checkpoint, began = record.checkpoint(self.name), record.steps_done(self.name)
        if began and self.token and isinstance(self.token.start, Tensor):  # the file that it came from will be replaced
            parameters["token.start"] = torch.nn.Parameter(self.token.start, requires_grad=False)
        every = self.config.checkpoint_every
        fit(self.name, parameters, losses, self.stage, checkpoint, every, self.watcher, scaler, began)
        network.release(self.backbone, "denoiser", "text_encoder")
        return self.exported(self.backbone)

    def exported(self, backbone: LocalBackbone) -> dict[AdapterKind, dict[str, LoRA]]:
        return {kind: network.exported(backbone, factors, self.frozen) for kind, factors in self.learning.items()}

    def result(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "model": self.model.base["model"],
            "tags": self.tags,
            "clips": len(self.sampler.numbers),
        }
        facts |= {"processes": self.accelerator.num_processes, "sharded": network.wants_fsdp(self.config)}
        return facts | self.watcher.result()


def has_token(adapter: Adapter | None) -> bool:
    return adapter is not None and adapter.progress is not None


class StepLosses:
    """The loss of each step in turn, from one stream of batches that is read ahead across steps."""

    def __init__(self, objective: Objective, sampler: Sampler, accelerator: Accelerator) -> None:
        self.objective, self.sampler, self.accelerator = objective, sampler, accelerator
        self.steps: Iterator[Iterator[Tensor]] | None = None

    def __call__(self, step: int) -> Iterator[Tensor]:
        self.steps = self.steps or self.from_step(step)
        return next(self.steps)

    def from_step(self, first: int) -> Iterator[Iterator[Tensor]]:
        share = self.accelerator.process_index, self.accelerator.num_processes
        plans, coming = tee(self.sampler.batches(self.sampler.samples(step), *share) for step in count(first))
        losses = self.objective.losses(batch for plan in coming for batch in plan)
        return (islice(losses, len(plan)) for plan in plans)
