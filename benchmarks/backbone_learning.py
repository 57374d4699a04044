"""Does a small video transformer learn which way things change, by the paper's recipe and by the default one?

    python -m benchmarks.backbone_learning FOLDER [--model wan2.1-1.3b] [--recipe progress] [--seed 1]

A base learns ordinary procedural clips, and is kept in FOLDER for later runs. The trainer then makes adapters S and T
by each recipe. No VAE is trained: a latent is the clip itself, shrunk as the real VAEs shrink it.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
import typer
from PIL import Image
from torch import Tensor

from magictime_core.backbones.base import Images
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning, LocalBackbone
from magictime_core.diffusion.prompts import TAGS
from magictime_core.evaluation.intervals import bootstrap
from magictime_core.pipeline.clips import sample
from magictime_core.pipeline.options import Request
from magictime_core.video.choice import even_frames
from magictime_core.weights.recognise import find_adapters
from training.config import load_config, merged
from training.footage import Clip, View
from training.mini import captions, footage, scenes
from training.mini.optimise import Budget, optimise, random_rows
from training.recipe import train

from .random_transformers import write_small

MODELS = ["wan2.1-1.3b", "open-sora-plan", "cogvideox-5b"]
RECIPES = ["paper", "progress"]
FRAMES, SIDE, HEADS, LAYERS, HEAD_WIDTH = 9, 64, 2, 2, 32
TEXT_TOKENS = 12  # enough for these captions; the real models' padding would be most of the work
PROMPTS = [captions.prompt(*names) for names in product(scenes.SUBJECTS, scenes.COLOURS)]
STILLS, ORDINARY_CLIPS, TIME_LAPSES = 2048, 256, 128
STILLS_BATCH = 48  # as many latent frames as in a batch of clips
BASE = Budget(1100, 16, 3e-3)
OPTIMISER = {"learning_rate": 5e-3, "warmup": 20, "decay": "linear"}
STAGES = {
    "spatial": OPTIMISER | {"steps": 700, "batch": STILLS_BATCH, "micro_batch": STILLS_BATCH},
    "temporal": OPTIMISER | {"steps": 450, "batch": BASE.batch, "micro_batch": BASE.batch},
}


class Shrinker:
    """Stands in for a VAE: the means of 8 x 8 pixels over 4 frames, less the average picture, at unit variance."""

    def __init__(self) -> None:
        pictures = self.shrunk(scenes.random_scenes(64, torch.Generator().manual_seed(0)))
        self.average = pictures.mean(0)
        self.deviation = (pictures - self.average).std()

    def shrunk(self, pictures: scenes.Scenes) -> Tensor:
        drawn = (scenes.draw(pictures[start : start + 256], SIDE // 2) for start in range(0, len(pictures), 256))
        return torch.cat([F.avg_pool2d(batch, 4) for batch in drawn])

    def encode(self, clips: Sequence[scenes.Scenes]) -> Tensor:
        frames = (self.shrunk(scenes.joined(clips)) - self.average).unflatten(0, (len(clips), -1))
        groups = frames[:, 1:].unflatten(1, (frames.shape[1] // 4, 4)).mean(2)
        return torch.cat([frames[:, :1], groups], dim=1).transpose(1, 2) / self.deviation

    def decode(self, latents: Tensor) -> np.ndarray:
        small = latents.float().cpu() * self.deviation + self.average[:, None]
        frames = F.interpolate(small[None], (FRAMES, *small.shape[2:]), mode="trilinear", align_corners=True)[0]
        return scenes.as_bytes(F.interpolate(frames.transpose(0, 1), SIDE, mode="bicubic")).numpy()


class TimeLapses:
    """Footage for the trainer."""

    def __init__(self, shrinker: Shrinker) -> None:
        self.shrinker, self.drawn = shrinker, [footage.time_lapse(seed) for seed in range(TIME_LAPSES)]
        self.clips = [
            Clip(str(n), caption(clip.shots), footage.LENGTH, (SIDE, SIDE)) for n, clip in enumerate(self.drawn)
        ]
        self.encoded: dict[View, Tensor] = {}

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        if missing := [view for view in views if view not in self.encoded]:
            latents = self.shrinker.encode([self.drawn[view.clip].scenes(view.frames) for view in missing])
            self.encoded.update(zip(missing, latents))

    def latents(self, views: Sequence[View]) -> Tensor:
        return torch.stack([self.encoded[view] for view in views])

    def images(self, views: Sequence[View]) -> Images:
        return {}


def caption(shots: scenes.Scenes) -> str:
    return captions.prompt(*footage.names(shots))


def write_base(folder: Path, model: str) -> None:
    """Untrained, with a token for each word."""
    shared = {"num_layers": LAYERS, "num_attention_heads": HEADS, "attention_head_dim": HEAD_WIDTH}
    shared |= {"in_channels": 3, "out_channels": 3}
    own = {
        "wan": {"ffn_dim": 4 * HEADS * HEAD_WIDTH, "num_layers": 2 * LAYERS},  # it must work out where a patch is
        "cog": {"sample_width": SIDE // 8, "sample_height": SIDE // 8, "max_text_seq_length": TEXT_TOKENS},
        "ope": {"out_channels": 6, "sample_size": SIDE // 8, "video_length": (FRAMES + 3) // 4},
    }
    write_small(folder, model, **shared | own[model[:3]])
    words = sorted({f"▁{word}" for text in [*PROMPTS, f"{TAGS},"] for word in text.split()})
    tokens = [(token, -1.0) for token in ["<pad>", "</s>", "<unk>", *words]]
    transformers.T5Tokenizer(tokens, extra_ids=0).save_pretrained(folder / "tokenizer")


def load_small(base: Path) -> Any:
    backbone: Any = load_backbone(str(base), dtype=torch.float32)
    type(backbone).text_tokens = TEXT_TOKENS  # for the trainer's own copy too
    backbone.spec = replace(backbone.spec, latent_channels=3)
    return backbone


def pretrain(backbone: Any, shrinker: Shrinker) -> None:
    """On stills and ordinary clips together, since the real models learned from both."""
    stills = scenes.random_scenes(STILLS, torch.Generator().manual_seed(1))
    clips = [footage.ordinary(seed).scenes(range(FRAMES)) for seed in range(ORDINARY_CLIPS)]
    with torch.no_grad():
        texts = backbone.encode_text([*PROMPTS, ""])

    def pool(drawn: Sequence[scenes.Scenes], batch: int) -> tuple[Tensor, Tensor, int]:
        labels = torch.tensor([PROMPTS.index(caption(each)) for each in drawn])
        return shrinker.encode(drawn).to(backbone.device), labels.to(backbone.device), batch

    pools = [pool([stills[n : n + 1] for n in range(STILLS)], STILLS_BATCH // 2), pool(clips, BASE.batch // 2)]
    schedule = backbone.spec.schedule

    def loss(latents: Tensor, labels: Tensor, batch: int) -> Tensor:
        rows = random_rows(latents, batch)
        level, dropout = torch.rand(2, batch, device=backbone.device)
        noisy, timesteps, target = schedule.add_noise(latents[rows], torch.randn_like(latents[rows]), level)
        text = texts[torch.where(dropout < 0.1, len(PROMPTS), labels[rows])]
        errors = (backbone.predict(noisy, timesteps, Conditioning(text)) - target).square().flatten(1).mean(1)
        return (errors * schedule.loss_weights(timesteps)).mean()

    parameters = backbone.denoiser.requires_grad_().parameters()
    optimise("base", parameters, lambda: loss(*pools[0]) + loss(*pools[1]), BASE)


def pretrained_base(folder: Path, model: str, shrinker: Shrinker) -> Path:
    """It gets its name only when it is whole."""
    base, unfinished = folder / "base", folder / "unfinished-base"
    if not base.exists():
        write_base(unfinished, model)
        backbone = load_small(unfinished)
        pretrain(backbone, shrinker)
        backbone.denoiser.save_pretrained(trained := unfinished / "trained")
        (weights,) = trained.glob("*.safetensors")
        weights.replace(unfinished / Path(backbone.config_file).parent / weights.name)
        unfinished.rename(base)
    return base


def train_adapters(base: Path, out: Path, time_lapses: TimeLapses, **chosen: Any) -> None:
    settings: dict[str, Any] = {"preset": "transformer-12gb", "model": str(base), "out": out, **STAGES}
    settings |= {"frames": FRAMES, "width": SIDE, "height": SIDE, "precision": "float32", "tracker": "none"}
    settings |= {"gradient_checkpointing": False, "held_out": 0, "keep_steps": 0}
    settings |= {"checkpoint_every": 0, "evaluate_every": 0, "preview_every": 0}
    train(load_config(overrides=merged(settings, chosen)), time_lapses, overwrite=True)


def with_adapters(base: Path, adapters: Path) -> Any:
    backbone = load_small(base)
    for kind, path in find_adapters(adapters).items():
        backbone.apply(adapter := backbone.read_adapter(path, kind))
        backbone.tags = adapter.tags or backbone.tags
    return backbone


def generate(backbone: Any, shrinker: Shrinker, seed: int, progress: str | None = None) -> list[np.ndarray]:
    settings: Any = {"steps": 20, "cfg": 2.0, "frames": FRAMES, "size": SIDE, "progress": progress}
    requests = (Request(text, "", seed=seed * len(PROMPTS) + n, **settings) for n, text in enumerate(PROMPTS))
    return [shrinker.decode(sample(backbone, request)) for request in requests]


def true_clips(shrinker: Shrinker, seeds: range = range(256), reverse: bool = False) -> list[np.ndarray]:
    """A whole time-lapse for each prompt, as the latents keep it."""
    drawn = {caption(clip.shots): clip for clip in map(footage.time_lapse, seeds) if clip.span == (0, 1)}
    whole = even_frames(np.arange(footage.LENGTH), FRAMES)[:: -1 if reverse else 1]
    return [shrinker.decode(latents) for latents in shrinker.encode([drawn[text].scenes(whole) for text in PROMPTS])]


def change(clip: np.ndarray) -> Tensor:
    return torch.from_numpy(clip[-1].astype(float) - clip[0]).flatten()


def report(picture: Path, clips: Sequence[np.ndarray], truth: Sequence[np.ndarray]) -> None:
    """One line of JSON, and a picture of each clip's first, middle and last frame.

    Direction is the cosine between a clip's change from first to last frame and the footage's. Size is their ratio.
    """
    ours, true = (torch.stack(list(map(change, each))) for each in (clips, truth))
    direction = bootstrap(F.cosine_similarity(ours, true).tolist())
    size = bootstrap((ours.norm(dim=1) / true.norm(dim=1)).tolist())
    name = f"{picture.parent.name}/{picture.stem}"
    print(json.dumps({"clips": name, "direction": f"{direction:.2f}", "size": f"{size:.2f}"}), flush=True)
    Image.fromarray(np.hstack([np.vstack(list(clip[:: FRAMES // 2])) for clip in clips])).save(picture)


def run_recipe(base: Path, recipe: str, time_lapses: TimeLapses, seed: int) -> None:
    """Only the default recipe can be asked to run backwards."""
    out, shrinker, start = base.with_name(f"{recipe}-{seed}"), time_lapses.shrinker, time.process_time()
    train_adapters(base, out, time_lapses, recipe=recipe, seed=seed)
    print(json.dumps({"adapters": f"{out.parent.name}/{out.name}", "cpu_seconds": round(time.process_time() - start)}))
    backbone = with_adapters(base, out)
    report(out.with_suffix(".png"), generate(backbone, shrinker, seed), true_clips(shrinker))
    if recipe == "progress":
        clips, truth = generate(backbone, shrinker, seed, "reverse"), true_clips(shrinker, reverse=True)
        report(out.with_name(f"{out.name}-reversed.png"), clips, truth)


def main(folder: Path, model: list[str] = MODELS, recipe: list[str] = RECIPES, seed: int = 1) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shrinker = Shrinker()
    time_lapses, truth = TimeLapses(shrinker), true_clips(shrinker)
    report(folder / "other-footage.png", true_clips(shrinker, range(512, 768)), truth)  # what a perfect model scores
    for name in model:
        base = pretrained_base(folder / name, name, shrinker)
        report(base.with_suffix(".png"), generate(load_small(base), shrinker, seed), truth)
        for each in recipe:
            run_recipe(base, each, time_lapses, seed)


if __name__ == "__main__":
    typer.run(main)
