"""Rounding to half precision without losing small changes."""

import torch
from torch import Tensor

FLOAT32_FRACTION_BITS = 23
GOLDEN_RATIO_HASH = -1640531535  # 2³² / φ as a signed integer: Knuth's multiplicative hash


def round_stochastically(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 values up or down, with the odds that make each right on average. Overwrites `exact`.

    A weight in bfloat16 can only move in steps of 0.4 to 0.8%, so rounding to the nearest value undoes any smaller
    change. This way a change of a tenth of a step moves a tenth of the weights, and a layer's output, which sums
    thousands of them, moves as it does in float32. Values that `dtype` can hold stay, and gradients pass through.
    """
    if dtype.itemsize >= 4:
        return exact.to(dtype)
    step = int(torch.finfo(dtype).eps * 2**FLOAT32_FRACTION_BITS)  # `dtype`'s spacing, in units of float32's
    bits = exact.detach().view(torch.int32)
    # A hash of the value stands in for a random draw, so gradient checkpointing and resumed runs get the same result.
    # The whole tensor's sum goes into it, and it is squared, so that stacked adapters get unrelated draws.
    hashes = torch.add(bits.sum(dtype=torch.int32) * GOLDEN_RATIO_HASH, bits, alpha=GOLDEN_RATIO_HASH)
    draws = hashes.mul_(hashes).bitwise_right_shift_(32 - step.bit_length() + 1).bitwise_and_(step - 1)
    bits.add_(draws).bitwise_and_(-step)  # add a random fraction of a step, then round towards zero
    return exact.to(dtype)


def add_rounded(stored: Tensor, change: Tensor, strength: float = 1.0) -> Tensor:
    """stored + strength · change, in the precision of `stored`."""
    return round_stochastically(stored.float().add(change.to(stored.device), alpha=strength), stored.dtype)
