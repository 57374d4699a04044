"""Watching a stage learn: its loss on held-out clips, and previews."""

from typing import TYPE_CHECKING, Any

import torch

from magictime_core.diffusion.prompts import escaped, with_tags
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.clips import generate_clip
from magictime_core.pipeline.options import Request
from magictime_core.pipeline.settings import check_request
from magictime_core.util.devices import if_memory_runs_out
from magictime_core.video.write import write_video

from . import network
from .loop import is_due
from .progress import Reading, say
from .record import PREVIEWS

if TYPE_CHECKING:
    from .stage import StageRun


class Watcher:
    def __init__(self, run: "StageRun") -> None:
        self.run = run
        self.last: Reading | None = None
        self.held_out_losses: list[float] = []

    def __call__(self, step: int, reading: Reading | None) -> None:
        if reading:
            self.last = reading
            self.run.accelerator.log({f"{self.run.name}/{key}": value for key, value in vars(reading).items()}, step)
        for every, look in (
            (self.run.config.evaluate_every, self.test),
            (self.run.config.preview_every or 0, self.preview),
        ):
            if is_due(step, every) or (every and step == self.run.stage.steps):
                look(step)

    @torch.no_grad()
    def test(self, step: int) -> None:
        if not self.run.tester.numbers:
            return
        samples, accelerator = self.run.tester.test_samples, self.run.accelerator
        batches = self.run.tester.batches(samples, accelerator.process_index, accelerator.num_processes)
        loss = accelerator.reduce(torch.stack(list(self.run.objective.losses(batches))).sum(), "sum").item()
        self.held_out_losses.append(loss)
        accelerator.log({f"{self.run.name}/held_out_loss": loss}, step)
        say(f"{self.run.name} {step}/{self.run.stage.steps}  held-out loss {loss:.4f}")

    def preview(self, step: int) -> None:
        """The same prompts and seed each time. A sharded model needs every process to take part."""
        if not (self.run.accelerator.is_main_process or network.wants_fsdp(self.run.config)):
            return
        borrowed = "text" not in self.run.kinds
        prompts = self.run.config.preview_prompts or [self.run.footage.clips[self.run.sampler.pools[0][0]].caption]
        try:
            with if_memory_runs_out("memory ran out"):
                if borrowed:
                    network.apply_to(self.run.backbone, "text_encoder", self.run.frozen)
                for number, prompt in enumerate(prompts, 1):
                    self.write_preview(prompt, step, number)
        except MagicTimeError as error:  # hours of training are worth more than a preview
            say(f"{self.run.name} {step}/{self.run.stage.steps}  no preview: {error}")
        if borrowed:
            self.run.backbone.unload("text_encoder")
        network.release(self.run.backbone, "vae")

    def write_preview(self, prompt: str, step: int, number: int) -> None:
        defaults, prompt, seed = self.run.model.spec.defaults, with_tags(prompt, self.run.tags), self.run.config.seed
        request = Request(
            escaped(prompt), tags="off", seed=seed, frames=self.run.model.frames, size=self.run.model.size
        )
        check_request(request, self.run.model.spec)
        frames = generate_clip(self.run.backbone, request).frames
        if self.run.accelerator.is_main_process:
            path = self.run.config.out / PREVIEWS / f"{self.run.name}-{step:06}-{number}.gif"
            write_video(path, frames, defaults.fps, {"prompt": prompt, "seed": seed})
            say(f"{self.run.name} {step}/{self.run.stage.steps}  preview {path}")

    def result(self) -> dict[str, Any]:
        measured = vars(self.last) if self.last else {"loss": None}  # a run killed just after its last step
        return {**measured, "held_out": self.held_out_losses}
