"""Our VAE decode on ComfyUI's VAE."""

import logging

import comfy.model_management
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ..backbones.sd15 import pictures
from ..backbones.sd15.forward import Forward
from ..backbones.spec import ModelSpec
from ..diffusion.solvers import finite
from ..errors import MagicTimeError
from ..ops.dispatch import best_ops
from ..weights.card import ModelCard
from .layers import HostWeights, alteration
from .models import card_of

log = logging.getLogger(__name__)


def as_image(pixels: Tensor) -> Tensor:
    """[frames, 3, height, width] in -1..1 as an IMAGE: [frames, height, width, 3] in 0..1."""
    return (pixels.movedim(1, -1) + 1) / 2


def as_pixels(image: Tensor) -> Tensor:
    return image.movedim(-1, 1).mul(2).sub_(1)


def check_vae(vae: VAE, model: ModelPatcher, spec: ModelSpec) -> None:
    """Another model's VAE would decode these latents to noise, and only after the whole run."""
    vae.throw_exception_if_invalid()
    network, width = vae.first_stage_model, card_of(model).architecture.vae_widths[0]
    other_size = type(network) is AutoencoderKL and network.decoder.conv_out.in_channels != width
    # Wan's and CogVideoX's have latents of one shape.
    found = vae.latent_channels, vae.spacial_compression_decode(), vae.latent_dim, "CogVideoX" in type(network).__name__
    wanted = spec.latent_channels, spec.spatial_ratio, 2 if spec.family == "sd15" else 3, spec.family == "cogvideox"
    if found != wanted or (other_size and card_of(model) == ModelCard()):
        raise MagicTimeError("This VAE belongs to another model. Use the one that comes with this model.")
    if other_size:
        log.warning(f"{spec.name} learned with a VAE of its own, so this one will give wrong colours and shapes.")


def decode(vae: VAE, latents: Tensor) -> Tensor:
    """An IMAGE. The tuned decode is for SD1.5."""
    if latents.ndim == 5:
        return finite(vae.decode(latents), "The VAE")[0]
    network = vae.first_stage_model
    obstacle = alteration(vae.patcher, network) if type(network) is AutoencoderKL else "the VAE is of another kind"
    if not obstacle:
        try:
            return tuned_decode(vae, latents)
        except Exception as error:
            comfy.model_management.raise_non_oom(error)
            obstacle = "memory ran out"  # the host can decode in tiles
    log.info("MagicTime: using ComfyUI's VAE decode, not the tuned one, because %s.", obstacle)
    return finite(vae.decode(latents), "The VAE")


def tuned_decode(vae: VAE, latents: Tensor) -> Tensor:
    one_frame = vae.memory_used_decode(latents.shape, vae.vae_dtype)
    comfy.model_management.load_models_gpu([vae.patcher], memory_required=one_frame)

    def decoded_in(dtype: torch.dtype) -> Tensor:
        forward = Forward(best_ops(vae.device, dtype), HostWeights(vae.device, dtype, keep=True))
        placed = latents.to(vae.device, dtype)
        with torch.cuda.device_of(placed):  # Triton launches on the current GPU, and the VAE may be on another
            return pictures.decode(forward, vae.first_stage_model, placed)

    frames = decoded_in(vae.vae_dtype)
    if vae.vae_dtype != torch.float32 and not frames.isfinite().all():
        log.info("MagicTime: the VAE overflowed in half precision; decoding again in float32.")
        frames = decoded_in(torch.float32)
    frames = finite(frames, "The VAE").to(vae.output_device).to(vae.vae_output_dtype())
    return vae.process_output(frames)
