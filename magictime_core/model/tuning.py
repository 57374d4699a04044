"""The fastest operations that a device can run."""

import logging
from functools import cache
from types import ModuleType

import torch

from . import torch_ops
from .weights import Affine

log = logging.getLogger(__name__)


@cache
def best_ops(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Triton's kernels for half precision on NVIDIA cards from Ampere on; torch's operations anywhere else."""
    if device.type != "cuda" or dtype == torch.float32 or torch.version.hip:
        return torch_ops
    if torch.cuda.get_device_capability(device)[0] < 8:
        return torch_ops
    try:
        from . import triton_ops

        # Importing proves little: Triton also needs a C compiler, Python's headers and a driver that suits it.
        # GEGLU asks the most of both Triton and the card.
        ones = torch.ones(1, 1, 320, device=device, dtype=dtype)
        with torch.cuda.device(device):
            triton_ops.geglu(ones, Affine(ones.new_ones(2560, 320), ones.new_ones(2560)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(f"MagicTime runs without its Triton kernels, so more slowly: {error!r:.200}")
        return torch_ops
    return triton_ops
