"""Training the video transformers, at their real sizes on random weights.

`rows` times a step beside a plain diffusers and peft loop. This measures the memory of a whole short run:

    python -m benchmarks.backbones MODEL PRESET [--limit GIB]

Without a GPU the models are small, which shows only that the benchmark works.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import typer
from peft import LoraConfig
from torch import Tensor

from magictime_core.backbones.catalogue import spec_of
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning, LocalBackbone
from magictime_core.backbones.repository import Repository
from magictime_core.weights.kinds import ADAPTER_KINDS
from training import network
from training.config import Config, load_config
from training.footage import Clip, View
from training.loop import take_step
from training.losses import Inputs, Objective
from training.recipe import train

from .measure import Row, time_calls
from .random_transformers import FULL, full_size_network, write_small

TIMED = {"wan2.1-1.3b": (33, 832, 480), "cogvideox-5b": (17, 720, 480)}  # frames, width, height
SMALL_CLIP = (9, 32, 32)


@contextmanager
def random_model(model: str, full: bool) -> Iterator[Path]:
    """A model's folder. At full size its networks are made on the GPU, in place of being read."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        write_small(folder, model, **{"num_layers": FULL[model]["num_layers"]} if full else {})
        if full:
            stack.enter_context(patch.object(Repository, "network", staticmethod(full_size_network(model, "cuda"))))
        yield folder


def random_inputs(backbone: Any, frames: int, width: int, height: int) -> Inputs:
    config = backbone.denoiser.config
    latents, noise = torch.randn(2, 1, 16, (frames + 3) // 4, height // 8, width // 8, device=backbone.device)
    text = torch.randn(1, backbone.text_tokens, config.get("text_dim") or config.text_embed_dim)
    level, progress = torch.tensor([0.5]).to(latents), torch.rand(1, latents.shape[2]).to(latents)
    return Inputs(latents, noise, level, text.to(backbone.device, backbone.dtype), progress, {}, 1.0)


def our_step(backbone: LocalBackbone, inputs: Inputs) -> Callable[[], object]:
    config = Config(gradient_checkpointing=True)
    learning = network.set_up(backbone, ["temporal"], {}, config)
    optimiser = torch.optim.AdamW(network.named_parameters(learning).values(), fused=True)
    objective = Objective(backbone, Noise(0, 0, 0), None, temporal=True)
    return lambda: take_step(optimiser, [objective.loss(inputs)], config.temporal, 0)


def peft_step(backbone: Any, inputs: Inputs) -> Callable[[], object]:
    """As diffusers' training examples do it: float32 factors under autocast. Layers and rank are ours."""
    model, targets = backbone.denoiser, set(backbone.targets("temporal").values())
    names = [name for name, layer in model.named_modules() if layer in targets]
    model.add_adapter(LoraConfig(r=Config().temporal.rank, target_modules=names))
    model.enable_gradient_checkpointing()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data = parameter.data.float()
    optimiser = torch.optim.AdamW(parameters, fused=True)

    def step() -> None:
        noisy, timesteps, target = backbone.spec.schedule.add_noise(inputs.latents, inputs.noise, inputs.levels)
        with torch.autocast(backbone.device.type, torch.bfloat16, enabled=backbone.dtype == torch.bfloat16):
            prediction = backbone.predict(noisy, timesteps, Conditioning(inputs.text))
        F.mse_loss(prediction.float(), target).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def rows(quick: bool) -> Iterator[Row]:
    full = torch.cuda.is_available()
    for model, shape in TIMED.items():
        frames, width, height = shape if full else SMALL_CLIP
        timings = []
        with random_model(model, full) as folder:
            backbone = load_backbone(str(folder))
            for step in our_step, peft_step:
                inputs = random_inputs(backbone, frames, width, height)
                timings.append(time_calls(step(backbone, inputs), runs=1 if quick else 3))
                network.release(backbone, "denoiser")
        work = f"Stage T step, {model if full else f'a small {model}'}, {frames} x {width} x {height}"
        yield Row(work, "trainer", timings[0], "diffusers + peft", timings[1])


class Noise:
    """Footage for the trainer: one clip of noise, which goes through the VAE like any other."""

    def __init__(self, frames: int, width: int, height: int) -> None:
        self.clips = [Clip("noise", "a bud opens", frames, (width, height))]

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        width, height = self.clips[0].size
        self.encoded = backbone.encode(torch.rand(len(views[0].frames), 3, height, width) * 2 - 1).cpu()

    def latents(self, views: Sequence[View]) -> Tensor:
        return torch.stack([self.encoded] * len(views))


def main(model: str, preset: str, limit: float = typer.Option(0, help="Give torch only so many GiB.")) -> None:
    """Two steps of each of the preset's stages, on a clip of the model's own length and size."""
    full, peaks = torch.cuda.is_available(), []
    if limit:
        torch.cuda.set_per_process_memory_fraction(limit * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    reset = torch.cuda.reset_peak_memory_stats

    def note_peak(*device: Any) -> None:  # each stage starts counting anew, after its encoders have run
        peaks.append(torch.cuda.max_memory_allocated() / 2**30)
        reset(*device)

    with random_model(model, full) as folder, patch.object(torch.cuda, "reset_peak_memory_stats", note_peak):
        own = spec_of(str(folder)).defaults
        shape = (own.frames, own.width, own.height) if full else SMALL_CLIP
        settings = {"preset": preset, "model": str(folder), "out": folder.with_name("adapters"), "tracker": "none"}
        settings |= dict(zip(("frames", "width", "height"), shape)) | {kind: {"steps": 2} for kind in ADAPTER_KINDS}
        record = train(load_config(overrides=settings), Noise(*shape))
    steps = {name: round(stage["result"]["peak_gib"], 1) for name, stage in record.stages.items()}
    print(json.dumps({"clip": shape, "steps_gib": steps, "run_gib": round(max([*peaks, *steps.values()]), 1)}))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    typer.run(main)
