"""The fastest way to run the forward pass on a device."""

from types import ModuleType

import torch

from . import torch_ops


def best_ops(device: torch.device, dtype: torch.dtype) -> ModuleType:
    return torch_ops
