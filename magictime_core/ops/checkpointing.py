"""Gradient checkpointing for the video transformers, most of whose work is attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..util.devices import spare_memory

HEADROOM = 96  # for the later blocks' inputs and one block's backward pass, in multiples of a block's input


def keep_the_costly(_: object, operation: Any, *given: Any, **__: Any) -> CheckpointPolicy:
    """Attention, and a product that narrows its input, cost the most work for each byte of their result."""
    name = operation.__name__
    narrows = name.startswith(("addmm.", "mm.")) and given[-1].shape[0] > 2 * given[-1].shape[1]
    is_costly = narrows or name.startswith("_scaled_dot_product")
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE


def checkpointed(block: Callable[..., Any], x: torch.Tensor, *inputs: Any) -> Any:
    """While there is memory to spare, the costliest results are kept, so that they are not computed twice."""
    if spare_memory(x.device) < HEADROOM * x.nbytes:
        return checkpoint(block, x, *inputs, use_reentrant=False)
    contexts = partial(create_selective_checkpoint_contexts, keep_the_costly)
    return checkpoint(block, x, *inputs, use_reentrant=False, context_fn=contexts)
