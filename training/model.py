"""The model that a run trains on, and the adapters that it starts from."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import torch

from magictime_core.backbones.catalogue import spec_of
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import LocalBackbone
from magictime_core.diffusion.prompts import TAGS, with_tags
from magictime_core.errors import MagicTimeError
from magictime_core.util.devices import choose_precision
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.bases import describe_base, public_name
from magictime_core.weights.comfy_folders import file_named
from magictime_core.weights.fingerprint import fingerprint
from magictime_core.weights.kinds import AdapterKind
from magictime_core.weights.models import folder_named
from magictime_core.weights.stack import starting_adapters
from magictime_core.weights.vae import locate_vae

from .cache import digest, stamp
from .config import Config
from .footage import Clip
from .record import CHECKPOINTS, SHARED


class Model:
    """A backbone, with the shape of the run's clips."""

    def __init__(self, config: Config, device: torch.device, version_1: bool = False) -> None:
        """A run that began in `version_1` goes on from the adapters that mini had then."""
        self.config, self.device, self.spec, self.version_1 = config, device, spec_of(config.model), version_1
        chosen = None if config.precision == "auto" else getattr(torch, config.precision)
        self.dtype = choose_precision(self.spec.family, device, chosen, training=True).denoiser
        self.autocast = config.autocast and can_autocast(device, self.dtype)
        self.size_step, defaults = self.spec.size_step, self.spec.defaults
        self.frames = config.frames or defaults.frames
        self.size = config.width or defaults.width, config.height or defaults.height
        self.spec.check_shape(self.frames, *self.size)
        if self.spec.expert_boundary and config.spatial.form == "output" and "spatial" in config.stages:
            raise MagicTimeError("This model's experts share one adapter, so spatial.form must be lora.")
        pictures = ["named pictures"] if self.spec.start_image == "required" else []  # older caches hold them otherwise
        self.identity = digest(
            config.model, config.style, stamp(local_weights(config)), self.dtype, *self.parts, *pictures
        )

    @cached_property
    def parts(self) -> list[str]:
        """Hashes of the files that make up the model, or replace some of it."""
        config = self.config
        if self.spec.family == "sd15":
            return [fingerprint(locate_vae(config.vae))] if config.vae else []
        if not (file_named(config.model) or config.text_encoder or config.vae):
            return []
        return list(self.backbone.hashes().values())

    @cached_property
    def base(self) -> dict[str, str]:
        """What `magictime generate` must load under the adapters."""
        config = self.config
        parts = config.vae, config.text_encoder
        return describe_base(config.model, config.style, config.checkpoint, config.start_from, *parts, self.version_1)

    @cached_property
    def sources(self) -> dict[str, str | None]:
        """The names and hashes of all the weights that the run starts from."""
        start = self.config.start_from
        path = (folder_named(start) or file_named(start)) if start and start != "mini" else None
        found = {"start_from": start and public_name(start), "start_from_hash": fingerprint(path) if path else None}
        if file_named(self.config.model):  # with the files that were found for it
            found["model_hash"] = digest(sorted(self.parts))
        return {key: (self.base | found).get(key) for key in SHARED}

    @cached_property
    def backbone(self) -> LocalBackbone:
        config = self.config
        return load_backbone(
            config.model,
            config.style,
            config.checkpoint,
            self.device,
            self.dtype,
            config.split,
            vae=config.vae,
            text_encoder=config.text_encoder,
        )

    @cached_property
    def start(self) -> dict[AdapterKind, Adapter]:
        """The adapters that the run starts from."""
        start = self.config.start_from
        return self.read_adapters(starting_adapters(start, self.config.model, self.version_1) if start else {})

    def read_adapters(self, paths: Mapping[AdapterKind, Path]) -> dict[AdapterKind, Adapter]:
        adapters = {kind: self.backbone.read_adapter(path, kind) for kind, path in paths.items()}
        for adapter in adapters.values():
            if adapter.backbone != self.spec.family:
                raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, not {self.spec.family}.")
        return adapters

    def cut_captions(self, clips: Iterable[Clip]) -> dict[str, str]:
        """For each clip whose caption the text encoder cannot read to its end, a line that says so."""
        config = self.config
        if self.spec.text_tokens is None:
            return {}
        tags = TAGS if any(config.stage(kind).tagged for kind in config.stages) else ""
        notes = {}
        for clip in clips:
            caption = clip.title if config.captions == "title" else clip.caption
            if unread := self.backbone.unread_tokens(with_tags(caption, tags if clip.timelapse else "")):
                notes[clip.name] = (
                    f"{self.spec.family} will not read the last {unread} tokens of its caption. Shorten it."
                )
        return notes


def can_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """A CPU without bfloat16 instructions would be slower for it."""
    return device.type == "cpu" and dtype == torch.float32 and torch.cpu._is_avx512_bf16_supported()


def local_weights(config: Config) -> list[Path]:
    folder = folder_named(config.model)
    files = [*folder.glob("*"), *folder.glob("*/*")] if folder else []
    weights = [file for file in files if file.suffix in (".safetensors", ".bin", ".pt")]
    own = [file for file in weights if "adapter" not in file.name and file.parent.name != CHECKPOINTS]
    return [*own, config.checkpoint] if config.checkpoint else own
