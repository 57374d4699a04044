"""Which device and precision to use, and how much memory is left there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..errors import MagicTimeError

# Only CUDA has an exception of its own. Apple's GPUs, and the CPU on Unix and on Windows, raise a RuntimeError.
NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MagicTimeError(f"Cannot use the device {name}: {str(error).splitlines()[0]}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device, whatever its tensors' is
    return device


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. torch's own check also counts emulation, where attention needs far more memory."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


class Precision(NamedTuple):
    """The dtype of each part of a model."""

    denoiser: torch.dtype
    text_encoder: torch.dtype
    vae: torch.dtype


def choose_precision(
    family: str, device: torch.device, dtype: torch.dtype | None = None, training: bool = False
) -> Precision:
    """The one rule for generating and training, for `sd15`, `wan` or another transformer. `dtype` is the user's."""
    transformer = family != "sd15"
    if dtype == torch.bfloat16 and device.type == "cuda" and not has_bfloat16(device):
        raise MagicTimeError("This GPU has no bfloat16. Set precision to auto, float16 or float32.")
    if dtype is None:
        # The transformers were trained in bfloat16, and gradients need its range. SD1.5 generates best in float16.
        wide_range = (transformer or training) and has_bfloat16(device)
        dtype = torch.bfloat16 if wide_range else torch.float16 if device.type == "cuda" else torch.float32
    if not transformer:
        return Precision(dtype, dtype, dtype)
    # T5 overflows in float16, and takes 20 GB in float32. On so few tokens, even emulated bfloat16 is quick.
    text_encoder = torch.bfloat16 if dtype == torch.float16 else dtype
    return Precision(dtype, text_encoder, torch.float32 if family == "wan" else dtype)  # as Wan's authors run theirs


def spare_memory(device: torch.device) -> float:
    """Bytes that torch can still allocate on a GPU, under any cap on the process. Other memory is not counted."""
    if device.type != "cuda":
        return float("inf")
    index = torch.cuda.current_device() if device.index is None else device.index
    free, total = torch.cuda.mem_get_info(index)
    # torch 2.5, which ComfyUI may have, cannot say whether the process has a cap.
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    reachable = min(free + torch.cuda.memory_reserved(index), total * share)
    return reachable - torch.cuda.memory_allocated(index)


@contextmanager
def if_memory_runs_out(message: str) -> Iterator[None]:
    """Give `message` in place of torch's error, on any device."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error).lower() for s in NO_MEMORY):
            raise MagicTimeError(message) from error
        raise
