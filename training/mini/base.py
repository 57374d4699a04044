"""Mini's base. It learns stills, then ordinary clips in its motion modules alone, and never sees anything change."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from magictime_core.backbones.catalogue import sd15_schedule
from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.video.choice import window_frames
from magictime_core.weights.card import Architecture, Defaults, ModelCard
from magictime_core.weights.checkpoint import PREFIXES
from magictime_core.weights.container import write_weights
from magictime_core.weights.models import write_card
from magictime_core.weights.motion_files import write_motion_module

from . import captions
from .autoencoder import encoded, standardise, train_autoencoder
from .footage import LENGTH, ordinary
from .optimise import Budget, optimise, random_rows, working_precision
from .scenes import COLOURS, FRAMES, SIZE, SUBJECTS, Scenes, joined, random_scenes
from .words import Words, token_rows

CARD = ModelCard(
    Architecture(
        widths=(64, 128),
        attention_levels=2,
        blocks_per_level=1,
        heads=2,
        vae_widths=(32, 32, 64, 64),
        vae_blocks_per_level=1,
        text_width=64,
        text_layers=2,
        text_heads=2,
    ),
    Defaults(width=SIZE, height=SIZE, frames=FRAMES, steps=10, cfg=2.0, negative=""),
    objective="velocity",
    noise_emphasis=2.5,
)
# Small latents leave the noisiest steps no layout to read, so that the network learns to invent one.
SCHEDULE = sd15_schedule(CARD.objective)
LATENT_DEVIATION = 0.5
STILL_EMPHASIS, CLIP_EMPHASIS = 1.2, 2.0
MAX_STILLS, MAX_CLIPS = 100_000, 3000


class Budgets(NamedTuple):
    autoencoder: Budget = Budget(steps=8100, batch=32, learning_rate=2e-3)
    stills: Budget = Budget(steps=4700, batch=256, learning_rate=1.5e-3)
    motion: Budget = Budget(steps=1220, batch=16, learning_rate=1.5e-3)


@dataclass(frozen=True)
class Examples:
    """An example's text is the embedding of its first caption, blended towards that of its second."""

    latents: Tensor  # [n, frames, 4, height, width]
    tokens: Tensor  # [n, 2, 77]
    blend: Tensor


def captioned_still(
    subject: str, colour: str, progress: float, chance: random.Random
) -> tuple[float, list[str], float]:
    """Its progress, which a stage's name may move; two captions; and the blend of them."""
    kind, half = chance.random(), int(progress >= 0.5)
    colour = "" if chance.random() < 0.05 else colour
    if kind < 0.45:
        return progress, [captions.paraphrase(subject, colour, chance)] * 2, 0
    if kind < 0.6:
        return progress, [captions.half_caption(subject, colour, half, chance)] * 2, 0
    stages = captions.stage_captions(subject, colour, chance)
    if kind < 0.8:
        stage = chance.randrange(3)
        return stage / 2, [stages[stage]] * 2, 0
    return progress, stages[half : half + 2], 2 * progress - half


def examples(vae: nn.Module, scenes: Scenes, texts: list[str], blend: Tensor, device: torch.device) -> Examples:
    latents = encoded(vae, scenes, device).unflatten(0, (len(blend), -1)) * CARD.latent_scale
    return Examples(latents, token_rows(texts).unflatten(0, (-1, 2)).to(device), blend.float().to(device))


def stills(vae: nn.Module, count: int, device: torch.device) -> Examples:
    scenes, chance = random_scenes(count, torch.Generator().manual_seed(2), dusk=0), random.Random(2)
    rows = zip(scenes.subject.tolist(), scenes.colour.tolist(), scenes.progress.tolist())
    progress, pairs, blend = zip(*(captioned_still(SUBJECTS[s], list(COLOURS)[c], p, chance) for s, c, p in rows))
    texts = [caption for pair in pairs for caption in pair]
    return examples(vae, replace(scenes, progress=torch.tensor(progress)), texts, torch.tensor(blend), device)


def ordinary_clips(vae: nn.Module, count: int, device: torch.device) -> Examples:
    clips, rng = [ordinary(seed, dusk=0) for seed in range(count)], np.random.default_rng(3)
    scenes = joined([clip.scenes(window_frames(LENGTH, FRAMES, rng, clip.cuts)) for clip in clips])
    return examples(vae, scenes, [clip.caption for clip in clips for _ in range(2)], torch.zeros(count), device)


def denoising_loss(unet: UNet, motion: MotionNetwork | None, words: Words, pool: Examples, batch: int) -> Tensor:
    rows = random_rows(pool.latents, batch)
    clean, (forward, dtype) = pool.latents[rows], working_precision(rows.device)
    pairs = words(words.roughened(pool.tokens[rows]).flatten(0, 1)).unflatten(0, (batch, 2))
    text = torch.lerp(pairs[:, 0], pairs[:, 1], pool.blend[rows].view(-1, 1, 1))
    draws = torch.rand(batch, device=rows.device) ** (CLIP_EMPHASIS if motion else STILL_EMPHASIS)
    noisy, steps, target = SCHEDULE.add_noise(clean, torch.randn_like(clean), draws)
    prediction = forward.unet(unet, motion, noisy.flatten(0, 1).to(dtype), steps, text.to(dtype), clean.shape[1])
    return (prediction.float() - target.flatten(0, 1)).square().mean()


def starting_as_identity(module: nn.Module) -> None:
    """Residual branches begin at zero, as in Stable Diffusion and AnimateDiff."""
    for name, parameter in module.named_parameters():
        if any(last in name for last in (".proj_out.", ".out_layers.3.", ".conv2.")):
            nn.init.zeros_(parameter)


def halved(tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    return {prefix + name: tensor.detach().to("cpu", torch.float16).contiguous() for name, tensor in tensors.items()}


def write_base(folder: Path, vae: nn.Module, words: Words, unet: UNet, motion: MotionNetwork) -> None:
    checkpoint = {
        **halved(vae.state_dict(), PREFIXES["vae"]),
        **halved(words.tensors(), PREFIXES["text_encoder"] + "text_model."),
        **halved(unet.state_dict(), PREFIXES["denoiser"]),
    }
    write_weights(folder / "checkpoint.safetensors", checkpoint, {})
    write_motion_module(folder / "motion_module.safetensors", halved(motion.state_dict()), CARD.objective)
    write_card(folder, CARD)


def train_base(folder: Path, budgets: Budgets, device: torch.device) -> None:
    """Write a model folder with no adapters."""
    torch.manual_seed(0)
    sizes = CARD.architecture
    vae, unet, motion = Autoencoder(sizes).to(device), UNet(sizes).to(device), MotionNetwork(sizes).to(device)
    for module in vae, unet, motion:
        starting_as_identity(module)

    train_autoencoder(vae, budgets.autoencoder, device)
    sample = random_scenes(
        min(2048, budgets.stills.steps * budgets.stills.batch), torch.Generator().manual_seed(4), 0.5
    )
    standardise(vae, encoded(vae, sample, device), LATENT_DEVIATION / CARD.latent_scale)

    budget = budgets.stills
    pool = stills(vae, min(MAX_STILLS, budget.steps * budget.batch), device)
    words = Words(sizes, pool.tokens.unique().cpu()).to(device)
    learners = [*unet.parameters(), *words.parameters()]
    optimise("stills", learners, lambda: denoising_loss(unet, None, words, pool, budget.batch), budget)
    unet.requires_grad_(False)
    words.requires_grad_(False)

    budget = budgets.motion
    pool = ordinary_clips(vae, min(MAX_CLIPS, budget.steps * budget.batch), device)
    optimise("motion", motion.parameters(), lambda: denoising_loss(unet, motion, words, pool, budget.batch), budget)
    write_base(folder, vae, words, unet, motion)
