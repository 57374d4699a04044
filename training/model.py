"""The model that a run trains on, and the adapters that it starts from."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path

import torch

from magictime_core import sampling
from magictime_core.backbones.base import Backbone
from magictime_core.backbones.catalogue import is_transformer
from magictime_core.backbones.loading import load_backbone
from magictime_core.devices import choose_precision
from magictime_core.errors import MagicTimeError
from magictime_core.model.motion import MAX_FRAMES
from magictime_core.prompts import TAGS, with_tags
from magictime_core.weights import release
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.adapter_files import find_adapters, read_base
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind
from magictime_core.weights.models import MINI, PUBLISHED_MODELS, card_of

from .cache import digest, stamp
from .config import Config
from .footage import Clip
from .record import CHECKPOINTS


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
        self.base = base_of(config)
        self.identity = digest(config.model, config.style, stamp(local_weights(config)), self.dtype)

    @cached_property
    def backbone(self) -> Backbone:
        config = self.config
        return load_backbone(config.model, config.style, config.checkpoint, self.device, self.dtype, config.split)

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


def folder_named(name: str) -> Path | None:
    folder = MINI if name == "mini" else Path(name).expanduser()
    return folder if name not in PUBLISHED_MODELS and folder.is_dir() else None


def lasting_name(name: str) -> str:
    """A name that still finds the model from another working folder."""
    folder = folder_named(name)
    return str(folder.resolve()) if folder and name != "mini" else name


def local_weights(config: Config) -> list[Path]:
    folder = folder_named(config.model)
    files = [*folder.glob("*"), *folder.glob("*/*")] if folder else []
    weights = [file for file in files if file.suffix in (".safetensors", ".bin", ".pt")]
    own = [file for file in weights if "adapter" not in file.name and file.parent.name != CHECKPOINTS]
    return [*own, config.checkpoint] if config.checkpoint else own


def base_of(config: Config) -> dict[str, str]:
    """What `magictime generate` must load under the adapters. With "keep", the model's own fill the kinds left out."""
    model = lasting_name(config.model)
    base = {
        "model": model,
        "style": config.style,
        "checkpoint": config.checkpoint and str(config.checkpoint.resolve()),
        "adapters": "keep" if config.start_from and lasting_name(config.start_from) == model else "none",
    }
    return {key: value for key, value in base.items() if value}


def adapter_files(source: str) -> dict[AdapterKind, Path]:
    """The adapters of `release`, `mini` or a folder, with those of its model that it was trained on top of."""
    if source == "release":
        return {kind: release.fetch(release.ADAPTERS[kind]) for kind in ADAPTER_KINDS}
    paths, base = find_adapters(folder_named(source) or Path(source)), base_under(source)
    if not paths:
        raise MagicTimeError(f"{source} holds no adapters to start from.")
    if base.get("adapters") == "keep" and base.get("model") not in (None, lasting_name(source)):
        return adapter_files(base["model"]) | paths
    return paths


def base_under(source: str) -> dict[str, str]:
    """What a folder's adapters say that they were trained on."""
    folder = folder_named(source)
    return read_base(find_adapters(folder).values()) if folder else {}
