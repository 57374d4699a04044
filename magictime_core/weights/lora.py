"""Ordinary LoRAs, as other trainers write them: styles, camera moves and few-step distillations."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from ..errors import MagicTimeError
from .adapter import Adapter, LoRA
from .adapter_files import SD15, LoRATensors, check_factors, group_by_layer
from .card import Architecture
from .container import WeightFile, open_weights
from .kinds import AdapterKind
from .names import DIFFERENCES, TEXT_ENCODERS, lora_layer_name, split_lora_key
from .provenance import scales_from, stated_scales
from .recognise import FAMILIES, identify, lora_family, open_as, weights_in

DIFFUSERS_CONFIG = "lora_adapter_metadata"
# Parts that only some models of a family have, and whose LoRAs people use on the others too.
OPTIONAL_PARTS = {
    "the middle block of AnimateDiff v2's motion module": ("motion_module.mid_block.",),
    "the layers with which Wan 2.1 reads a picture": ("k_img", "v_img", ".img_emb."),
}

log = logging.getLogger(__name__)


def read_lora(path: Path, backbone: str, layers: Collection[str], architecture: Architecture = SD15) -> list[Adapter]:
    """A LoRA as one adapter for each network that it changes. `layers` has the names of the denoiser's layers.

    The denoiser's adapter is of the kind "spatial" even where it changes the motion module, as it is no adapter T.
    """
    file = open_lora(path, backbone)
    modules = group_by_layer(file, split_lora_key)
    pairs = {module: parts for module, parts in modules.items() if parts.keys() - set(DIFFERENCES)}
    for module, parts in pairs.items():
        check_factors(file, module, parts)
    scales = scales_of(file, pairs)
    names = our_names(file, modules, backbone, architecture)
    names = without_optional_parts(file, names, layers)
    adapters: dict[AdapterKind, Adapter] = {}
    for module, name in names.items():
        kind: AdapterKind = "text" if name.startswith(TEXT_ENCODERS) else "spatial"
        adapter, parts = adapters.setdefault(kind, Adapter(kind, {}, backbone, source=str(file.path))), modules[module]
        if module in pairs:
            adapter.layers[name] = LoRA(down_factor(parts), parts["up"], scales[module])
        for role in parts.keys() & set(DIFFERENCES):
            # A modulation table is a parameter of its block, which some files name as if it were a layer.
            parameter = name if name.endswith(".modulation") else f"{name}.{role}"
            adapter.differences[parameter] = parts[role]
    return list(adapters.values())


def open_lora(path: Path, backbone: str) -> WeightFile:
    file = open_weights(weights_in(path))
    # An ordinary LoRA can look like adapter S or the text adapter, so those pass. Our own files and adapter T do
    # not: as LoRAs they would lose their tags and base, and the check against applying T twice.
    if file.metadata or identify(file).kind not in ("spatial", "text"):
        open_as(path, "lora")
    if (family := lora_family(file.shapes)) not in (None, backbone) and backbone in FAMILIES:
        raise MagicTimeError(f"{path} is a LoRA for {FAMILIES[family]}, but this model is {FAMILIES[backbone]}.")
    return file


def our_names(file: WeightFile, modules: Collection[str], backbone: str, sizes: Architecture) -> dict[str, str]:
    modules_by_name: dict[str, str] = {}
    for module in modules:
        name = lora_layer_name(module, backbone, sizes)
        if name is None:
            raise MagicTimeError(f"{file.path} changes {module}, which this model does not have.")
        if (other := modules_by_name.setdefault(name, module)) != module:
            raise MagicTimeError(f"{file.path} changes one layer under two names: {other} and {module}.")
    return {module: name for name, module in modules_by_name.items()}


def without_optional_parts(file: WeightFile, names: dict[str, str], layers: Collection[str]) -> dict[str, str]:
    for part, marks in OPTIONAL_PARTS.items():
        absent = [mark for mark in marks if not any(mark in layer for layer in layers)]
        kept = {module: name for module, name in names.items() if not any(mark in name for mark in absent)}
        if kept and len(kept) < len(names):  # with nothing left, the check of the fit refuses the file
            log.warning(
                "%s also changes %s, which this model lacks. Those %d of its %d layers are left out.",
                *(file.path.name, part, len(names) - len(kept), len(names)),
            )
            names = kept
    return names


def scales_of(file: WeightFile, pairs: dict[str, LoRATensors]) -> dict[str, float]:
    """alpha / rank, from the layer's own alpha or from peft's configuration. With neither, every loader takes 1."""
    ranks = {module: len(parts["down"]) for module, parts in pairs.items() if "alpha" not in parts}
    alphas = {module: parts["alpha"].item() / len(parts["down"]) for module, parts in pairs.items() if "alpha" in parts}
    return dict.fromkeys(ranks, 1.0) | (stated_scales(file.path, ranks) or diffusers_scales(file, ranks)) | alphas


def diffusers_scales(file: WeightFile, ranks: dict[str, int]) -> dict[str, float]:
    """Diffusers keeps each network's peft configuration in the metadata, as `unet.r`, `unet.lora_alpha` and so on."""
    try:
        settings = json.loads(file.header.get(DIFFUSERS_CONFIG, "{}")).items()
    except (AttributeError, RecursionError, ValueError) as error:
        raise MagicTimeError(f"{file.path} is damaged: its {DIFFUSERS_CONFIG} is no configuration.") from error
    scales: dict[str, float] = {}
    for prefix in {module.partition(".")[0] + "." for module in ranks}:
        if config := {key.removeprefix(prefix): value for key, value in settings if key.startswith(prefix)}:
            own = {module.removeprefix(prefix): rank for module, rank in ranks.items() if module.startswith(prefix)}
            scales |= {prefix + module: scale for module, scale in scales_from(file.path, config, own).items()}
    return scales


def down_factor(parts: LoRATensors) -> Tensor:
    """LoCon may split a convolution's `down` into a 1×1 convolution, and a `mid` that has the kernel."""
    if "mid" not in parts:
        return parts["down"]
    return (parts["mid"].float().movedim(1, -1) @ parts["down"].float().flatten(1)).movedim(-1, 1)
