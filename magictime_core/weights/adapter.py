"""Adapters in memory, and their arithmetic (the paper's eq. 8, 9 and 11).

Layers go by the names that ComfyUI's LoRA loader uses, whatever the file called them:

    diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q
    motion_module.down_blocks.0.motion_modules.0.temporal_transformer.proj_in
    text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import MagicTimeError
from ..ops.rounding import add_rounded, round_stochastically
from .kinds import AdapterKind

PARAMETER_NAMES = {"scale_shift_table": "modulation"}  # diffusers' name for Wan's parameter, and the authors'


@dataclass(frozen=True)
class LoRA:
    """One layer's change at strength 1: weight += scale · up · down, and bias += `bias`."""

    down: Tensor  # [rank, inputs, *kernel]
    up: Tensor  # [outputs, rank, *ones]
    scale: float = 1.0
    bias: Tensor | None = None

    def added_to(self, weight: Tensor, strength: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """The changed weight, in `dtype` or its own. However small the change, it survives half precision."""
        up, down = (factor.to(weight.device, torch.float32).flatten(1) for factor in (self.up, self.down))
        changed = torch.addmm(weight.float().flatten(1), up, down, alpha=strength * self.scale)
        return round_stochastically(changed, dtype or weight.dtype).view(weight.shape)

    def fits(self, shape: torch.Size) -> bool:
        return (len(self.up), self.down[0].numel()) == (shape[0], shape[1:].numel())


@dataclass(frozen=True)
class Adapter:
    kind: AdapterKind
    layers: dict[str, LoRA]
    backbone: str = "sd15"
    tags: str = ""  # what was put in front of time-lapse captions in training
    base: dict[str, str] = field(default_factory=dict)  # what it was trained on top of: `model`, `checkpoint`, ...
    source: str = "the adapter"  # the file's name, for messages
    # Whole changes to single parameters, by the parameter's name: `….norm3.weight`, `….o.bias`, `….modulation`.
    differences: dict[str, Tensor] = field(default_factory=dict)
    progress: Tensor | None = None  # [knots, width]: the progress token at equal steps from 0 to 1
    prompts: tuple[str, ...] = ()  # some that it knows, for further training to rehearse

    def check_token(self, width: int) -> None:
        if self.progress is not None and self.progress.shape[1] != width:
            raise MagicTimeError(f"{self.source} was made for a model of another size: its token does not fit.")

    def check_fits(self, shapes: Mapping[str, torch.Size]) -> None:
        """Every change must find its place, with the same size: a skipped one would be a silent fault.

        `shapes` has each weight under its layer's name, and any other parameter under its own.
        """
        changes: list[tuple[str, LoRA | Tensor]] = [*self.layers.items(), *self.differences.items()]
        for name, change in changes:
            shape = shapes.get(name.removesuffix(".weight"))
            if shape is None:
                raise MagicTimeError(f"{self.source} changes {name}, which this model does not have.")
            if not (change.fits(shape) if isinstance(change, LoRA) else change.shape == shape):
                raise MagicTimeError(f"{self.source} was made for a model of another size: {name} does not fit.")


def weighted_layers(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The layers that a LoRA can change, by name."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if isinstance(layer, kinds)}


def layers_with_parameters(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The layers that an adapter can change, by name: norms too, and blocks with a parameter of their own."""
    return {name: layer for name, layer in module.named_modules(prefix=prefix) if list(layer.parameters(recurse=False))}


def parameters_of(layers: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """The layers' own parameters, under the names that adapter files use."""
    return {
        f"{name}.{PARAMETER_NAMES.get(role, role)}": parameter
        for name, layer in layers.items()
        for role, parameter in layer.named_parameters(recurse=False)
    }


def shapes_of(layers: Mapping[str, nn.Module]) -> dict[str, torch.Size]:
    return {name.removesuffix(".weight"): parameter.shape for name, parameter in parameters_of(layers).items()}


@torch.no_grad()
def merge(adapter: Adapter, layers: Mapping[str, nn.Module], strength: float = 1.0) -> None:
    """Add an adapter into the weights of `layers`, in place. Offloading, which keeps copies of them, comes after."""
    adapter.check_fits(shapes_of(layers))
    parameters = parameters_of(layers)
    assert not any(parameter.is_meta for parameter in parameters.values()), "offloaded weights would lose the adapter"
    for name, change in adapter.layers.items():
        weight = layers[name].get_parameter("weight")
        weight.copy_(change.added_to(weight, strength))
        if change.bias is not None:
            bias = layers[name].get_parameter("bias")
            bias.copy_(add_rounded(bias, change.bias, strength))
    for name, difference in adapter.differences.items():
        parameters[name].copy_(add_rounded(parameters[name], difference, strength))
