"""Wan 2.1 and 2.2 from text: flow matching, with one transformer or two experts."""

from dataclasses import replace
from typing import Any, ClassVar

import diffusers
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import UMT5EncoderModel

from ..errors import MagicTimeError
from ..model.card import Defaults
from ..schedule import TRAINING_STEPS
from ..video.pictures import fit_frame
from ..weights.kinds import AdapterKind
from .base import Request
from .repository import Repository
from .transformer import VideoTransformer, run_pipeline, split_blocks

NEGATIVE = "still picture, overexposed, blurred, subtitles, worst quality, low quality"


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
    name = "wan"
    text_tokens = 512
    text_class = UMT5EncoderModel
    text_name = "umt5xxl"
    defaults = Defaults(width=832, height=480, frames=81, steps=50, cfg=5.0, negative=NEGATIVE, fps=16.0)
    renames: ClassVar = {
        "attn1.": "self_attn.",
        "attn2.": "cross_attn.",
        ".to_out.0": ".o",
        ".to_": ".",
        "add_k_proj": "k_img",
        "add_v_proj": "v_img",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
        "condition_embedder.": "",
        "time_embedder.linear_1": "time_embedding.0",
        "time_embedder.linear_2": "time_embedding.2",
        "text_embedder.linear_1": "text_embedding.0",
        "text_embedder.linear_2": "text_embedding.2",
        "image_embedder.ff.net.0.proj": "img_emb.proj.1",
        "image_embedder.ff.net.2": "img_emb.proj.3",
        "time_proj": "time_projection.1",
        "proj_out": "head.head",
    }

    def __init__(self, repository: Repository, device: torch.device, dtype: torch.dtype, split: float) -> None:
        super().__init__(repository, device, dtype)
        self.config = repository.config("transformer/config.json", "num_layers", "out_channels")
        self.blocks = split_blocks(self.config["num_layers"], split)
        self.shift = repository.config("scheduler/scheduler_config.json", "flow_shift")["flow_shift"]
        index = repository.config("model_index.json")
        self.boundary: float | None = index.get("boundary_ratio")
        # The 5B has a timestep for each token, which lets it hold the first frame still, and a VAE of ratio 16.
        self.token_timesteps: bool = index.get("expand_timesteps", False)
        if self.token_timesteps:
            self.size_step = 32
            self.defaults = replace(self.defaults, width=1280, height=704, frames=121, fps=24.0)

    def read_denoiser(self) -> nn.Module:
        def read(folder: str) -> nn.Module:
            return self.repository.network(diffusers.WanTransformer3DModel, folder, torch_dtype=self.dtype)

        if self.boundary is None:
            return read("transformer")
        return Experts(read("transformer"), read("transformer_2"), self.boundary * TRAINING_STEPS)

    def read_vae(self) -> nn.Module:
        return self.repository.network(diffusers.AutoencoderKLWan, "vae", torch_dtype=torch.float32)

    def transformers(self) -> list[Any]:
        return [self.denoiser] if self.boundary is None else [self.denoiser.high_noise, self.denoiser.low_noise]

    def copies(self, layer: nn.Module) -> list[nn.Module]:
        """Both experts carry the same adapter, so one file loads on either of ComfyUI's two models."""
        denoiser = vars(self).get("denoiser")
        if isinstance(denoiser, Experts) and layer in denoiser.twin:
            return [layer, denoiser.twin[layer]]
        return [layer]

    def target_pattern(self, kind: AdapterKind) -> str:
        return self.blocks[kind] + r"((self|cross)_attn\.[qkvo]|ffn\.[02])$"

    def latent_statistics(self) -> tuple[Tensor, Tensor]:
        config = self.vae.config
        statistics = torch.tensor([config.latents_mean, config.latents_std], device=self.device).view(2, -1, 1, 1, 1)
        return statistics[0], statistics[1]

    def noised(self, latents: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sigma = self.shift * level / (1 + (self.shift - 1) * level)  # spaced as the sampler spaces its steps
        noisy = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1, 1).to(latents.dtype))
        return noisy, sigma * TRAINING_STEPS, noise - latents

    def predict(self, noisy: Tensor, timesteps: Tensor, text: Tensor, temporal: bool = True) -> Tensor:
        inputs = self.denoiser_inputs(noisy.to(self.dtype))
        return self.denoiser(timestep=timesteps, encoder_hidden_states=text.to(self.dtype), **inputs)[0]

    def denoiser_inputs(self, noisy: Tensor) -> dict[str, Tensor]:
        return {"hidden_states": noisy}

    def check_images(self, request: Request) -> None:
        if not self.token_timesteps:
            super().check_images(request)
        elif request.end_image is not None:
            raise self.no_end_image()

    def no_end_image(self) -> MagicTimeError:
        return MagicTimeError(f"{self.repository.name} takes no end image. Use wan2.2-i2v-a14b or wan2.1-flf2v-14b.")

    def sample(self, request: Request, **arguments: Any) -> Tensor:
        for key, image in (("image", request.start_image), ("last_image", request.end_image)):
            if image is not None:  # the pipeline would squash it
                arguments[key] = Image.fromarray(fit_frame(image, request.width, request.height))
        pipeline = self.pipeline(self.transformers(), from_image=request.start_image is not None)
        return run_pipeline(pipeline, num_frames=request.frames, **arguments)

    def pipeline(self, transformers: list[Any], from_image: bool, **parts: Any) -> Any:
        kind = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
        scheduler = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=self.shift
        )
        return kind(
            tokenizer=None,
            text_encoder=None,
            vae=self.vae,
            scheduler=scheduler,
            boundary_ratio=self.boundary,
            expand_timesteps=self.token_timesteps,
            **dict(zip(("transformer", "transformer_2"), transformers)),
            **parts,
        )
