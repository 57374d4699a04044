"""Does training on whole clips make a small video transformer show more change?

    python -m benchmarks.backbone_learning MODEL FOLDER

A base learns ordinary procedural clips. The trainer then makes adapter T twice: from whole time-lapses, and from
short windows of them. No VAE is trained: a latent is the clip itself, shrunk as the real VAEs shrink it.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from torch import Tensor

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning, LocalBackbone
from magictime_core.evaluation.intervals import bootstrap
from magictime_core.pipeline.clips import sample
from magictime_core.pipeline.options import Request
from magictime_core.video.choice import even_frames
from magictime_core.video.score.measure import measure
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.recognise import find_adapters
from training.config import load_config
from training.footage import Clip, View
from training.mini import captions, footage, scenes
from training.mini.optimise import Budget, optimise, random_rows
from training.recipe import train

from .random_transformers import write_small

FRAMES = 9
TEXT_TOKENS = 32  # enough for these captions; the real models' padding would be most of the work
LATENT_SCALE = 0.6  # small latents leave no trace of the clip at the noisiest timestep
PROMPTS = [captions.prompt(*names) for names in product(scenes.SUBJECTS, scenes.COLOURS)]


@dataclass(frozen=True)
class Scale:
    side: int
    heads: int  # of width 32
    layers: int
    clips: int
    base: Budget
    adapter_steps: int
    adapter_batch: int


GPU = Scale(96, 4, 4, 1024, Budget(6000, 64, 2e-3, seconds=55), adapter_steps=900, adapter_batch=64)
CPU = Scale(64, 2, 2, 256, Budget(1500, 16, 3e-3), adapter_steps=700, adapter_batch=16)


class Shrinker:
    """Stands in for a VAE: the means of 8 x 8 pixels over 4 frames, less the average picture."""

    def __init__(self, side: int, device: torch.device) -> None:
        self.side, self.device = side, device
        self.average = self.shrunk(scenes.random_scenes(64, torch.Generator().manual_seed(0))).mean(0)

    def shrunk(self, pictures: scenes.Scenes) -> Tensor:
        batches = pictures.to(self.device)
        drawn = (scenes.draw(batches[start : start + 1024], self.side // 2) for start in range(0, len(batches), 1024))
        return torch.cat([F.avg_pool2d(batch, 4) for batch in drawn])

    def encode(self, clips: Sequence[scenes.Scenes]) -> Tensor:
        frames = (self.shrunk(scenes.joined(clips)) - self.average).unflatten(0, (len(clips), FRAMES))
        groups = frames[:, 1:].unflatten(1, (-1, 4)).mean(2)
        return torch.cat([frames[:, :1], groups], dim=1).transpose(1, 2) * LATENT_SCALE

    def decode(self, latents: Tensor) -> np.ndarray:
        small = latents.float() / LATENT_SCALE + self.average[:, None]
        frames = F.interpolate(small[None], (FRAMES, *small.shape[2:]), mode="trilinear", align_corners=True)[0]
        return scenes.as_bytes(F.interpolate(frames.transpose(0, 1), self.side, mode="bicubic")).numpy()


class TimeLapses:
    """Footage for the trainer."""

    def __init__(self, count: int, shrinker: Shrinker) -> None:
        self.shrinker, self.drawn = shrinker, [footage.time_lapse(seed) for seed in range(count)]
        size = (shrinker.side, shrinker.side)
        self.clips = [Clip(str(seed), caption(clip), footage.LENGTH, size) for seed, clip in enumerate(self.drawn)]

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        latents = self.shrinker.encode([self.drawn[view.clip].scenes(view.frames) for view in views])
        self.encoded = dict(zip(views, latents.cpu()))

    def latents(self, views: Sequence[View]) -> Tensor:
        return torch.stack([self.encoded[view] for view in views])


def caption(clip: footage.Clip) -> str:
    return captions.prompt(*footage.names(clip.shots))


def small_settings(model: str, scale: Scale) -> dict[str, Any]:
    shared = {"num_layers": scale.layers, "num_attention_heads": scale.heads, "attention_head_dim": 32}
    shared |= {"in_channels": 3, "out_channels": 3}
    side = scale.side // 8
    if model.startswith("wan"):
        return shared | {"ffn_dim": 128 * scale.heads}
    if model.startswith("cog"):
        return shared | {"sample_width": side, "sample_height": side, "max_text_seq_length": TEXT_TOKENS}
    return shared | {"out_channels": 6, "sample_size": side, "video_length": (FRAMES + 3) // 4}


def pretrain(backbone: Any, shrinker: Shrinker, scale: Scale) -> None:
    clips = [footage.ordinary(seed) for seed in range(scale.clips)]
    latents = shrinker.encode([clip.scenes(range(FRAMES)) for clip in clips])
    with torch.no_grad():
        texts = backbone.encode_text([*PROMPTS, ""])
    labels = torch.tensor([PROMPTS.index(caption(clip)) for clip in clips], device=backbone.device)

    def loss() -> Tensor:
        rows = random_rows(latents, scale.base.batch)
        level, dropout = torch.rand(2, len(rows), device=backbone.device)
        noisy, timesteps, target = backbone.spec.schedule.add_noise(
            latents[rows], torch.randn_like(latents[rows]), level
        )
        text = texts[torch.where(dropout < 0.1, len(PROMPTS), labels[rows])]
        return F.mse_loss(backbone.predict(noisy, timesteps, Conditioning(text)), target)

    optimise("base", backbone.denoiser.requires_grad_().parameters(), loss, scale.base)


def generate(backbone: Any, shrinker: Shrinker) -> list[np.ndarray]:
    settings: Any = {"steps": 20, "cfg": 2.0, "frames": FRAMES, "size": shrinker.side}
    return [shrinker.decode(sample(backbone, Request(text, "", seed=n, **settings))) for n, text in enumerate(PROMPTS)]


def true_clips(shrinker: Shrinker) -> list[np.ndarray]:
    """A whole time-lapse for each prompt, as the latents keep it."""
    drawn = {caption(clip): clip for clip in map(footage.time_lapse, range(256)) if clip.span == (0, 1)}
    whole = even_frames(np.arange(footage.LENGTH), FRAMES)
    return [shrinker.decode(latents) for latents in shrinker.encode([drawn[text].scenes(whole) for text in PROMPTS])]


def direction(clip: np.ndarray, truth: np.ndarray) -> float:
    """The cosine between two clips' changes from first to last frame. Amplitude cannot tell growing from shrinking."""
    ours, true = (torch.from_numpy(each[-1].astype(float) - each[0]).flatten() for each in (clip, truth))
    return F.cosine_similarity(ours, true, dim=0).item()


def report(name: str, clips: Sequence[np.ndarray], truth: Sequence[np.ndarray], folder: Path) -> None:
    """One line of JSON, and a picture of each clip's first, middle and last frame."""
    amplitude = bootstrap([measure(clip).amplitude for clip in clips])
    agreement = bootstrap(list(map(direction, clips, truth)))
    print(json.dumps({"clips": name, "amplitude": f"{amplitude:.3f}", "direction": f"{agreement:.2f}"}), flush=True)
    Image.fromarray(np.hstack([np.vstack(list(clip[:: FRAMES // 2])) for clip in clips])).save(folder / f"{name}.png")


def main(model: str, folder: Path) -> None:
    scale = GPU if torch.cuda.is_available() else CPU
    torch.set_float32_matmul_precision("high")
    base = write_small(folder / "base", model, **small_settings(model, scale))
    backbone: Any = load_backbone(str(base), dtype=torch.float32)
    type(backbone).text_tokens = TEXT_TOKENS  # for the trainer's own copy too
    backbone.spec = replace(backbone.spec, latent_channels=3)
    shrinker = Shrinker(scale.side, backbone.device)
    time_lapses, truth = TimeLapses(scale.clips // 2, shrinker), true_clips(shrinker)
    report("footage", truth, truth, folder)

    pretrain(backbone, shrinker, scale)
    backbone.denoiser.save_pretrained(folder / "pretrained")
    (weights,) = (folder / "pretrained").glob("*.safetensors")
    weights.replace(base / getattr(backbone, "folder", "transformer") / weights.name)
    report("base", generate(backbone, shrinker), truth, folder)

    stage = {"steps": scale.adapter_steps, "batch": scale.adapter_batch, "micro_batch": scale.adapter_batch}
    stage |= {"learning_rate": 3e-3, "warmup": 20, "decay": "linear"}
    settings = {
        "preset": "transformer-12gb",
        "model": str(base),
        "stages": ["temporal"],
        "temporal": stage | {"rank": 32},
    }
    settings |= {"frames": FRAMES, "width": scale.side, "height": scale.side, "windows": 1, "held_out": 0}
    settings |= {"precision": "float32", "gradient_checkpointing": False, "checkpoint_every": 0, "tracker": "none"}
    for name, choice in ("whole", "uniform"), ("windows", "window"):
        train(load_config(overrides=settings | {"out": folder / name, "frame_choice": choice}), time_lapses)
        backbone.unload("denoiser")
        backbone.apply(read_adapter(find_adapters(folder / name)["temporal"], "temporal"))
        report(name, generate(backbone, shrinker), truth, folder)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    typer.run(main)
