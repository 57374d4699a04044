"""Training mini's VAE."""

import torch
from torch import Tensor

from magictime_core.ops.weights import Layer

from .optimise import Budget, optimise, random_rows, working_precision
from .scenes import Scenes, drawn_in_batches, random_scenes

MAX_PICTURES = 32768
LATENT_NOISE = 0.2  # the decoder learns to forgive this much, which also keeps the latents simple to denoise


def picture_pool(count: int, device: torch.device) -> Tensor:
    """Scenes of every look, since a VAE is general. A few are turned and recoloured, to make it more so."""
    scenes = random_scenes(count, torch.Generator().manual_seed(1), dusk=0.7)
    pictures = torch.cat([batch.half() for batch in drawn_in_batches(scenes, device)])
    for some in pictures[: count // 20].split(8):
        recoloured = some[:, torch.randint(3, (3,))] * (0.3 + 0.7 * torch.rand(3, 1, 1).to(some))
        some.copy_(
            (recoloured + 0.3 * torch.randn(3, 1, 1).to(some)).clamp(-1, 1).rot90(int(torch.randint(4, ())), (2, 3))
        )
    return pictures


def train_autoencoder(vae: Layer, budget: Budget, device: torch.device) -> None:
    forward, dtype = working_precision(device)
    pool = picture_pool(min(MAX_PICTURES, budget.steps * budget.batch), device)

    def loss_of_batch() -> Tensor:
        pictures = pool[random_rows(pool, budget.batch)]
        latents = forward.encode(vae, pictures.to(dtype))[0].float()
        noise = LATENT_NOISE * torch.rand_like(latents[:, :1, :1, :1]) * torch.randn_like(latents)
        error = forward.decode(vae, (latents + noise).to(dtype)).float() - pictures
        edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        deviation, mean = torch.std_mean(latents, (0, 2, 3))
        scale = (mean.square() + (deviation - 1).square()).mean()
        return error.abs().mean() + 4 * error.square().mean() + edges + 0.02 * scale

    optimise("VAE", vae.parameters(), loss_of_batch, budget)


@torch.no_grad()
def encoded(vae: Layer, scenes: Scenes, device: torch.device) -> Tensor:
    forward, dtype = working_precision(device)
    return torch.cat([forward.encode(vae, batch.to(dtype))[0].float() for batch in drawn_in_batches(scenes, device)])


@torch.no_grad()
def standardise(vae: Layer, latents: Tensor, deviation: float) -> None:
    """Fold into the VAE what gives each channel of `latents` a mean of zero and this deviation."""
    spread, mean = torch.std_mean(latents, (0, 2, 3))
    gain, into, back = deviation / spread, vae.quant_conv, vae.post_quant_conv
    into.weight[:4] *= gain.view(4, 1, 1, 1)
    into.bias[:4] = (into.bias[:4] - mean) * gain
    into.weight[4:], into.bias[4:] = 0, -30  # no variance, for hosts that sample the latents
    back.bias += back.weight.flatten(1) @ mean
    back.weight /= gain.view(1, 4, 1, 1)
