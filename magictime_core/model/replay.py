"""CUDA graphs: thousands of kernel launches, recorded once and then issued as one."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


def signature(inputs: Sequence[Tensor]) -> Hashable:
    """Inputs with equal signatures can share a graph."""
    return tuple((tensor.shape, tensor.dtype) for tensor in inputs)


class Replay:
    """A function of tensors as a CUDA graph. It must have run once already, so that its kernels are loaded."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], pool: Any = None) -> None:
        self.inputs, self.graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would wait for the step in flight and then empty the allocator's cache.
        with torch.cuda.stream(recording_stream(inputs[0].device)):
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.output = function(*self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for kept, tensor in zip(self.inputs, inputs):
            kept.copy_(tensor)
        self.graph.replay()
        return self.output.clone()


@cache
def recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for every stream. It gets that here, outside any graph."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(64, 64, device=device, dtype=torch.float16)
        torch.nn.functional.linear(square @ square, square, square[0])
    stream.synchronize()
    return stream
