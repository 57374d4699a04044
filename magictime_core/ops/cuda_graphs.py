"""CUDA graphs: thousands of kernel launches, recorded once and then issued as one."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Function = Callable[..., Tensor]


def signature(inputs: Sequence[Tensor]) -> Hashable:
    """Inputs with equal signatures can share a graph."""
    return tuple((tensor.shape, tensor.dtype) for tensor in inputs)


def capture_graph(function: Function, inputs: Sequence[Tensor], pool: Any = None) -> Function:
    """`function` as a graph, or as it is if it cannot be recorded. It must have run once, to load its kernels."""
    kept, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
    try:
        # Not `torch.cuda.graph`, which would wait for the step in flight and then empty the allocator's cache.
        with torch.cuda.stream(capture_stream(inputs[0].device)):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = function(*kept)
            finally:
                graph.capture_end()
    except RuntimeError as error:
        log.info(f"MagicTime runs without a CUDA graph, so more slowly: {error!r:.200}")
        return function

    def replay(*inputs: Tensor) -> Tensor:
        for place, tensor in zip(kept, inputs):
            place.copy_(tensor)
        graph.replay()
        return output.clone()

    return replay


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures. cuBLAS allocates a workspace for each stream: a first product does that here."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(64, 64, device=device, dtype=torch.float16)
        torch.nn.functional.linear(square @ square, square, square[0])
    stream.synchronize()
    return stream
