"""Adapters as ComfyUI's weight patches, which it merges on loading, or layer by layer when it offloads."""

import uuid
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter

from ..weights.adapter import Adapter, LoRA


def apply(adapter: Adapter, identity: str, strength: float, patchers: Mapping[str, ModelPatcher]) -> None:
    """Patch clones. `patchers` is keyed by what adapter files put in front of each one's own layer names."""
    shapes = {prefix: weight_shapes(patcher, prefix) for prefix, patcher in patchers.items()}
    adapter.check_fits(ChainMap(*shapes.values()))
    for prefix, patcher in patchers.items():
        patches: dict[str, Any] = {}
        for name, change in adapter.layers.items():
            if name in shapes[prefix]:
                patches |= as_patches(name.removeprefix(prefix), change)
        if patches:
            before = patcher.patches_uuid
            patcher.add_patches(patches, strength)
            # The host reloads a model whose id has changed. With equal ids for equal patches, changing one
            # adapter's strength leaves the other adapters' models where they are.
            patcher.patches_uuid = uuid.uuid5(before, f"{identity} {strength}")


def weight_shapes(patcher: ModelPatcher, prefix: str) -> dict[str, torch.Size]:
    return {prefix + name.removesuffix(".weight"): weight.shape for name, weight in patcher.model_state_dict().items()}


def as_patches(layer: str, change: LoRA) -> dict[str, Any]:
    alpha = change.scale * len(change.down)
    lora = {f"{layer}.weight": LoRAAdapter(set(), (change.up, change.down, alpha, None, None, None))}
    return lora if change.bias is None else lora | {f"{layer}.bias": ("diff", (change.bias,))}
