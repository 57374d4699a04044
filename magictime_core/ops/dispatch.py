"""The fastest operations that a device can run."""

import logging
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import torch_ops
from .weights import Affine, Norm

log = logging.getLogger(__name__)

# The sizes of SD1.5's first level, so that the kernels which the check compiles are needed anyway.
WIDTH, HEADS, FRAMES, PIXELS = 320, 8, 16, 2
TOLERANCE = 4  # relative error of a whole result, in multiples of the dtype's epsilon; a right kernel stays under 1


def best_ops(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Triton's kernels for half precision on NVIDIA cards from Ampere on; torch's operations anywhere else."""
    if device.type != "cuda" or dtype == torch.float32 or torch.version.hip:
        return torch_ops
    if torch.cuda.get_device_capability(device)[0] < 8:
        return torch_ops
    with torch.cuda.device(device):
        return checked_ops(device, dtype, torch.is_grad_enabled())


@cache
def checked_ops(device: torch.device, dtype: torch.dtype, training: bool) -> ModuleType:
    """Triton's kernels if each runs and is right. Triton can import, yet lack a C compiler or a suitable driver."""
    try:
        from . import triton_ops

        for name, (x, *arguments) in examples(device, dtype).items():
            check_kernel(triton_ops, name, x, arguments, training)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(f"MagicTime runs without its Triton kernels, so more slowly: {error!r:.200}")
        return torch_ops
    return triton_ops


def examples(device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Any, ...]]:
    """Arguments for each operation that has a kernel."""
    generator = torch.Generator().manual_seed(0)  # the global one may be about to draw someone's noise

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    x, norm = random(FRAMES, PIXELS, WIDTH), Norm(random(WIDTH), random(WIDTH), 1e-5)
    return {
        "group_norm": (x[:2], norm, True, random(2, WIDTH)),
        "layer_norm": (x, norm, random(WIDTH), random(FRAMES, WIDTH)),
        "frame_attention": (random(FRAMES, PIXELS, 3 * WIDTH), FRAMES, HEADS),
        "geglu": (x, Affine(random(8 * WIDTH, WIDTH) / WIDTH**0.5, random(8 * WIDTH))),
        "add_bias": (x, random(*x.shape), random(WIDTH)),
    }


def check_kernel(ops: ModuleType, name: str, x: Tensor, arguments: list[Any], training: bool) -> None:
    """Raise unless an operation agrees with its torch twin in float32. For training, so must its gradient."""

    def results(ops: ModuleType, x: Tensor, *arguments: Any) -> list[Tensor]:
        with torch.set_grad_enabled(training):
            y = getattr(ops, name)(x := x.clone().requires_grad_(training), *arguments)
        return [y, *torch.autograd.grad(y, x, y.detach())] if training else [y]

    for found, wanted in zip(results(ops, x, *arguments), results(torch_ops, x.float(), *map(widened, arguments))):
        if not (found - wanted).norm() <= TOLERANCE * torch.finfo(x.dtype).eps * wanted.norm():
            raise ArithmeticError(f"{name} gives wrong results in {x.dtype}")


def widened(value: Any) -> Any:
    if isinstance(value, Norm | Affine):
        return type(value)(*map(widened, value))
    return value.float() if isinstance(value, Tensor) else value
