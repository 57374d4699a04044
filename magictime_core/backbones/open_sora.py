"""Open-Sora-Plan v1.0.0: spatial and temporal blocks in turn, predicting noise (the paper's appendix A.3)."""

from typing import Any, ClassVar

import diffusers
import torch
from diffusers.models.embeddings import get_1d_sincos_pos_embed_from_grid
from torch import Tensor, nn

from ..model.card import Defaults
from ..weights.kinds import AdapterKind
from .base import Request
from .causal_vae import CausalVAE
from .repository import Repository
from .transformer import VideoTransformer, run_pipeline, timesteps_at

T5 = Repository("DeepFloyd/t5-v1_1-xxl")  # the authors' repository has no text encoder of its own
FIRST_TRAINED_LENGTH = 5  # latent frames; longer models squeeze their temporal positions into about this range


class OpenSoraTransformer(diffusers.LatteTransformer3DModel):
    """Latte with Open-Sora-Plan's temporal positions. It ignores text tokens that are all zero: the padding."""

    _keys_to_ignore_on_load_unexpected: ClassVar = ["caption_projection.y_embedding"]

    def forward(self, hidden_states: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **options: Any) -> Any:
        frames = hidden_states.shape[2]
        squeeze = max(self.config.video_length // FIRST_TRAINED_LENGTH, 1)
        positions = torch.arange(frames, device=hidden_states.device) / squeeze
        width = self.proj_out.in_features
        self.temp_pos_embed = get_1d_sincos_pos_embed_from_grid(width, positions, output_type="pt").float()[None]
        padding = encoder_hidden_states.eq(0).all(dim=-1).repeat_interleave(frames, dim=0)
        bias = padding[:, None].to(hidden_states.dtype) * -10000
        return super().forward(hidden_states, timestep, encoder_hidden_states, bias, **options)


class OpenSoraPlan(VideoTransformer):
    name = "open-sora-plan"
    text_tokens = 300

    def __init__(self, repository: Repository, device: torch.device, dtype: torch.dtype, version: str) -> None:
        super().__init__(repository, device, dtype)
        self.version = version
        config = repository.config(f"{version}/config.json", "sample_size", "video_length")
        self.latent_side = config["sample_size"][0]
        self.max_frames = (config["video_length"] - 1) * self.frame_step + 1
        side = self.latent_side * 8
        self.defaults = Defaults(side, side, self.max_frames, steps=100, cfg=7.5, negative="", fps=24.0)
        self.scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")

    def read_denoiser(self) -> nn.Module:
        return self.repository.network(
            OpenSoraTransformer, self.version, torch_dtype=self.dtype, sample_size=self.latent_side
        )

    def read_vae(self) -> nn.Module:
        return self.repository.network(CausalVAE, "vae", torch_dtype=self.dtype)

    def text_source(self, folder: str) -> tuple[Repository, str]:
        return (self.repository, folder) if self.repository.has_on_disk(folder) else (T5, "")

    def cleaned(self, prompt: str) -> str:
        return super().cleaned(prompt).lower()

    def target_pattern(self, kind: AdapterKind) -> str:
        return r"\.temporal_transformer_blocks\." if kind == "temporal" else r"\.transformer_blocks\."

    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        timesteps = timesteps_at(level)
        return self.scheduler.add_noise(latents, noise, timesteps), timesteps, noise

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Tensor, temporal: bool = True) -> Tensor:
        output = self.denoiser(
            noisy.to(self.dtype), timesteps, text.to(self.dtype), enable_temporal_attentions=temporal
        )
        noise, _variance = output.sample.chunk(2, dim=1)
        return noise

    def sample(self, request: Request, **arguments: Any) -> Tensor:
        pipeline = diffusers.LattePipeline(
            tokenizer=None, text_encoder=None, vae=None, transformer=self.denoiser, scheduler=self.scheduler
        )
        length = (request.frames - 1) // self.frame_step + 1
        return run_pipeline(pipeline, video_length=length, enable_temporal_attentions=length > 1, **arguments)
