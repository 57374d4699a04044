"""Our Open-Sora-Plan against outputs of the authors' code, loaded from a folder laid out like theirs."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.util.files import write_json
from tests.backbones.seeded import seeded, seeded_weight

OUTPUTS = Path(__file__).parents[1] / "fixtures" / "open_sora_plan" / "outputs.safetensors"
CLIPS = [("clip", 9, 16, 16), ("still", 1, 16, 24), ("wide", 1, 8, 272), ("tall", 1, 272, 8)]  # the last two are tiled


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open-sora-plan")
    with safe_open(OUTPUTS, "pt") as file:
        layout = json.loads(file.metadata()["layout"])
    for part, stored in layout.items():
        write_json(folder / part / "config.json", stored["config"])
        weights = {name: seeded_weight(name, shape) for name, shape in stored["shapes"].items()}
        save_file(weights, folder / part / "diffusion_pytorch_model.safetensors")
    return load_backbone(str(folder), device="cpu")


def assert_official(found, name):
    torch.testing.assert_close(found, load_file(OUTPUTS)[name], atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "frames", "width"), [("clip", 17, 4), ("wide still", 1, 6)])
def test_the_transformer_predicts_the_official_noise(backbone, name, frames, width):
    text = seeded("text", (2, 7, 12))
    text[1, 3:] = 0  # the authors' code was given a mask for these tokens
    noise = backbone.predict(seeded(name, (2, 4, frames, 4, width)), torch.tensor([999, 40]), Conditioning(text))
    assert_official(noise, f"noise {name}")


@pytest.mark.parametrize(("name", "frames", "height", "width"), CLIPS)
def test_the_vae_encodes_and_decodes_like_the_official_one(backbone, name, frames, height, width):
    pixels = seeded(name, (3, frames, height, width)).transpose(0, 1)
    assert_official(backbone.encode(pixels), f"latents {name}")
    latents = seeded(name, (1, 4, (frames + 3) // 4, height // 8, width // 8))
    assert_official(backbone.vae.decode(latents).sample[0], f"frames {name}")
