"""Training with a VAE other than the checkpoint's."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, read_frames
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.fingerprint import fingerprint
from magictime_core.weights.vae import read_vae
from training.record import adapter_path

pytestmark = pytest.mark.slow
SHORT = {"stages": ["spatial"], "steps": 1}


def cached_latents(cache):
    return [load_file(path)["value"].float() for path in (cache / "latents").iterdir()]


def test_the_vae_is_part_of_the_cache_and_of_the_run(run, narrow, tmp_path):
    vae, cache = tmp_path / "other.safetensors", tmp_path / "cache"
    save_file({name: tensor * 0.9 for name, tensor in read_vae(narrow / "checkpoint.safetensors").items()}, vae)
    run(cache=cache, **SHORT)
    before = len(cached_latents(cache))
    with pytest.raises(MagicTimeError, match=r"vae was not set, and is other\.safetensors"):
        run(cache=cache, vae=str(vae), **SHORT)
    out = run(overwrite=True, cache=cache, vae=str(vae), **SHORT).out
    assert len({latents.sum().item() for latents in cached_latents(cache)}) == 2 * before
    named = {"vae": vae.name, "vae_hash": fingerprint(vae)}.items()
    assert named <= read_adapter(adapter_path(out, "spatial"), "spatial").base.items()
    assert named <= json.loads((out / "training.json").read_bytes())["stages"]["spatial"]["settings"].items()


@pytest.fixture(scope="module")
def real_clip(real_vae, clips, tmp_path_factory):
    """A folder with one clip, filmed if there is footage, and diffusers' latents for its first and last frames."""
    from diffusers import AutoencoderKL

    filmed = Path(os.environ.get("MAGICTIME_FOOTAGE", "-")).rglob("flower.mp4")
    path = Path(shutil.copy(next(filmed, clips / "one.mp4"), tmp_path_factory.mktemp("real clip")))
    frames = torch.from_numpy(read_frames(Clip(path), [0, probe(Clip(path)).frames - 1], (64, 64)))
    with torch.no_grad():
        latents = AutoencoderKL.from_pretrained(real_vae.parent).encode(frames.movedim(-1, 1) / 127.5 - 1)
    return path.parent, latents.latent_dist.mode()


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_real_vae_fills_the_cache_as_diffusers_would(run, real_vae, real_clip, tmp_path, precision):
    data, wanted = real_clip
    as_shot = {"frame_choice": "uniform", "crop_to_size": True, "caption": "a flower"}
    run(data=data, vae=str(real_vae), precision=precision, cache=tmp_path / "cache", **as_shot, **SHORT)
    found = cached_latents(tmp_path / "cache")
    errors = [min((ours[:, 0] - theirs).norm() / theirs.norm() for ours in found) for theirs in wanted]
    print(errors)
    assert max(errors) < max(1e-4, 4 * torch.finfo(getattr(torch, precision)).eps)
