"""Open-Sora-Plan v1.0.0: spatial and temporal blocks in turn, predicting noise (the paper's appendix A.3)."""

from typing import Any, ClassVar

import diffusers
import torch
from diffusers.models.embeddings import get_1d_sincos_pos_embed_from_grid
from torch import Tensor, nn

from ..diffusion.progress import in_patches
from ..weights.kinds import AdapterKind
from .catalogue import OPEN_SORA_FOLDERS, open_sora_folder
from .causal_vae import CausalVAE
from .local import Conditioning
from .repository import Repository
from .transformer import VideoTransformer

T5 = Repository("DeepFloyd/t5-v1_1-xxl")  # the authors' repository has no text encoder of its own
FIRST_TRAINED_LENGTH = 5  # latent frames; longer models squeeze their temporal positions into about this range


class OpenSoraTransformer(diffusers.LatteTransformer3DModel):
    """Latte with Open-Sora-Plan's temporal positions."""

    _keys_to_ignore_on_load_unexpected: ClassVar = ["caption_projection.y_embedding"]

    def forward(self, hidden_states: Tensor, *inputs: Tensor, **options: Any) -> Any:
        squeeze = max(self.config.video_length // FIRST_TRAINED_LENGTH, 1)
        positions = torch.arange(hidden_states.shape[2], device=hidden_states.device) / squeeze
        width = self.proj_out.in_features
        self.temp_pos_embed = get_1d_sincos_pos_embed_from_grid(width, positions, output_type="pt").float()[None]
        return super().forward(hidden_states, *inputs, **options)


class OpenSoraPlan(VideoTransformer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.folder = open_sora_folder(self.repository) or OPEN_SORA_FOLDERS[0]
        self.config_file = f"{self.folder}/config.json"

    def read_denoiser(self) -> nn.Module:
        side = self.spec.defaults.width // self.spec.spatial_ratio  # its file has a pair, which Latte does not take
        return self.repository.network(OpenSoraTransformer, self.folder, torch_dtype=self.dtype, sample_size=side)

    def read_vae(self) -> nn.Module:
        return self.repository.network(CausalVAE, "vae", torch_dtype=self.precision.vae)

    def text_source(self, folder: str) -> tuple[Repository, str]:
        return (self.repository, folder) if self.repository.has_on_disk(folder) else (T5, "")

    def token_ids(self, text: str) -> list[int]:
        return super().token_ids(text.lower())

    def target_pattern(self, kind: AdapterKind) -> str:
        return r"\.temporal_transformer_blocks\." if kind == "temporal" else r"\.transformer_blocks\."

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Conditioning, temporal: bool = True) -> Tensor:
        text, frames = conditioning.text.to(self.dtype), noisy.shape[2]
        bias = text.eq(0).all(dim=-1).repeat_interleave(frames, dim=0).to(self.dtype) * -10000  # hides the padding
        if conditioning.text_bias is not None:
            bias = bias + conditioning.text_bias
        moving = temporal and frames > 1
        with in_patches([self.denoiser.pos_embed], conditioning.progress):
            output = self.denoiser(
                noisy.to(self.dtype), timesteps, text, bias[:, None], enable_temporal_attentions=moving
            )
        noise, _variance = output.sample.chunk(2, dim=1)
        return noise
