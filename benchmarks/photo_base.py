"""A small base for photographs: mini's networks, moved to the latents of a real VAE. It never sees anything change."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.backbones.sd15.backbone import SD15
from magictime_core.ops.weights import Layer
from magictime_core.weights.checkpoint import PREFIXES
from magictime_core.weights.container import write_weights
from magictime_core.weights.kinds import CHECKPOINT_FILE, MOTION_FILE
from magictime_core.weights.models import write_card
from magictime_core.weights.motion_files import write_motion_module
from training.mini.autoencoder import standardise
from training.mini.base import CLIP_EMPHASIS, LATENT_DEVIATION, SCHEDULE, STILL_EMPHASIS, halved
from training.mini.optimise import Budget, optimise, random_rows
from training.mini.words import CAPTION_DROPOUT
from training.model import can_autocast


def autocast(backbone: SD15) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, can_autocast(backbone.device, backbone.dtype))


@torch.no_grad()
def standardised_latents(backbone: SD15, photos: np.ndarray) -> Tensor:
    """[photos, 4, height, width], with the mean and deviation that mini's UNet knows. The VAE is rescaled to match."""
    pixels = torch.from_numpy(photos).permute(0, 3, 1, 2) / 127.5 - 1
    with autocast(backbone):
        latents = backbone.encode(pixels).transpose(0, 1).float()
    scale = backbone.card.latent_scale
    standardise(backbone.vae, latents / scale, LATENT_DEVIATION / scale)
    deviation, mean = torch.std_mean(latents, (0, 2, 3), keepdim=True)
    return (latents - mean) / deviation * LATENT_DEVIATION


def held_still_loss(backbone: SD15, latents: Tensor, texts: Tensor, batch: int, frames: int) -> Tensor:
    """On photos that are each held for `frames`. `texts` are the caption's embedding and the empty prompt's."""
    clean = latents[random_rows(latents, batch), :, None].repeat(1, 1, frames, 1, 1)
    dropped, draws = torch.rand(2, batch, device=latents.device)
    levels = draws ** (CLIP_EMPHASIS if frames > 1 else STILL_EMPHASIS)
    noisy, timesteps, target = SCHEDULE.add_noise(clean, torch.randn_like(clean), levels)
    conditioning = Conditioning(texts[(dropped < CAPTION_DROPOUT).long()])
    with autocast(backbone):
        prediction = backbone.predict(noisy, timesteps, conditioning, temporal=frames > 1)
    return F.mse_loss(prediction.float(), target)


def train_photo_base(
    folder: Path, photos: np.ndarray, caption: str, vae: str, frames: int, stills: Budget, motion: Budget
) -> None:
    """Write a model folder with no adapters, for clips of `frames` at the size of the photos."""
    torch.manual_seed(0)
    backbone = load_backbone("mini", dtype=torch.float32, vae=vae)
    assert isinstance(backbone, SD15)
    latents, texts = standardised_latents(backbone, photos), backbone.encode_text([caption, ""])
    net: Layer = backbone.denoiser

    def train(name: str, part: Layer, budget: Budget, length: int) -> None:
        parameters = part.requires_grad_().parameters()
        optimise(name, parameters, lambda: held_still_loss(backbone, latents, texts, budget.batch, length), budget)
        part.requires_grad_(False)

    train("stills", net.diffusion_model, stills, 1)
    train("motion", net.motion_module, motion, frames)

    checkpoint = {
        **halved(backbone.vae.state_dict(), PREFIXES["vae"]),
        **halved(backbone.text_encoder.state_dict(), PREFIXES["text_encoder"] + "text_model."),
        **halved(net.diffusion_model.state_dict(), PREFIXES["denoiser"]),
    }
    card, (height, width) = backbone.card, photos.shape[1:3]
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / CHECKPOINT_FILE, checkpoint, {})
    write_motion_module(folder / MOTION_FILE, halved(net.motion_module.state_dict()), card.objective)
    write_card(folder, replace(card, defaults=replace(card.defaults, width=width, height=height, frames=frames)))
