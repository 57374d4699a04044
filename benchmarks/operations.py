"""The operations in a training step of Wan 1.3B at its real size, beside peft. It computes nothing.

python -m benchmarks.operations
"""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.repository import Repository

from .backbones import our_step, peft_step, random_inputs
from .random_transformers import FULL, full_size_network, write_small

MODEL = "wan2.1-1.3b"
CLIPS = (81, 832, 480), (33, 832, 480)
# torch counts a GPU's fused attention, but not a CPU's.
ATTENTION: dict[Any, Any] = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda dy, q, k, v, *_, **__: sdpa_backward_flop_count(dy, q, k, v)
    ),
}


def operations(folder: Path, make_step: Any, clip: tuple[int, int, int]) -> int:
    backbone = load_backbone(str(folder), device="cpu", dtype=torch.bfloat16)
    networks = patch.object(Repository, "network", staticmethod(full_size_network(MODEL, "cpu")))
    in_place = patch.object(torch.nn.Module, "to", lambda module, *_, **__: module)  # fake weights cannot be moved
    with networks, in_place, patch.object(torch.optim.AdamW, "step"), FakeTensorMode(allow_non_fake_inputs=True):
        backbone.denoiser = backbone.read_denoiser().requires_grad_(False)
        step = make_step(backbone, random_inputs(backbone, *clip))
        with FlopCounterMode(display=False, custom_mapping=ATTENTION) as counter:
            step()
    return counter.get_total_flops()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = write_small(Path(name), MODEL, num_layers=FULL[MODEL]["num_layers"])
        for clip in CLIPS:
            ours, theirs = (operations(folder, step, clip) / 1e12 for step in (our_step, peft_step))
            print(f"{'×'.join(map(str, clip))}: {ours:.0f} TFLOP, against {theirs:.0f}: {1 - ours / theirs:.1%} fewer")


if __name__ == "__main__":
    main()
