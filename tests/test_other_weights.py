"""`magictime generate` with a user's own VAE, LoRAs and several adapters."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from magictime_core import Pipeline
from magictime_core.video.clips import Clip
from magictime_core.video.pictures import read_picture
from magictime_core.video.read import read_frames
from magictime_core.video.write import read_settings
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.models import MINI
from tests.backbones.seeded import seeded
from tests.harness.vae import REPOSITORY
from tests.test_generate import PROMPT, SMALL, clip_of, generate
from training.mini.footage import example

LAYER = "input_blocks.1.1.transformer_blocks.0.attn1.to_v"


@pytest.fixture(scope="module")
def photo_and_round_trip(real_vae, tmp_path_factory):
    from diffusers import AutoencoderKL

    path = tmp_path_factory.mktemp("photo") / "photo.png"
    photos = sorted(Path(os.environ.get("MAGICTIME_REAL", "-")).glob("bananas/*/*.jpg"))
    frame = read_picture(photos[9], 64, 64) if photos else example("flower", "red", size=64)[-1]
    Image.fromarray(frame).save(path)
    with torch.no_grad():
        pixels = AutoencoderKL.from_pretrained(real_vae.parent)(torch.tensor(frame).movedim(-1, 0)[None] / 127.5 - 1)
    return path, ((pixels.sample[0].movedim(0, -1) + 1) * 127.5).clamp(0, 255).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "levels"), [("float32", 0.3), ("float16", 0.4), ("bfloat16", 1.0)])
def test_a_start_picture_comes_back_as_the_real_vae_gives_it(photo_and_round_trip, tmp_path, precision, levels):
    """Rounding to bytes alone makes a mean error of 0.25."""
    photo, wanted = photo_and_round_trip
    options = ["--model", "mini", "--frames", 2, "--size", 64, "--steps", 1, "--precision", precision]
    generate(PROMPT, *options, "--vae", REPOSITORY, "--start-image", photo, "--out", tmp_path / "out")
    assert np.abs(read_frames(Clip(tmp_path / "out"), [0], (64, 64))[0] - wanted).mean() < levels
    record = read_settings(tmp_path / "out")
    assert record["vae"] == REPOSITORY and "vae" in record["hashes"]


def write_lora(path):
    key = f"lora_unet_{LAYER.replace('.', '_')}"
    down, up = seeded(path.name, (2, 64)) / 8, seeded(f"{path.name} up", (64, 2)) / 8
    save_file({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1.0)}, path)
    return up @ down / 2


def test_adapters_and_loras_add_up_each_at_its_strength(tmp_path):
    own = read_adapter(MINI / "spatial_adapter.safetensors", "spatial")
    change, wanted = own.layers[f"diffusion_model.{LAYER}"], 0
    for name, strength in ("first", 1), ("second", 0.5):
        layers = {f"diffusion_model.{LAYER}": replace(change, up=seeded(name, change.up.shape))}
        write_adapter(
            tmp_path / name / "s.safetensors", replace(own, layers=layers, base={"model": "mini", "adapters": "none"})
        )
        wanted += strength * change.scale * seeded(name, change.up.shape) @ change.down.float()
    wanted += 0.25 * write_lora(tmp_path / "a.safetensors") - write_lora(tmp_path / "b.safetensors")
    adapters = [tmp_path / "first", f"{tmp_path / 'second/s.safetensors'}@0.5"]
    loras = [(tmp_path / "a.safetensors", 0.25), f"{tmp_path / 'b.safetensors'}@-1"]
    found = Pipeline.from_pretrained(adapters=adapters, lora=loras).backbone.layers("denoiser")[
        f"diffusion_model.{LAYER}"
    ]
    base = load_file(MINI / "checkpoint.safetensors")[f"model.diffusion_model.{LAYER}.weight"]
    torch.testing.assert_close(found.weight, base + wanted)


def test_a_few_step_lora_or_motion_module_brings_its_own_defaults(tmp_path):
    write_lora(lora := tmp_path / "lcm-lora-sdv1-5.safetensors")
    motion = tmp_path / "animatediff_lightning_2step_comfyui.safetensors"
    save_file(load_file(MINI / "motion_module.safetensors"), motion)
    plain = Pipeline.from_pretrained("mini")
    for files, wanted in ({"lora": lora}, ("lcm", 4, 1)), ({"motion_module": motion}, ("euler", 2, 1)):
        record = Pipeline.from_pretrained("mini", **files)(PROMPT, frames=4, size=64).record
        assert (record["solver"], record["steps"], record["cfg"]) == wanted
    assert np.array_equal(clip_of(Pipeline.from_pretrained("mini", lora=(lora, 0))), plain(PROMPT, **SMALL).frames)
