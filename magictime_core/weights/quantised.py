"""The large files that ComfyUI's users hold: plain, in scaled fp8, or GGUF. They are read a tensor at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import MagicTimeError
from .container import WeightFile, damaged, first_unusable, open_weights

if TYPE_CHECKING:
    import torch

SCALES = ".scale_weight", ".weight_scale"  # ComfyUI's older and newer names for what multiplies a layer's weight
QUANTISATION_KEYS = *SCALES, ".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8"


@dataclass(frozen=True)
class GGUFFile(WeightFile):
    packed: dict[str, Any] = field(default_factory=dict)  # mapped from disk

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        import gguf
        import torch

        try:
            arrays = {key: gguf.dequantize(self.packed[key].data, self.packed[key].tensor_type) for key in keys}
        except NotImplementedError as error:
            raise MagicTimeError(f"{self.path} cannot be read: {error}.") from error
        tensors = {key: torch.tensor(array).view(self.shapes[key]) for key, array in arrays.items()}
        if first_unusable(tensors):
            raise damaged(self.path)
        return tensors


def open_quantised(path: Path) -> WeightFile:
    """Like `open_weights`, but for GGUF too."""
    if path.suffix.lower() != ".gguf" or not path.is_file():
        return open_weights(path)
    import gguf

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise damaged(path) from error
    shapes = {}
    for tensor in reader.tensors:  # GGUF lists axes backwards, and ComfyUI's converter notes a shape that it changed
        noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shapes[tensor.name] = tuple(noted.contents() if noted else tensor.shape.tolist()[::-1])
    return GGUFFile(path, shapes, packed={tensor.name: tensor for tensor in reader.tensors})


def dequantised(file: WeightFile, key: str, dtype: torch.dtype) -> torch.Tensor:
    """A tensor's values, in memory of their own."""
    layer = key.removesuffix(".weight")
    weight, *scales = file.read([key, *(layer + end for end in SCALES if layer + end in file.shapes)]).values()
    if not weight.is_floating_point() or any(scale.numel() != 1 for scale in scales):
        raise MagicTimeError(
            f"{file.path} is quantised in a way that MagicTime does not read, such as int8, MXFP8 or NVFP4. "
            "Use a float16, bfloat16, fp8 or GGUF file."
        )
    return weight.float().mul(scales[0].item()).to(dtype) if scales else weight.to(dtype, copy=True)
