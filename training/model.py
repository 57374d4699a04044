"""The model that a run trains on, and the adapters that it starts from."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from magictime_core import sampling
from magictime_core.backbones.base import Backbone
from magictime_core.backbones.catalogue import is_transformer
from magictime_core.backbones.loading import load_backbone
from magictime_core.devices import choose_precision
from magictime_core.errors import MagicTimeError
from magictime_core.model.motion import MAX_FRAMES
from magictime_core.prompts import TAGS, with_tags
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.bases import describe_base, public_name
from magictime_core.weights.fingerprint import fingerprint
from magictime_core.weights.kinds import AdapterKind
from magictime_core.weights.models import PUBLISHED_MODELS, card_of, folder_named
from magictime_core.weights.vae import locate_vae

from .cache import digest, stamp
from .config import Config
from .footage import Clip
from .record import CHECKPOINTS, SHARED


class Model:
    """A backbone, with the shape of the run's clips."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.dtype = precision_of(config, device)
        if config.model in PUBLISHED_MODELS:  # opening these downloads them, which should wait until all is checked
            defaults, self.size_step = card_of(config.model).defaults, sampling.SIDE_STEP
            check_shape: Callable[[int, int, int], None] = partial(sampling.check_shape, max_frames=MAX_FRAMES)
        else:
            defaults, self.size_step, check_shape = (
                self.backbone.defaults,
                self.backbone.size_step,
                self.backbone.check_shape,
            )
        self.frames = config.frames or defaults.frames
        self.size = config.width or defaults.width, config.height or defaults.height
        check_shape(self.frames, *self.size)
        vae = [fingerprint(locate_vae(config.vae))] if config.vae else []
        self.identity = digest(config.model, config.style, stamp(local_weights(config)), self.dtype, *vae)

    @cached_property
    def base(self) -> dict[str, str]:
        """What `magictime generate` must load under the adapters."""
        config = self.config
        return describe_base(config.model, config.style, config.checkpoint, config.start_from, config.vae)

    @cached_property
    def sources(self) -> dict[str, str | None]:
        """The names and hashes of all the weights that the run starts from."""
        start = self.config.start_from
        folder = folder_named(start) if start and start != "mini" else None
        found = {"start_from": start and public_name(start), "start_from_hash": fingerprint(folder) if folder else None}
        return {key: (self.base | found).get(key) for key in SHARED}

    @cached_property
    def backbone(self) -> Backbone:
        config = self.config
        options: dict[str, Any] = {"vae": config.vae} if config.vae else {}
        return load_backbone(
            config.model, config.style, config.checkpoint, self.device, self.dtype, config.split, **options
        )

    def read_adapters(self, paths: Mapping[AdapterKind, Path]) -> dict[AdapterKind, Adapter]:
        adapters = {kind: self.backbone.read_adapter(path, kind) for kind, path in paths.items()}
        for adapter in adapters.values():
            if adapter.backbone != self.backbone.name:
                raise MagicTimeError(f"{adapter.source} was trained on {adapter.backbone}, not {self.backbone.name}.")
        return adapters

    def cut_captions(self, clips: Iterable[Clip]) -> dict[str, str]:
        """For each clip whose caption the text encoder cannot read to its end, a line that says so."""
        config = self.config
        if config.model in PUBLISHED_MODELS:  # they read any length
            return {}
        tags = TAGS if any(config.stage(kind).tagged for kind in config.stages) else ""
        notes = {}
        for clip in clips:
            caption = clip.title if config.captions == "title" else clip.caption
            if unread := self.backbone.unread_tokens(with_tags(caption, tags if clip.timelapse else "")):
                notes[clip.name] = (
                    f"{self.backbone.name} will not read the last {unread} tokens of its caption. Shorten it."
                )
        return notes


def precision_of(config: Config, device: torch.device) -> torch.dtype:
    chosen = None if config.precision == "auto" else getattr(torch, config.precision)
    family = "transformer" if is_transformer(config.model) else "sd15"
    return choose_precision(family, device, chosen, training=True).denoiser


def local_weights(config: Config) -> list[Path]:
    folder = folder_named(config.model)
    files = [*folder.glob("*"), *folder.glob("*/*")] if folder else []
    weights = [file for file in files if file.suffix in (".safetensors", ".bin", ".pt")]
    own = [file for file in weights if "adapter" not in file.name and file.parent.name != CHECKPOINTS]
    return [*own, config.checkpoint] if config.checkpoint else own
