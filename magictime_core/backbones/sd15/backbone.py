"""The paper's backbone: Stable Diffusion 1.5 with AnimateDiff's motion modules."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from ...diffusion.progress import in_text
from ...diffusion.prompts import Segment
from ...diffusion.solvers import finite
from ...diffusion.stages import blend, stack_stages
from ...errors import MagicTimeError
from ...ops.dispatch import best_ops
from ...ops.weights import Layer, Weights
from ...util.devices import spare_memory
from ...weights.adapter import Adapter, layers_with_parameters, weighted_layers
from ...weights.adapter_files import read_adapter
from ...weights.checkpoint import read_checkpoint
from ...weights.fingerprint import fingerprint
from ...weights.kinds import AdapterKind
from ...weights.lora import read_lora
from ...weights.models import locate
from ...weights.motion_files import MotionModule, read_motion_module, require_no_temporal
from ...weights.vae import read_vae
from ..local import Conditioning, LocalBackbone, Part, PredictEach
from . import pictures, text
from .autoencoder import Autoencoder
from .forward import Forward
from .layers import group
from .motion import MotionNetwork
from .predictor import Predictor, activation_bytes, weights_version
from .unet import UNet

TEXT_PREFIX = "text_encoders.clip_l.transformer.text_model"


class SD15(LocalBackbone):
    cuda_graphs = True
    gradient_checkpointing = False
    kept: tuple[object, Predictor] | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        components = vars(self.components).copy()
        if components.pop("text_encoder"):
            raise MagicTimeError("--text-encoder is for the video transformers. SD1.5's is part of its checkpoint.")
        self.files = locate(self.spec.source, **components, kinds=())
        self.card = self.files.card

    @cached_property
    def motion_file(self) -> MotionModule:
        return read_motion_module(self.files.motion_module)

    def load(self, part: Part) -> nn.Module:
        sizes, path = self.card.architecture, (self.files.vae if part == "vae" else None) or self.files.checkpoint
        tensors = read_vae(path) if part == "vae" else read_checkpoint(path, part)
        with torch.device("meta"):
            module = {"denoiser": UNet, "vae": Autoencoder, "text_encoder": text.TextEncoder}[part](sizes)
        self.fill(module, {name.removeprefix("text_model."): value for name, value in tensors.items()}, str(path))
        if part != "denoiser":
            return module
        with torch.device("meta"):
            motion = MotionNetwork.shaped_for(self.motion_file.tensors, sizes)
        self.fill(motion, self.motion_file.tensors, self.motion_file.source)
        return group(diffusion_model=module, motion_module=motion)

    def fill(self, module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
        def placed(tensor: Tensor) -> Tensor:
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            return tensor.to(self.device).to(self.dtype, memory_format=layout, copy=tensor.is_cpu)

        wanted = {name: tensor.shape for name, tensor in module.state_dict().items()}
        for name in sorted(wanted.keys() | tensors.keys()):
            if name not in tensors or wanted.get(name) != tensors[name].shape:
                raise MagicTimeError(f"{source} does not fit the model {self.spec.name}: see its tensor {name}.")
        module.load_state_dict({name: placed(tensor) for name, tensor in tensors.items()}, assign=True)
        module.to(self.device)

    def unload(self, part: Part) -> None:
        super().unload(part)
        self.kept = None

    def hashes(self) -> dict[str, str]:
        files = {name: getattr(self.files, name) for name in ("checkpoint", "motion_module", "vae")}
        return {name: fingerprint(path) for name, path in files.items() if path}

    def read_adapter(
        self, path: Path, kind: AdapterKind, scale: float | None = None, has_temporal: bool | None = None
    ) -> Adapter:
        if kind == "temporal":
            require_no_temporal(self.motion_file, has_temporal)
        return read_adapter(path, kind, self.card.architecture, scale)

    def read_lora(self, path: Path) -> list[Adapter]:
        return read_lora(path, self.spec.family, self.layers("denoiser"), self.card.architecture)

    def layers(self, part: Part) -> dict[str, nn.Module]:
        return layers_with_parameters(getattr(self, part), TEXT_PREFIX if part == "text_encoder" else "")

    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        """As in the release: S on spatial attention, T on the motion modules, the text adapter on all of CLIP."""
        if kind == "text":
            return weighted_layers(self.text_encoder, TEXT_PREFIX)
        marks = (".attn1.", ".attn2.") if kind == "spatial" else ("motion_module.",)
        layers = weighted_layers(self.denoiser, "")
        return {name: layer for name, layer in layers.items() if any(mark in name for mark in marks)}

    @property
    def token_width(self) -> int:
        return self.card.architecture.text_width

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        return text.encode(self.text_encoder, [text.tokenize([(prompt, 1.0)])[0] for prompt in prompts])

    def encode_segments(self, segments: Sequence[Segment], cut: bool) -> tuple[Tensor, Tensor]:
        ids, weights = text.tokenize(segments, cut)
        return text.encode(self.text_encoder, [ids]), weights.flatten()

    def combine_stages(self, texts: Sequence[Tensor], points: Sequence[float], frames: int) -> dict[str, Tensor]:
        return {"text": blend(stack_stages(texts), points, frames)}

    def encode(self, pixels: Tensor) -> Tensor:
        return self.through_vae(pictures.encode, pixels).transpose(0, 1) * self.card.latent_scale

    def decode(self, latents: Tensor) -> Tensor:
        return self.through_vae(pictures.decode, latents.transpose(0, 1) / self.card.latent_scale).movedim(-1, 1)

    def through_vae(self, convert: Callable[[Forward, Layer, Tensor], Tensor], x: Tensor) -> Tensor:
        """Some checkpoints' VAEs overflow in half precision; those move to float32 for good."""
        dtype = next(self.vae.parameters()).dtype
        result = convert(Forward(best_ops(self.device, dtype), Weights(keep=True)), self.vae, x.to(self.device, dtype))
        if dtype != torch.float32 and not result.isfinite().all():
            self.vae.float()
            return self.through_vae(convert, x)
        return finite(result, "The VAE")

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Conditioning, temporal: bool = True) -> Tensor:
        net: Layer = self.denoiser
        forward = Forward(best_ops(self.device, self.dtype), gradient_checkpointing=self.gradient_checkpointing)
        latents = rearrange(noisy, "clip c f h w -> (clip f) c h w").to(self.dtype)
        motion = net.motion_module if temporal else None
        words = in_text(conditioning.text, conditioning.progress).to(self.dtype)
        prediction = forward.unet(net.diffusion_model, motion, latents, timesteps, words, noisy.shape[2])
        return rearrange(prediction, "(clip f) c h w -> clip c f h w", clip=len(noisy))

    def enable_gradient_checkpointing(self) -> None:
        self.gradient_checkpointing = True

    def predictor(self, keep: bool) -> Predictor:
        """The last clip's predictor serves again, unless the weights have changed since."""
        net: Layer = self.denoiser
        state = keep, weights_version(net)
        if self.kept is None or self.kept[0] != state:
            self.kept = state, Predictor(net.diffusion_model, net.motion_module, Weights(keep))
        return self.kept[1]

    def prediction_function(self, x: Tensor, count: int) -> PredictEach:
        """With memory to spare the conditions go in one batch, and share the layers before the text enters."""
        net: Layer = self.denoiser  # loaded before the spare memory is measured
        needed = activation_bytes(net.diffusion_model.model_channels, x.shape[1:], self.dtype) * count
        ample = spare_memory(self.device) > 1.5 * needed
        predictor = self.predictor(keep=ample)

        def predict_each(noisy: Tensor, timesteps: Tensor, conditions: Sequence[Conditioning]) -> Sequence[Tensor]:
            words = [in_text(each.text, each.progress) for each in conditions]
            latents, rows = noisy.transpose(0, 1).to(self.dtype), max(map(len, words))
            texts = text.stack_texts([each.expand(rows, -1, -1) for each in words]).to(self.dtype)
            batches = [texts] if ample else texts.split(1)
            passes = [predictor(latents, timesteps, each.flatten(0, 1), len(latents), len(each)) for each in batches]
            return torch.cat(passes).transpose(0, 1).split(len(latents), 1)

        return predict_each
