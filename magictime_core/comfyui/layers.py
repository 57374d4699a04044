"""Running our forward pass on ComfyUI's layers: how to read their weights, and when that is not enough."""

import weakref
from collections.abc import Callable

import comfy.model_management
import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ..ops.weights import Affine, Layer, T, Weights

DERIVED = "magictime_derived"
PLAIN_LAYERS = {
    getattr(classes, name)
    for classes in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)
    for name in ("Linear", "Conv2d", "GroupNorm", "LayerNorm")
}


class HostWeights(Weights):
    """Weights as the host's layers see them. An offloaded layer's own `weight` lacks its LoRAs."""

    def __init__(self, device: torch.device, dtype: torch.dtype, keep: bool) -> None:
        super().__init__(keep)
        self.device, self.dtype = device, dtype

    def read(self, layer: Layer) -> Affine:
        comfy.model_management.throw_exception_if_processing_interrupted()
        weight, bias, loan = comfy.ops.cast_bias_weight(
            layer, dtype=self.dtype, device=self.device, bias_dtype=self.dtype, offloadable=True
        )
        try:
            return Affine(owned(weight, layer.weight), None if bias is None else owned(bias, layer.bias))
        finally:
            comfy.ops.uncast_bias_weight(layer, weight, bias, loan)

    def derived(self, make: Callable[..., T], *layers: Layer) -> T:
        """On a CPU, rearranging takes seconds, so the result stays on its layer until the weights are replaced.

        A GPU takes milliseconds, and its memory is the host's to give out.
        """
        if not (self.keep and self.device.type == "cpu"):
            return super().derived(make, *layers)
        stored = [tensor for layer in layers for tensor in (layer.weight, layer.bias) if tensor is not None]
        state = make, self.dtype, [tensor.data_ptr() for tensor in stored]
        known, sources, result = vars(layers[0]).get(DERIVED, (None, (), None))
        if known != state or any(source() is not tensor for source, tensor in zip(sources, stored)):
            result = super().derived(make, *layers)
            layers[0].__dict__[DERIVED] = state, list(map(weakref.ref, stored)), result
        return result


def owned(lent: Tensor, stored: Tensor) -> Tensor:
    """Anything but the layer's own tensor may lie in a transfer buffer, or in memory that the host will evict."""
    return lent.detach() if lent is stored else lent.clone()


def alteration(patcher: ModelPatcher, network: nn.Module, prefix: str = "") -> str | None:
    """What, if anything, makes a network compute more than its weights say. `prefix` is its name in the patcher."""
    if patcher.injections:
        return f"the model has injections ({', '.join(patcher.injections)})"
    for name in patcher.object_patches:
        if name.startswith(prefix):
            return f"{name} is replaced"
    for name, layer in network.named_modules(prefix=prefix):
        if layer._forward_hooks or layer._forward_pre_hooks or any("forward" in own for own in methods_of(layer)):
            return f"{name} has its own forward pass"
        if not is_plain(layer):
            return f"{name} is not a plain layer"
    return None


def methods_of(layer: nn.Module) -> list[str]:
    return [name for name, value in vars(layer).items() if callable(value)]


def is_plain(layer: nn.Module) -> bool:
    if hasattr(layer, "weight"):
        return type(layer) in PLAIN_LAYERS and getattr(layer, "padding_mode", "zeros") == "zeros"
    return type(layer).__module__.startswith(("comfy.ldm.", "torch.nn."))
