"""Wan from an image: in training, each clip's own first frame is that image.

The trainer caches one tensor per clip, so what the model is told about the image travels in further channels:

    latents | mask and latents of the known frames | CLIP's features of them, flattened (Wan 2.1 only)
"""

from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, CLIPVisionModel

from ..errors import MagicTimeError
from .base import Part, Request
from .wan import Wan


class WanImageToVideo(Wan):
    @property
    def needs_end_image(self) -> bool:
        """Wan 2.1's first-and-last-frame model has positions for the features of two images."""
        return bool(self.config.get("pos_embed_seq_len"))

    @cached_property
    def image_parts(self) -> dict[str, Any]:
        if not self.config.get("image_dim"):
            return {}
        encoder = self.repository.network(CLIPVisionModel, "image_encoder", dtype=torch.float32)
        processor = self.repository.preprocessor(CLIPImageProcessorPil, "image_processor")
        return {"image_encoder": encoder.to(self.device), "image_processor": processor}

    @cached_property
    def feature_shape(self) -> torch.Size:
        config = self.repository.config("image_encoder/config.json", "image_size", "patch_size")
        tokens = (config["image_size"] // config["patch_size"]) ** 2 + 1
        return torch.Size([2 if self.needs_end_image else 1, tokens, self.config["image_dim"]])

    def unload(self, part: Part) -> None:
        super().unload(part)
        if part == "vae":
            vars(self).pop("image_parts", None)

    def pipeline(self, transformers: list[Any], from_image: bool, **parts: Any) -> Any:
        return super().pipeline(transformers, from_image, **self.image_parts)

    @torch.no_grad()
    def encode_video(self, pixels: Tensor) -> Tensor:
        latents = super().encode_video(pixels)
        frames, _, height, width = pixels.shape
        pipeline = self.pipeline([], from_image=True)
        known = pixels[[0, -1] if self.needs_end_image else [0]].to(self.device, torch.float32)
        last = known[1:] if self.needs_end_image and frames > 1 else None
        _, condition = pipeline.prepare_latents(
            known[:1], 1, len(latents), height, width, frames, torch.float32, self.device, None, latents, last
        )
        conditions = [condition[0]]
        if self.image_parts:
            pictures = ((known + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
            features = pipeline.encode_image([Image.fromarray(picture) for picture in pictures], self.device)
            conditions.append(as_channels(features, latents.shape[1:]))
        # A still that is given as its own first frame would teach adapter S nothing.
        return torch.cat([latents, torch.cat(conditions) * (frames > 1)])

    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        channels = self.config["out_channels"]
        noisy, timesteps, target = super().noised(latents[:, :channels], noise[:, :channels], level)
        return torch.cat([noisy, latents[:, channels:]], dim=1), timesteps, target

    def denoiser_inputs(self, noisy: Tensor) -> dict[str, Tensor]:
        channels = self.config["in_channels"]
        inputs = {"hidden_states": noisy[:, :channels]}
        if self.config.get("image_dim"):
            features = noisy[:, channels:].flatten(1)[:, : self.feature_shape.numel()]
            inputs["encoder_hidden_states_image"] = features.reshape(-1, *self.feature_shape[1:])
        return inputs

    def check_images(self, request: Request) -> None:
        if request.start_image is None:
            raise MagicTimeError(f"{self.repository.name} continues a picture. Give it one with --start-image.")
        if request.end_image is None and self.needs_end_image:
            raise MagicTimeError(f"{self.repository.name} joins two pictures. Give it the second with --end-image.")
        if request.end_image is not None and self.config.get("image_dim") and not self.needs_end_image:
            raise self.no_end_image()
        if request.end_image is not None and request.frames == 1:
            raise MagicTimeError("A clip of one frame cannot have both a start and an end image.")


def as_channels(values: Tensor, shape: torch.Size) -> Tensor:
    """Any tensor as [channels, *shape], filled up with zeros."""
    return nn.functional.pad(values.flatten(), (0, -values.numel() % shape.numel())).view(-1, *shape)
