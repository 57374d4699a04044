"""VAEs in every layout, and a real one against diffusers."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from magictime_core.backbones.sd15 import pictures
from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.forward import Forward
from magictime_core.errors import MagicTimeError
from magictime_core.ops.dispatch import best_ops
from magictime_core.weights.card import Architecture
from magictime_core.weights.checkpoint import read_checkpoint
from magictime_core.weights.models import card_of, locate
from magictime_core.weights.summary import summarise
from magictime_core.weights.vae import locate_vae, read_vae
from tests.harness.hub import only_hub
from tests.weights.samples import UNET, save

FILE = "diffusion_pytorch_model.safetensors"
OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
LINEAR_NAMES = {"attn_1.q": "attn_1.to_q", "attn_1.k": "attn_1.to_k", "attn_1.v": "attn_1.to_v", "proj_out": "to_out.0"}


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return tensors


@pytest.fixture(scope="module")
def single_file():
    return read_vae(locate("mini").checkpoint)


@pytest.mark.slow
def test_every_layout_reads_alike(tmp_path, single_file):
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    theirs = convert_ldm_vae_checkpoint(single_file, {"down_block_types": range(4), "up_block_types": range(4)})
    flat = {key: tensor.squeeze() if "attn_1" in key else tensor for key, tensor in single_file.items()}
    checkpoint = {f"first_stage_model.{key}": tensor for key, tensor in renamed(flat, LINEAR_NAMES).items()}
    sources = [
        save(tmp_path / "a.pt", {"state_dict": single_file | {"loss.logvar": torch.tensor(torch.nan)}}),
        save(tmp_path / "vae" / FILE, {key: tensor.contiguous() for key, tensor in theirs.items()}),
        tmp_path,
        tmp_path / "vae",
        save(tmp_path / "old/diffusion_pytorch_model.bin", renamed(theirs, OLD_NAMES)).parent,
        save(tmp_path / "a.safetensors", checkpoint | {f"{UNET}input_blocks.0.0.weight": torch.ones(32, 4, 3, 3)}),
    ]
    for source in sources:
        files = locate("mini", vae=source)
        torch.testing.assert_close(read_vae(files.vae), single_file, atol=0, rtol=0)
        assert files.card == card_of("mini")
    torch.testing.assert_close(read_checkpoint(sources[-1], "vae"), single_file)
    assert [summarise(source)["kind"] for source in sources[:2]] == ["vae", "vae"]


def test_what_is_no_sd15_vae_is_named(tmp_path, single_file):
    save(tmp_path / "xl" / FILE, single_file).with_name("config.json").write_text(json.dumps({"scaling_factor": 0.13}))
    shallow = {key: tensor for key, tensor in single_file.items() if not key.startswith("encoder.down.3")}
    for source, message in [
        (tmp_path / "xl", "such as SDXL"),
        (save(tmp_path / "sdxl_vae.safetensors", single_file), "such as SDXL"),
        (save(tmp_path / "ae.safetensors", {"decoder.conv_in.weight": torch.ones(8, 16, 3, 3)}), "such as FLUX"),
        (save(tmp_path / "shallow.safetensors", shallow), "3 levels"),
        (locate("mini").motion_module, "belongs in --motion-module"),
        ("models/misspelt.safetensors", "does not exist"),
        (tmp_path, "is a folder"),
    ]:
        with pytest.raises(MagicTimeError, match=message):
            locate("mini", vae=source)


def test_a_repository_without_a_vae_or_out_of_reach_is_named(tmp_path):
    with only_hub(tmp_path) as hub:
        with pytest.raises(MagicTimeError, match=r"a/b is no file or folder.*no VAE"):
            locate_vae("a/b")
        hub.refusal = 403
        with pytest.raises(MagicTimeError, match=r"a/b is no file or folder.*(403|refuses)"):
            locate_vae("a/b")


@pytest.fixture(scope="module")
def reference(real_vae):
    """A frame, a photograph if there is one, with diffusers' latents for it and its picture from those."""
    from diffusers import AutoencoderKL

    photos = sorted(Path(os.environ.get("MAGICTIME_REAL", "-")).glob("bananas/*/*"))
    with Image.open(photos[0] if photos else Path(__file__).parents[2] / "docs/images/mini.gif") as image:
        frame = torch.from_numpy(np.array(image.convert("RGB").resize((32, 32)))).movedim(-1, 0)[None] / 127.5 - 1
    theirs = AutoencoderKL.from_pretrained(real_vae.parent)
    with torch.no_grad():
        latents = theirs.encode(frame).latent_dist.mode()
        return frame, latents, theirs.decode(latents).sample.movedim(1, -1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_real_vae_gives_what_diffusers_gives(real_vae, reference, dtype, caplog):
    frame, latents, picture = reference
    sizes = locate("mini", vae=real_vae).card.architecture
    assert sizes.vae_widths == Architecture().vae_widths and "expect wrong colours" in caplog.text
    with torch.device("meta"):
        vae = Autoencoder(sizes)
    vae.load_state_dict({name: tensor.to(dtype) for name, tensor in read_vae(real_vae).items()}, assign=True)
    forward = Forward(best_ops(torch.device("cpu"), dtype))
    results = pictures.encode(forward, vae, frame.to(dtype)), pictures.decode(forward, vae, latents.to(dtype))
    for ours, theirs in zip(results, (latents, picture)):
        assert (ours - theirs).norm() / theirs.norm() < max(1e-5, 2 * torch.finfo(dtype).eps)
