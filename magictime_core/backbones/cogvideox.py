"""CogVideoX 2B and 5B: one attention over space, time and text."""

from typing import Any

import diffusers
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor, nn

from ..diffusion.progress import in_patches
from ..weights.kinds import AdapterKind
from .local import Conditioning
from .transformer import VideoTransformer


class CogVideoX(VideoTransformer):
    reads_padding = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks = self.split_blocks()

    def read_denoiser(self) -> nn.Module:
        return self.repository.network(diffusers.CogVideoXTransformer3DModel, "transformer", torch_dtype=self.dtype)

    def read_vae(self) -> nn.Module:
        vae = self.repository.network(diffusers.AutoencoderKLCogVideoX, "vae", torch_dtype=self.precision.vae)
        vae.enable_tiling()
        return vae

    def target_pattern(self, kind: AdapterKind) -> str:
        return self.blocks[kind] + "(q|k|v|attn_out|ff_proj|ff_out)$"

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Conditioning, temporal: bool = True) -> Tensor:
        with in_patches([self.denoiser.patch_embed], conditioning.progress):
            return self.denoiser(
                hidden_states=noisy.transpose(1, 2).to(self.dtype),
                encoder_hidden_states=conditioning.text.to(self.dtype),
                timestep=timesteps,
                image_rotary_emb=self.rotary_positions(*noisy.shape[2:]),
            ).sample.transpose(1, 2)

    def rotary_positions(self, frames: int, height: int, width: int) -> tuple[Tensor, Tensor] | None:
        """The 5B takes its positions from the caller; the 2B adds its own."""
        config = self.denoiser.config
        if not config.use_rotary_positional_embeddings:
            return None
        patch = config.patch_size
        grid = (height // patch, width // patch)
        region = get_resize_crop_region_for_grid(grid, config.sample_width // patch, config.sample_height // patch)
        return get_3d_rotary_pos_embed(config.attention_head_dim, region, grid, frames, device=self.device)
