"""Reading the authors' adapters and ours, and writing ours."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import MagicTimeError
from .adapter import Adapter, LoRA
from .card import Architecture
from .container import WeightFile, write_weights
from .kinds import TOKEN_KEY, AdapterKind
from .names import OWN_SUFFIXES, Role, layer_name, split_own_key, split_release_key
from .provenance import stated_scales, trained_on
from .recognise import open_as

LoRATensors = dict[Role, Tensor]

SD15 = Architecture()
MAX_PROMPTS = 24


def read_adapter(
    path: Path, kind: AdapterKind, architecture: Architecture = SD15, scale: float | None = None
) -> Adapter:
    """Read an adapter file or an ms-swift folder.

    `scale` is the number in `weight += scale · up · down` at strength 1; LoRA trainers call it alpha / rank. It is
    needed only where neither metadata nor a known name gives it, and may not contradict them.
    """
    file = open_as(path, kind)
    adapter = read_own(file, kind) if file.metadata else read_foreign(file, kind, architecture, scale)
    if scale is not None and not all(math.isclose(scale, each.scale, rel_tol=1e-6) for each in adapter.layers.values()):
        raise MagicTimeError(
            f"{path} has a known scale, which is not {scale:g}. "
            f"Leave --{kind}-scale unset; to weaken or strengthen an adapter, change its strength."
        )
    return adapter


def read_own(file: WeightFile, kind: AdapterKind) -> Adapter:
    layers, factor_shapes = {}, {key: shape for key, shape in file.shapes.items() if key != TOKEN_KEY}
    for name, parts in read_factors(replace(file, shapes=factor_shapes), split_own_key).items():
        if "alpha" not in parts:
            raise MagicTimeError(f"{file.path} is incomplete: {name} needs one alpha.")
        scale = parts["alpha"].item() / len(parts["down"])
        layers[name] = LoRA(parts["down"], parts["up"], scale, parts.get("bias"))
    prompts = tuple(filter(None, file.metadata.get("prompts", "").split("\n")))[:MAX_PROMPTS]
    return Adapter(kind, layers, **trained_on(file), source=str(file.path), progress=read_token(file), prompts=prompts)


def read_token(file: WeightFile) -> Tensor | None:
    if (shape := file.shapes.get(TOKEN_KEY)) is None:
        return None
    if len(shape) != 2 or shape[0] < 2:
        raise MagicTimeError(f"{file.path} is damaged: {TOKEN_KEY} is not a table.")
    return file.read([TOKEN_KEY])[TOKEN_KEY].to(torch.float32, copy=True)


def read_foreign(file: WeightFile, kind: AdapterKind, architecture: Architecture, scale: float | None) -> Adapter:
    factors = read_factors(file, split_release_key)
    scales = stated_scales(file.path, {module: len(parts["down"]) for module, parts in factors.items()})
    if scales is None:
        scales = dict.fromkeys(factors, answered_scale(file.path, kind, scale))
    layers = {}
    for module, parts in factors.items():
        name = layer_name(module, architecture)
        if name is None:
            raise MagicTimeError(f"{file.path} changes {module}, which this model does not have.")
        layers[name] = LoRA(parts["down"], parts["up"], scales[module])
    return Adapter(kind, layers, source=str(file.path))


def answered_scale(path: Path, kind: AdapterKind, scale: float | None) -> float:
    if scale is None:
        hint = (
            "The authors' adapter S needs 4, AnimateDiff's domain adapter 1."
            if kind == "spatial"
            else "Or keep it as adapter_model.bin beside its adapter_config.json, which gives lora_alpha / r."
        )
        raise MagicTimeError(f"{path} does not say what scale it was trained at. Set --{kind}-scale. {hint}")
    if not 0 < scale < math.inf:
        raise MagicTimeError(f"--{kind}-scale must be a positive number, not {scale:g}.")
    return scale


def read_factors(file: WeightFile, split: Callable[[str], tuple[str, Role] | None]) -> dict[str, LoRATensors]:
    layers = group_by_layer(file, split)
    for name, parts in layers.items():
        check_factors(file, name, parts)
    return layers


def group_by_layer(file: WeightFile, split: Callable[[str], tuple[str, Role] | None]) -> dict[str, LoRATensors]:
    """A file's tensors by layer and role. A key that `split` does not know is an error."""
    layers: dict[str, LoRATensors] = {}
    for key, tensor in file.read(file.shapes).items():
        place = split(key)
        if place is None or place[1] in layers.setdefault(place[0], {}):
            raise MagicTimeError(f"{file.path} has a key that matches no part of an adapter: {key}.")
        layers[place[0]][place[1]] = tensor.clone()  # Windows cannot replace a file while it is mapped
    if not layers:
        raise MagicTimeError(f"{file.path} changes no layer.")
    return layers


def check_factors(file: WeightFile, name: str, parts: LoRATensors) -> None:
    if "down" not in parts or "up" not in parts:
        raise MagicTimeError(f"{file.path} is incomplete: {name} lacks one of its two factors.")
    down, up, mid = parts["down"], parts["up"], parts.get("mid")
    if not (down.is_floating_point() and up.is_floating_point()):
        raise MagicTimeError(f"{file.path} is quantised: the factors of {name} are whole numbers.")
    if "alpha" in parts and parts["alpha"].numel() != 1:
        raise MagicTimeError(f"{file.path} is damaged: {name} needs one alpha.")
    paired = min(down.ndim, up.ndim) >= 2 and up.shape[1] == up[0].numel() == len(down)
    linked = paired and (mid is None or mid.shape[:2] == (len(down), len(down)))
    if not linked or ("bias" in parts and parts["bias"].shape != up.shape[:1]):
        raise MagicTimeError(f"{file.path} is damaged: the factors of {name} do not fit each other.")


def write_adapter(path: Path, adapter: Adapter) -> None:
    """Write our own format. It is an ordinary LoRA to ComfyUI, which scales each layer by alpha / rank."""
    tensors = {}
    for name, change in adapter.layers.items():
        parts: LoRATensors = {
            "down": change.down,
            "up": change.up,
            "alpha": torch.tensor(change.scale * len(change.down)),
        }
        if change.bias is not None:
            parts["bias"] = change.bias
        tensors.update({name + OWN_SUFFIXES[role]: tensor for role, tensor in parts.items()})
    scales = {change.scale for change in adapter.layers.values()}
    metadata = {
        "kind": adapter.kind,
        "backbone": adapter.backbone,
        "scale": f"{scales.pop():.8g}" if len(scales) == 1 else "per layer",
        "tags": adapter.tags,
        "base": json.dumps(adapter.base),
    }
    if adapter.prompts:
        metadata["prompts"] = "\n".join(" ".join(prompt.split()) for prompt in adapter.prompts)
    if adapter.progress is not None:  # without a token it stays version 1, which the first release reads too
        tensors[TOKEN_KEY], metadata["format_version"] = adapter.progress, "2"
    write_weights(path, tensors, metadata)
