"""What Open-Sora-Plan, CogVideoX and Wan share: diffusers' layout, a T5 encoder and a causal VAE."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from diffusers.hooks import apply_group_offloading
from torch import Tensor, nn
from transformers import AutoTokenizer, T5EncoderModel

from ..diffusion.prompts import Segment
from ..diffusion.solvers import finite
from ..diffusion.stages import relay
from ..errors import MagicTimeError
from ..ops.checkpointing import checkpointed
from ..util.devices import spare_memory
from ..weights.adapter import layers_with_parameters
from ..weights.kinds import AdapterKind
from ..weights.names import comfy_name
from .base import Images, Prompts
from .catalogue import repository_of
from .local import Conditioning, LocalBackbone, Part
from .repository import Repository

RESIDENT_SHARE = 0.6  # weights may take this much of a GPU; activations and the VAE need the rest


class VideoTransformer(LocalBackbone):
    denoiser: Any  # diffusers' and transformers' models are not typed
    text_encoder: Any
    vae: Any

    text_class: ClassVar[Any] = T5EncoderModel
    text_name: ClassVar[str] = "t5xxl"  # ComfyUI's name for the encoder
    reads_padding: ClassVar[bool] = False  # whether the model learned on the encoder's output for it, not on zeros
    config_file = "transformer/config.json"
    gradient_checkpointing = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if given := [name for name in ("style", "checkpoint", "motion_module") if getattr(self.components, name)]:
            raise MagicTimeError(f"--{given[0].replace('_', '-')} needs an SD1.5 model, which {self.spec.name} is not.")
        self.repository = repository_of(self.spec, self.components.text_encoder, self.components.vae)
        self.waiting: list[nn.Module] = []  # parts in main memory that have yet to be given their place

    def load(self, part: Part) -> nn.Module:
        network = {"denoiser": self.read_denoiser, "text_encoder": self.read_text_encoder, "vae": self.read_vae}[part]()
        if self.cpu_offload and part != "vae":
            self.waiting.append(network)
            return network
        return nn.Module.to(network, self.device)

    def unload(self, part: Part) -> None:
        self.waiting = [network for network in self.waiting if network is not vars(self).get(part)]
        super().unload(part)

    def condition(self, prompts: Prompts, images: Images, latent_frames: int) -> list[Conditioning]:
        """Adapters are in by now. The denoiser has first claim on the GPU, and diffusers offloads what does not fit."""
        room = RESIDENT_SHARE * spare_memory(self.device)
        for part in self.denoiser, self.text_encoder:
            if part in self.waiting:
                self.waiting.remove(part)
                size = sum(weight.nbytes for weight in part.parameters())
                if size < room:
                    nn.Module.to(part, self.device)
                    room -= size
                else:
                    for network in self.transformers() if part is self.denoiser else [part]:
                        apply_group_offloading(network, self.device, offload_type="leaf_level")
        return super().condition(prompts, images, latent_frames)

    def hashes(self) -> dict[str, str]:
        return self.repository.fingerprints(self.config_file)

    @abstractmethod
    def read_denoiser(self) -> nn.Module: ...

    @abstractmethod
    def read_vae(self) -> nn.Module: ...

    def read_text_encoder(self) -> nn.Module:
        repository, folder = self.text_source("text_encoder")
        return repository.network(self.text_class, folder, dtype=self.precision.text_encoder, dropout_rate=0.0)

    @cached_property
    def tokenizer(self) -> Any:
        repository, folder = self.text_source("tokenizer")
        return repository.preprocessor(AutoTokenizer, folder)

    def text_source(self, folder: str) -> tuple[Repository, str]:
        return self.repository, folder

    def transformers(self) -> list[Any]:
        """The diffusers models inside the denoiser."""
        return [self.denoiser]

    def enable_gradient_checkpointing(self) -> None:
        self.gradient_checkpointing = True  # the text encoder may not be loaded yet
        for transformer in self.transformers():
            transformer.enable_gradient_checkpointing(checkpointed)

    def layers(self, part: Part) -> dict[str, nn.Module]:
        if part == "text_encoder":
            return layers_with_parameters(self.text_encoder, f"text_encoders.{self.text_name}.transformer")
        found = layers_with_parameters(self.transformers()[0], "")
        return {comfy_name(self.spec.family, name): layer for name, layer in found.items()}

    def targets(self, kind: AdapterKind) -> dict[str, nn.Module]:
        layers = self.layers("text_encoder" if kind == "text" else "denoiser")
        pattern = re.compile(r"\.SelfAttention\." if kind == "text" else self.target_pattern(kind))
        return {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear) and pattern.search(name)}

    @abstractmethod
    def target_pattern(self, kind: AdapterKind) -> str:
        """A regular expression for the names of the layers that adapter S or T changes."""

    def split_blocks(self) -> dict[AdapterKind, str]:
        """Patterns for the blocks of T, which come first, and those of S (the paper's appendix A.4)."""
        count = self.repository.config(self.config_file, "num_layers")["num_layers"]
        first = round(count * self.split) if 0 < self.split < 1 else 0
        if not 0 < first < count:
            raise MagicTimeError(f"A split of {self.split} leaves adapter S or T none of the model's {count} layers.")
        temporal, spatial = ("|".join(map(str, blocks)) for blocks in (range(first), range(first, count)))
        return {"temporal": rf"\.blocks\.({temporal})\.", "spatial": rf"\.blocks\.({spatial})\."}

    @property
    def token_width(self) -> int:
        config = self.repository.config(self.config_file, "num_attention_heads", "attention_head_dim")
        return config["num_attention_heads"] * config["attention_head_dim"]

    @property
    def text_tokens(self) -> int:
        assert self.spec.text_tokens
        return self.spec.text_tokens

    def token_ids(self, text: str) -> list[int]:
        return self.tokenizer(" ".join(text.split()), add_special_tokens=False, verbose=False).input_ids

    def unread_tokens(self, prompt: str) -> int:
        return max(0, len(self.token_ids(prompt)) + 1 - self.text_tokens)

    def encode_text(self, prompts: Sequence[str]) -> Tensor:
        return self.encode_ids([self.token_ids(prompt) for prompt in prompts])

    def encode_segments(self, segments: Sequence[Segment], cut: bool) -> tuple[Tensor, Tensor]:
        tokens = [(token, weight) for text, weight in segments for token in self.token_ids(text)]
        weights = torch.tensor([weight for _, weight in tokens[: self.text_tokens - 1]])
        padded = nn.functional.pad(weights, (0, self.text_tokens - len(weights)), value=1.0)
        return self.encode_ids([[token for token, _ in tokens]]), padded

    def encode_ids(self, rows: Sequence[list[int]]) -> Tensor:
        """Padding that comes out as zeros need not pass through the encoder."""
        rows = [[*row[: self.text_tokens - 1], self.tokenizer.eos_token_id] for row in rows]
        length, pad = self.text_tokens if self.reads_padding else max(map(len, rows)), self.tokenizer.pad_token_id
        ids = torch.tensor([row + [pad] * (length - len(row)) for row in rows], device=self.device)
        if self.reads_padding:
            return self.run_text_encoder(ids, mask=None)
        mask = torch.tensor([[place < len(row) for place in range(length)] for row in rows], device=self.device).long()
        states = self.run_text_encoder(ids, mask) * mask[..., None]
        return nn.functional.pad(states, (0, 0, 0, self.text_tokens - length))

    def run_text_encoder(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        # transformers recomputes activations only in training mode. Dropout, its other effect, is zero.
        encoder = self.text_encoder
        if self.gradient_checkpointing and not encoder.training:
            enable = getattr(encoder, "activation_checkpointing_enable", None) or encoder.gradient_checkpointing_enable
            enable()  # its name changed within transformers 5
            encoder.train().disable_input_require_grads()
        return encoder(input_ids=ids, attention_mask=mask).last_hidden_state.to(self.dtype)

    def combine_stages(self, texts: Sequence[Tensor], points: Sequence[float], frames: int) -> dict[str, Tensor]:
        return dict(zip(("text", "text_bias"), relay(torch.cat(list(texts)), points, frames)))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        video = pixels.transpose(0, 1)[None].to(self.device, self.vae.dtype)
        mean, deviation = self.latent_statistics()
        return (self.vae.encode(video).latent_dist.mode()[0].float() - mean) / deviation

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        mean, deviation = self.latent_statistics()
        video = self.vae.decode((latents.float() * deviation + mean)[None].to(self.vae.dtype)).sample[0]
        return finite(video, "The VAE").transpose(0, 1)

    def latent_statistics(self) -> tuple[Tensor | float, Tensor | float]:
        """The mean and deviation of the VAE's latents."""
        return 0.0, 1 / self.vae.config.scaling_factor
