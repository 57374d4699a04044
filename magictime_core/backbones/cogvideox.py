"""CogVideoX 2B and 5B: attention over space, time and text at once; v-prediction with zero terminal SNR."""

from collections.abc import Sequence
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import CogVideoXPipeline, get_resize_crop_region_for_grid
from torch import Tensor, nn

from ..errors import MagicTimeError
from ..model.card import Defaults
from ..weights.kinds import AdapterKind
from .base import Request
from .repository import Repository
from .transformer import VideoTransformer, run_pipeline, split_blocks, timesteps_at


class CogVideoX(VideoTransformer):
    name = "cogvideox"
    text_tokens = 226
    frame_step = 8  # an even number of latent frames decodes to three frames too many
    defaults = Defaults(width=720, height=480, frames=49, steps=50, cfg=6.0, negative="", fps=8.0)
    renames: ClassVar = {
        "transformer_blocks.": "blocks.",
        "attn1.to_out.0": "attn_out",
        "attn1.": "",
        ".to_": ".",
        "ff.net.0.proj": "ff_proj",
        "ff.net.2": "ff_out",
        "time_embedding.": "time_embedding_",
    }

    def __init__(self, repository: Repository, device: torch.device, dtype: torch.dtype, split: float) -> None:
        super().__init__(repository, device, dtype)
        config = repository.config("transformer/config.json", "num_layers")
        if config.get("patch_size_t"):
            raise MagicTimeError(f"{repository.name} is CogVideoX 1.5. Only cogvideox-2b and cogvideox-5b work here.")
        self.blocks = split_blocks(config["num_layers"], split)
        schedule = repository.config("scheduler/scheduler_config.json")
        self.scheduler = diffusers.CogVideoXDDIMScheduler.from_config(schedule)
        self.scheduler.alphas_cumprod = self.scheduler.alphas_cumprod.float()  # Apple's GPUs have no float64

    def read_denoiser(self) -> nn.Module:
        return self.repository.network(diffusers.CogVideoXTransformer3DModel, "transformer", torch_dtype=self.dtype)

    def read_vae(self) -> nn.Module:
        vae = self.repository.network(diffusers.AutoencoderKLCogVideoX, "vae", torch_dtype=self.dtype)
        vae.enable_tiling()
        return vae

    def target_pattern(self, kind: AdapterKind) -> str:
        return self.blocks[kind] + "(q|k|v|attn_out|ff_proj|ff_out)$"

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        """This model was trained to attend to the padding too."""
        return self.run_text_encoder(self.tokenize(prompts, padding="max_length").input_ids, mask=None)

    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        timesteps = timesteps_at(level)
        noisy = self.scheduler.add_noise(latents, noise, timesteps)
        return noisy, timesteps, self.scheduler.get_velocity(latents, noise, timesteps)

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Tensor, temporal: bool = True) -> Tensor:
        return self.denoiser(
            hidden_states=noisy.transpose(1, 2).to(self.dtype),
            encoder_hidden_states=text.to(self.dtype),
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

    def sample(self, request: Request, **arguments: Any) -> Tensor:
        pipeline = CogVideoXPipeline(
            tokenizer=None, text_encoder=None, vae=None, transformer=self.denoiser, scheduler=self.scheduler
        )
        return run_pipeline(pipeline, num_frames=request.frames, **arguments).transpose(0, 1)
