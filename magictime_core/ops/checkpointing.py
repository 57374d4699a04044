"""Gradient checkpointing for the video transformers, most of whose work is attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..util.devices import spare_memory

HEADROOM = 64  # the memory that recomputing one block and its gradients may need, in multiples of the block's input


def keep_attention(_: object, operation: Any, *__: Any, **___: Any) -> CheckpointPolicy:
    is_attention = operation.__name__.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def checkpointed(block: Callable[..., Any], x: torch.Tensor, *inputs: Any) -> Any:
    """While there is memory to spare, attention's output is kept, so that it is not computed twice."""
    if spare_memory(x.device) < HEADROOM * x.nbytes:
        return checkpoint(block, x, *inputs, use_reentrant=False)
    contexts = partial(create_selective_checkpoint_contexts, keep_attention)
    return checkpoint(block, x, *inputs, use_reentrant=False, context_fn=contexts)
