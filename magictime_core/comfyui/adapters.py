"""Adapters as ComfyUI's weight patches, which it merges on loading, or layer by layer when it offloads."""

import uuid
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter import LoRAAdapter, WeightAdapterBase
from torch import Tensor

from ..ops.rounding import add_rounded
from ..weights.adapter import Adapter, LoRA


class RoundedLoRA(LoRAAdapter):
    """The host rounds to the nearest half-precision value, which undoes a small change. We round stochastically.

    The host copies a patch by its `weights`, so the dtype that the layer is stored in goes last among them.
    """

    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        up, down, alpha, *_unused, stored = self.weights
        return LoRA(down, up, alpha / len(down)).added_to(weight, strength, coarser(weight, stored)).to(weight.dtype)


class RoundedDifference(WeightAdapterBase):
    def __init__(self, loaded_keys: set[str], weights: tuple[Tensor, torch.dtype]) -> None:
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        difference, stored = self.weights
        return add_rounded(weight.to(coarser(weight, stored)), difference, strength).to(weight.dtype)


def coarser(weight: Tensor, stored: torch.dtype) -> torch.dtype:
    """The host patches a copy, which may be finer than the layer. Below 16 bits it rounds stochastically by itself."""
    halves = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in (weight.dtype, stored)]
    return halves[0] if halves else weight.dtype


def apply(adapter: Adapter, identity: str, strength: float, patchers: Mapping[str, ModelPatcher]) -> list[object]:
    """Patch clones, and give the patches. `patchers` is keyed by the prefix of each one's layers in adapter files."""
    added: list[object] = []
    adapter.check_fits(all_shapes(patchers))
    for prefix, patcher in patchers.items():
        dtypes = {prefix + name: tensor.dtype for name, tensor in patcher.model_state_dict().items()}
        if patches := as_patches(adapter, dtypes):
            before = patcher.patches_uuid
            patcher.add_patches({name.removeprefix(prefix): patch for name, patch in patches.items()}, strength)
            # The host reloads a model whose id has changed. With equal ids for equal patches, changing one
            # adapter's strength leaves the other adapters' models where they are.
            patcher.patches_uuid = uuid.uuid5(before, f"{identity} {strength}")
            added += patches.values()
    return added


def all_shapes(patchers: Mapping[str, ModelPatcher]) -> Mapping[str, torch.Size]:
    return ChainMap(*(weight_shapes(patcher, prefix) for prefix, patcher in patchers.items()))


def weight_shapes(patcher: ModelPatcher, prefix: str) -> dict[str, torch.Size]:
    """Quantised weights (GGUF, NVFP4) are stored packed, so a layer's own sizes count where it states them."""
    shapes = {name.removesuffix(".weight"): weight.shape for name, weight in patcher.model_state_dict().items()}
    for name, layer in patcher.model.named_modules():
        if name in shapes and hasattr(layer, "in_features"):
            shapes[name] = torch.Size([layer.out_features, layer.in_features])
        elif name in shapes and hasattr(layer, "kernel_size"):
            shapes[name] = torch.Size([layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size])
    return {prefix + name: shape for name, shape in shapes.items()}


def as_patches(adapter: Adapter, dtypes: Mapping[str, torch.dtype]) -> dict[str, WeightAdapterBase]:
    """The patches for those parameters that are named in `dtypes`."""
    biases = {f"{name}.bias": lora.bias for name, lora in adapter.layers.items() if lora.bias is not None}
    patches = {
        name: RoundedDifference(set(), (difference, dtypes[name]))
        for name, difference in (biases | adapter.differences).items()
        if name in dtypes
    }
    for layer, lora in adapter.layers.items():
        if (name := f"{layer}.weight") in dtypes:
            alpha = lora.scale * len(lora.down)
            patches[name] = RoundedLoRA(set(), (lora.up, lora.down, alpha, None, None, None, dtypes[name]))
    return patches
