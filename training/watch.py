"""Watching a stage learn: its losses and, at intervals, a snapshot with previews and usable adapters."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from magictime_core.errors import MagicTimeError
from magictime_core.util.devices import if_memory_runs_out
from magictime_core.video.score.measure import measure
from magictime_core.video.write import write_video
from magictime_core.weights.adapter import Adapter

from . import network
from .adapters import new_lora
from .history import Preview, Snapshot
from .loop import is_due
from .meter import Reading, say
from .output import keep_adapters, remove_kept, remove_snapshot
from .page import write_progress_page
from .previews import Previewer
from .record import Record

if TYPE_CHECKING:
    from .stage import StageRun

SNAPSHOTS = 4  # in a stage, by default
PREVIEW_SHARE = 0.05  # of a stage's work, beyond the preview at its end
LOSS_POINTS = 100  # recorded for a stage
SECONDS_BETWEEN_PAGES = 30


class Watcher:
    """Every process keeps the same history of snapshots, since a sharded model needs them all to take part in one."""

    def __init__(self, run: "StageRun", record: Record) -> None:
        self.run, self.config, self.record, self.history, self.out = run, run.config, record, record.history, record.out
        self.is_main, self.steps = run.accelerator.is_main_process, run.stage.steps
        self.previewer = Previewer(run)
        self.previewing = self.config.preview_every != 0 and (self.is_main or network.wants_fsdp(self.config))
        self.begun, self.published_at = False, 0.0
        self.last: Reading | None = None
        self.unrecorded: list[float] = []

    @cached_property
    def snapshot_every(self) -> int:
        """Work is counted and not timed, so that all processes agree. A training pass costs about three of sampling."""
        run, count = self.run, SNAPSHOTS
        if self.config.preview_every is None:
            clips = self.steps * run.stage.batch * run.sampler.frames / run.model.frames / run.accelerator.num_processes
            count = min(count, max(1, int(PREVIEW_SHARE * 3 * clips / self.previewer.passes())))
        return self.config.preview_every or math.ceil(self.steps / count)

    def prepare(self) -> None:
        """Call this before the denoiser is loaded."""
        if self.previewing and "text" not in self.run.kinds:
            self.previewing = False
            with self.dispensable("previews"):
                self.previewer.encode_prompts()
                self.previewing = True

    def __call__(self, step: int, reading: Reading | None) -> None:
        """Told first of the step that the stage starts or resumes from, and then of each step that it takes."""
        beginning, self.begun = not self.begun, True
        if beginning:
            for snapshot in self.history.rewind(self.run.name, step):
                if self.is_main:
                    remove_snapshot(self.out, snapshot)
        if reading:
            self.record_loss(step, reading)
        taking = not self.history.snapshots or (step > 0 and self.is_due(step, self.snapshot_every))
        if taking or self.is_due(step, self.config.evaluate_every):
            self.test(step)
        if taking and all((each.stage, each.step) != (self.run.name, step) for each in self.history.snapshots):
            self.take_snapshot(step)
        if self.is_main and (beginning or taking or time.monotonic() - self.published_at > SECONDS_BETWEEN_PAGES):
            self.record.save()
            write_progress_page(self.record, self.run.model, (self.run.name, step))
            self.published_at = time.monotonic()

    def is_due(self, step: int, every: int) -> bool:
        return is_due(step, every) or step == self.steps

    def record_loss(self, step: int, reading: Reading) -> None:
        self.last, curve = reading, self.history.losses[self.run.name]
        self.run.accelerator.log({f"{self.run.name}/{key}": value for key, value in vars(reading).items()}, step)
        self.unrecorded.append(reading.loss)
        if step - max(curve, default=0) >= self.steps / LOSS_POINTS or step == self.steps:
            curve[step], self.unrecorded = round(fmean(self.unrecorded), 6), []

    @torch.no_grad()
    def test(self, step: int) -> None:
        run, accelerator = self.run, self.run.accelerator
        if not run.tester.numbers:
            return
        batches = run.tester.batches(run.tester.test_samples, accelerator.process_index, accelerator.num_processes)
        loss = accelerator.reduce(torch.stack(list(run.objective.losses(batches))).sum(), "sum").item()
        self.history.held_out[run.name][step] = loss
        self.history.held_out_frames = run.tester.unseen is not None
        accelerator.log({f"{run.name}/held_out_loss": loss}, step)
        say(f"{run.name} {step}/{self.steps}  held-out loss {loss:.4f}")

    def take_snapshot(self, step: int) -> None:
        snapshot = Snapshot(stage=self.run.name, step=step, ends_stage=step == self.steps)
        self.history.snapshots.append(snapshot)
        if step and self.is_main and self.config.keep_steps:
            with self.dispensable(f"adapters kept at step {step}"):
                self.keep(snapshot)
        if self.previewing:
            with self.dispensable(f"preview at step {step}"):
                self.preview(snapshot)
            network.release(self.run.backbone)

    def keep(self, snapshot: Snapshot) -> None:
        keep_adapters(self.out / snapshot.folder, self.adapters_now())
        snapshot.kept = True
        for older in self.history.surplus(self.config.keep_steps):
            remove_kept(self.out / older.folder)
            older.kept = False

    def adapters_now(self) -> list[Adapter]:
        """As in the output folder, the model's own adapters are left for generating to apply."""
        run, base, bare = self.run, self.run.model.base, copy.copy(self.run.backbone)
        bare.unload("denoiser")  # eq. 8 is exported against a denoiser of its own
        learning = run.adapters_of(run.exported(bare))
        own = [] if base["adapters"] == "none" else run.frozen.keys() - self.record.trained()
        others = {kind: adapter for kind, adapter in run.frozen.items() if kind not in own}
        if run.token and "temporal" not in run.kinds:  # S begins the token, but generating reads T's
            temporal = run.frozen.get("temporal") or self.blank_temporal()
            others["temporal"] = replace(temporal, progress=learning[0].progress)
        return [*learning, *(replace(adapter, base=base) for adapter in others.values())]

    def blank_temporal(self) -> Adapter:
        """It changes nothing, but a file must have a layer."""
        targets = self.run.backbone.targets("temporal").items()
        name, layer = next((name, layer) for name, layer in targets if isinstance(layer, nn.Linear))
        weight = torch.empty(layer.out_features, layer.in_features)
        lora = new_lora(weight, self.config.temporal.rank, False, name).as_lora(weight)
        return Adapter("temporal", {name: lora}, self.run.model.spec.family, self.run.tags)

    def preview(self, snapshot: Snapshot) -> None:
        for number, (prompt, frames) in enumerate(self.previewer.clips(), 1):
            if self.is_main:
                path, score = self.out / snapshot.preview_file(number), round(measure(frames).score, 3)
                write_video(
                    path, frames, self.run.model.spec.defaults.fps, {"prompt": prompt, "seed": self.config.seed}
                )
                old = self.previewer.prompts[prompt]
                snapshot.previews.append(Preview(number=number, prompt=prompt, old=old, score=score))
                say(f"{snapshot.stage} {snapshot.step}/{self.steps}  score {score:.2f}  preview {path}")

    @contextmanager
    def dispensable(self, what: str) -> Iterator[None]:
        """Hours of training are worth more than a look at it."""
        try:
            with if_memory_runs_out("memory ran out"):
                yield
        except MagicTimeError as error:
            say(f"{self.run.name}: no {what}: {error}")

    def result(self) -> dict[str, Any]:
        measured = vars(self.last) if self.last else {"loss": None}  # a run killed just after its last step
        return {**measured, "held_out": list(self.history.held_out[self.run.name].values())}
