"""Wan 2.1 and 2.2: flow matching, from text or pictures, with one transformer or two experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import diffusers
import torch
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, CLIPVisionModel, UMT5EncoderModel

from ..diffusion.progress import in_patches
from ..diffusion.schedules import TRAINING_STEPS
from ..util.devices import spare_memory
from ..weights.kinds import AdapterKind
from .base import Images, as_bytes
from .local import Conditioning, Part
from .transformer import VideoTransformer

VAE_BYTES_PER_PIXEL = 25_000  # the 5B's takes over 20 GiB at 1280x704. It works frame by frame, whatever the length.


class Experts(nn.Module):
    """Wan 2.2's two transformers of one shape. The first takes the timesteps from `boundary` up."""

    def __init__(self, high_noise: nn.Module, low_noise: nn.Module, boundary: float) -> None:
        super().__init__()
        self.high_noise, self.low_noise, self.boundary = high_noise, low_noise, boundary
        self.twin = dict(zip(high_noise.modules(), low_noise.modules()))

    def forward(self, timestep: Tensor, **inputs: Any) -> tuple[Tensor]:
        high = timestep >= self.boundary
        # Processes that share sharded weights must all run the same layers, whatever timesteps they drew.
        sharded = any(hasattr(weight, "device_mesh") for weight in self.parameters())
        if sharded or high.any() != high.all():
            first, second = (expert(timestep=timestep, **inputs)[0] for expert in (self.high_noise, self.low_noise))
            return (torch.where(high.view(-1, 1, 1, 1, 1), first, second),)
        return (self.high_noise if high[0] else self.low_noise)(timestep=timestep, **inputs)


class Wan(VideoTransformer):
    text_class = UMT5EncoderModel
    text_name = "umt5xxl"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks = self.split_blocks()

    def read_denoiser(self) -> nn.Module:
        def read(folder: str) -> nn.Module:
            return self.repository.network(diffusers.WanTransformer3DModel, folder, torch_dtype=self.dtype)

        if (boundary := self.spec.expert_boundary) is None:
            return read("transformer")
        return Experts(read("transformer"), read("transformer_2"), boundary * TRAINING_STEPS)

    def read_vae(self) -> nn.Module:
        return self.repository.network(diffusers.AutoencoderKLWan, "vae", torch_dtype=self.precision.vae)

    @cached_property
    def clip_vision(self) -> tuple[Any, Any] | None:
        """Wan 2.1 also sees its pictures through CLIP."""
        if not self.repository.config(self.config_file).get("image_dim"):
            return None
        encoder = self.repository.network(CLIPVisionModel, "image_encoder", dtype=torch.float32)
        return self.repository.preprocessor(CLIPImageProcessorPil, "image_processor"), encoder.to(self.device)

    def unload(self, part: Part) -> None:
        super().unload(part)
        if part == "vae":
            vars(self).pop("clip_vision", None)

    def transformers(self) -> list[Any]:
        denoiser = self.denoiser
        return [denoiser.high_noise, denoiser.low_noise] if isinstance(denoiser, Experts) else [denoiser]

    def copies(self, layer: nn.Module) -> list[nn.Module]:
        """Both experts carry the same adapter, so one file loads on either of ComfyUI's two models."""
        denoiser = vars(self).get("denoiser")
        return [layer, denoiser.twin[layer]] if isinstance(denoiser, Experts) and layer in denoiser.twin else [layer]

    def target_pattern(self, kind: AdapterKind) -> str:
        return self.blocks[kind] + r"((self|cross)_attn\.[qkvo]|ffn\.[02])$"

    def latent_statistics(self) -> tuple[Tensor, Tensor]:
        config = self.vae.config
        statistics = torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, -1, 1, 1, 1)
        return statistics[0], statistics[1]

    def encode(self, pixels: Tensor) -> Tensor:
        self.tile_if_needed(pixels[0, 0].numel())
        return super().encode(pixels)

    def decode(self, latents: Tensor) -> Tensor:
        self.tile_if_needed(latents[0, 0].numel() * self.spec.spatial_ratio**2)
        return super().decode(latents)

    def tile_if_needed(self, pixels: int) -> None:
        self.vae.use_tiling = pixels * VAE_BYTES_PER_PIXEL > spare_memory(self.device)

    @torch.no_grad()
    def encode_images(self, start: Tensor, end: Tensor | None, frames: int) -> Images:
        images = super().encode_images(start, end, frames)
        if self.clip_vision:
            processor, encoder = self.clip_vision
            pictures = as_bytes(torch.stack([start] if end is None else [start, end])).movedim(1, -1).cpu().numpy()
            inputs = processor(images=list(pictures), return_tensors="pt").to(self.device)
            images["image_features"] = encoder(**inputs, output_hidden_states=True).hidden_states[-2][None]
        return images

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Conditioning, temporal: bool = True) -> Tensor:
        inputs = {"encoder_hidden_states": conditioning.text}
        if conditioning.first_frame is not None:  # each token has a timestep of its own, and that frame's are 0
            noisy = torch.cat([conditioning.first_frame, noisy[:, :, 1:]], 2)
            later = torch.arange(noisy.shape[2], device=self.device) > 0
            timesteps = (timesteps[:, None] * later).repeat_interleave(tokens_per_frame(noisy), 1)
        if conditioning.image_latents is not None:
            noisy = torch.cat([noisy, conditioning.image_latents], 1)
        if conditioning.image_features is not None:
            inputs["encoder_hidden_states_image"] = conditioning.image_features.flatten(0, 1)
        inputs = {name: tensor.to(self.dtype) for name, tensor in inputs.items()}
        told = in_patches([each.patch_embedding for each in self.transformers()], conditioning.progress)
        with told, self.biased(conditioning.text_bias, tokens_per_frame(noisy)):
            return self.denoiser(hidden_states=noisy.to(self.dtype), timestep=timesteps, **inputs)[0]

    @contextmanager
    def biased(self, bias: Tensor | None, tokens: int) -> Iterator[None]:
        """Diffusers' cross-attention takes a mask as its third argument, but its blocks pass none."""
        with ExitStack() as hooks:
            if bias is not None:
                mask = bias.repeat_interleave(tokens, 0).to(self.dtype)[None, None]
                for block in (block for transformer in self.transformers() for block in transformer.blocks):
                    hooks.enter_context(block.attn2.register_forward_pre_hook(lambda _, given: (*given[:2], mask)))
            yield


def tokens_per_frame(latents: Tensor) -> int:
    return latents.shape[-2] * latents.shape[-1] // 4  # patches are 2 by 2
