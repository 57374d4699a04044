"""Today's code against the latents of the first release, for every backbone."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_transformers import SMALL
from magictime_core import Pipeline
from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.diffusion.schedules import Flow
from magictime_core.pipeline.clips import sample
from magictime_core.pipeline.inputs import as_pixels
from magictime_core.pipeline.options import Request
from tests.backbones.seeded import seeded, seeded_weight

STORED = Path(__file__).parents[1] / "fixtures" / "latents" / "latents.safetensors"


def pictures(*shape):
    return seeded("pictures", (*shape, 3)).mul(40).add(128).clamp(0, 255).byte().numpy()


def assert_stored(found, name):
    wanted = load_file(STORED)[name]
    assert (found - wanted).norm() / wanted.norm() < 1e-5


def name_of(file, key):
    return f"{file.parent.name} {key.removeprefix('vision_model.')}"  # only earlier transformers write that prefix


@pytest.mark.parametrize("model", SMALL)
def test_a_transformer_samples_and_trains_as_it_did(small_folder, tmp_path, model):
    folder = shutil.copytree(small_folder(model), tmp_path / model)
    for file in folder.glob("*/*.safetensors"):
        drawn = {key: seeded_weight(name_of(file, key), old.shape) for key, old in load_file(file).items()}
        save_file(drawn, file, {"format": "pt"})
    backbone, frames, wan = load_backbone(str(folder), device="cpu"), pictures(9, 32, 64), model.startswith("wan")
    start, both = {"start_image": frames[0]}, {"start_image": frames[0], "end_image": frames[-1]}
    cases = {model: both if "flf" in model else start if "2v" in model else {}}
    cases |= {"wan2.2-5b": {f"{model} start": start}, "wan2.2-i2v-a14b": {f"{model} end": both}}.get(model, {})
    settings = {"seed": 1, "steps": 5, "cfg": 3.0, "frames": 9, "size": (64, 32), "shift": 3.0 if wan else None}
    for name, images in cases.items():
        assert_stored(sample(backbone, Request("a bud opens", "blurred", **settings, **images)), name)

    pixels = as_pixels(frames)
    latents = backbone.encode(pixels)[None]
    noise = seeded("noise", (1, 3, 200, *latents.shape[3:])).transpose(1, 2)[:, : latents.shape[1]]
    schedule, draw = (Flow(3.0), 0.625) if wan else (backbone.spec.schedule, 0.375)
    noisy, timesteps, target = schedule.add_noise(latents, noise, torch.tensor([draw]))
    conditioning = Conditioning(backbone.encode_text(["a bud opens"]), **backbone.training_images(pixels))
    assert_stored((backbone.predict(noisy, timesteps, conditioning) - target)[0], f"{model} error")


def test_mini_samples_as_it_did(first_mini):
    pipeline, frames = Pipeline.from_pretrained("mini"), pictures(4, 64, 64)
    for name, options in {
        "plain": {},
        "draft": {"preset": "draft", "steps": 15},
        "stages": {"prompt": "a red flower: a bud -> in bloom"},
        "pictures": {"start_image": frames[0], "end_image": frames[-1], "solver": "ddim"},
        "restyle": {"restyle": frames},
    }.items():
        request = Request(**{"prompt": "a red flower blooms", "seed": 1, "frames": 4, "size": 64, "steps": 5} | options)
        assert_stored(sample(pipeline.backbone, request), f"mini {name}")
