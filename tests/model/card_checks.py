"""Compiles the kernels as the product launches them, for cards that are not here. Run by test_kernels.py."""

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from magictime_core.ops import triton_ops
from magictime_core.ops.weights import Affine, Norm

CARDS = {"Ampere": 86, "Ada": 89, "Blackwell": 120}
SHARED_MEMORY = 99 * 1024  # for one block, on all three (CUDA programming guide, technical specifications)


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16)


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_fits(card, monkeypatch):
    compiled, launch = [], JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled.append(launch(kernel, *arguments, **options | {"warmup": True}))

    monkeypatch.setattr(JITFunction, "run", compile_only)
    driver.set_active(AbsentCard(CARDS[card]))
    width, frames = 1280, 32  # the largest tiles
    norm, gated = Norm(empty(width), empty(width), 1e-5), Affine(empty(8 * width, width), empty(8 * width))
    for learning in False, True:
        x = empty(frames, 1, width).requires_grad_(learning)
        results = [
            triton_ops.group_norm(x, norm, silu=True),
            triton_ops.layer_norm(x, norm),
            triton_ops.frame_attention(torch.cat([x] * 3, -1), frames, heads=8),
            triton_ops.geglu(x[:1], gated),
            triton_ops.add_bias(x, x, empty(width)),
        ]
        if learning:
            sum(result.sum() for result in results[:4]).backward()
    assert len({kernel.hash for kernel in compiled}) >= 14
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY
