"""Setting a backbone up for one stage: finished adapters merged in, and new ones attached."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from accelerate import PartialState
from torch import nn

from magictime_core.backbones.local import LocalBackbone, Part
from magictime_core.weights.adapter import Adapter, LoRA, shapes_of
from magictime_core.weights.kinds import AdapterKind

from .adapters import OutputLoRA, TrainableLoRA, attach, new_lora, store_in_eight_bits
from .config import Config

Adapters = Mapping[AdapterKind, Adapter]
Learning = dict[AdapterKind, dict[str, TrainableLoRA]]


def part_of(kind: AdapterKind) -> Part:
    return "text_encoder" if kind == "text" else "denoiser"


def release(backbone: LocalBackbone, *parts: Part) -> None:
    for part in parts:
        backbone.unload(part)
    gc.collect()  # parametrised layers refer to themselves
    (torch.mps if backbone.device.type == "mps" else torch.cuda).empty_cache()


def apply_to(backbone: LocalBackbone, part: Part, adapters: Adapters) -> None:
    for kind, adapter in adapters.items():
        if part_of(kind) == part:
            backbone.apply(adapter)


def starting_loras(
    backbone: LocalBackbone, kind: AdapterKind, start: Adapter | None, config: Config
) -> dict[str, TrainableLoRA]:
    """An earlier adapter's layers go on at their own rank and scale. The stage's other targets start at zero."""
    factors = {}
    if start:
        start.check_fits(shapes_of(backbone.layers(part_of(kind))))
        factors = {name: TrainableLoRA(change, backbone.device) for name, change in start.layers.items()}
    on_output = kind == "spatial" and config.spatial.form == "output"
    for name, layer in backbone.targets(kind).items():
        if name not in factors:
            weight, rank = layer.get_parameter("weight"), config.stage(kind).rank
            factors[name] = new_lora(weight, rank, on_output, f"{config.seed} {name}")
    return dict(sorted(factors.items()))


def set_up(backbone: LocalBackbone, kinds: Sequence[AdapterKind], adapters: Adapters, config: Config) -> Learning:
    """Load what the stage needs, with trainable factors on the layers of `kinds` and everything else frozen."""
    frozen = {kind: adapter for kind, adapter in adapters.items() if kind not in kinds}
    learning: Learning = {}
    for part in dict.fromkeys(("denoiser", *map(part_of, kinds))):
        apply_to(backbone, part, frozen)
        mine = {
            kind: starting_loras(backbone, kind, adapters.get(kind), config) for kind in kinds if part_of(kind) == part
        }
        layers = {name: backbone.copies(layer) for name, layer in backbone.layers(part).items()}
        if config.eight_bit:
            for layer in filter(is_worth_packing, (layer for copies in layers.values() for layer in copies)):
                store_in_eight_bits(layer)
        for factors in mine.values():
            for name, pair in factors.items():
                for layer in layers[name]:
                    attach(pair, layer)
        learning |= mine
    if config.gradient_checkpointing:
        backbone.enable_gradient_checkpointing()
    if wants_fsdp(config):
        shard(backbone.denoiser, backbone.device)
    return learning


def is_worth_packing(layer: nn.Module) -> bool:
    """The narrow layers at a network's two ends are the most sensitive, and hold next to nothing."""
    return isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and min(layer.weight.shape[:2]) >= 32


def wants_fsdp(config: Config) -> bool:
    return config.fsdp and PartialState().num_processes > 1


def shard(denoiser: nn.Module, device: torch.device) -> None:
    """Spread a transformer's frozen blocks over the processes. Each process keeps the whole of the adapters."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    models = [module for module in denoiser.modules() if getattr(module, "_supports_gradient_checkpointing", False)]
    mesh = init_device_mesh(device.type, (PartialState().num_processes,))
    for model in models:
        blocks = [block for child in model.children() if isinstance(child, nn.ModuleList) for block in child]
        for module in *blocks, model:
            fully_shard(module, mesh=mesh)


def named_parameters(learning: Learning) -> dict[str, nn.Parameter]:
    return {
        f"{kind}/{name}.{role}": parameter
        for kind, factors in learning.items()
        for name, pair in factors.items()
        for role, parameter in pair.parameters().items()
    }


@torch.no_grad()
def exported(backbone: LocalBackbone, factors: Mapping[str, TrainableLoRA], frozen: Adapters) -> dict[str, LoRA]:
    """Ordinary LoRAs. Eq. 8 needs the weights under it, which are loaded afresh: whole, unpacked and unadapted."""
    if not any(isinstance(pair, OutputLoRA) for pair in factors.values()):
        return {name: LoRA(pair.down, pair.up, pair.scale, pair.bias) for name, pair in factors.items()}
    apply_to(backbone, "denoiser", frozen)
    layers: Mapping[str, Any] = backbone.layers("denoiser")
    changes = {name: pair.as_lora(layers[name].weight, layers[name].bias) for name, pair in factors.items()}
    backbone.unload("denoiser")
    return changes
