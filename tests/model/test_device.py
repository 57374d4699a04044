"""`mini` on the fastest device and in half precision, against float32 on the CPU. `make gpu` runs these on a card."""

import numpy as np
import pytest
import torch

from magictime_core import Pipeline
from magictime_core.ops import torch_ops
from magictime_core.ops.dispatch import best_ops
from magictime_core.util.devices import choose_device
from magictime_core.weights.adapter_files import read_adapter
from training.config import load_config
from training.mini.bundle import UNWATCHED
from training.mini.footage import built_in_footage, example
from training.recipe import train

pytestmark = pytest.mark.slow
DEVICE = choose_device()
HALVES = ["float16", "bfloat16"] if DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(False) else ["float16"]


def test_a_card_from_ampere_on_takes_the_kernels():
    is_recent = DEVICE.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 8
    for training in False, True:
        with torch.set_grad_enabled(training):
            assert (best_ops(DEVICE, torch.float16) is not torch_ops) == is_recent


def test_a_film_is_the_same_in_half_precision():
    photos, mask = example("flower", "red", size=64)[::15], (np.arange(64) > 50)[:, None].repeat(64, 1)
    options = {"keyframe": photos, "keep": mask, "size": 64, "upscale": 1.25, "frames": 4, "steps": 3}
    found, wanted = (
        Pipeline.from_pretrained("mini", infill="mini", **where)("a red flower blooms", **options).frames
        for where in ({"precision": "float16"}, {"device": "cpu"})
    )
    assert np.abs(found.astype(int) - wanted).mean() < 1


@pytest.mark.parametrize("precision", HALVES)
def test_training_in_half_precision_learns_what_float32_does(tmp_path, precision):
    def learned(precision):
        settings = {"out": tmp_path / precision, "precision": precision, "autocast": False, "stages": ["temporal"]}
        settings |= {"frames": 2, "windows": 1, "temporal": {"steps": 4, "batch": 1}}  # a graph replays from the second
        train(load_config(overrides=UNWATCHED | settings), built_in_footage(2))
        layers = read_adapter(tmp_path / precision / "temporal_adapter.safetensors", "temporal").layers
        return torch.cat([layer.up.flatten() for layer in layers.values()])

    assert torch.cosine_similarity(learned(precision), learned("float32"), 0) > 0.9
