"""A narrow random model and a few clips, small enough for a whole run to take seconds."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import load_file

from magictime_core.backbones.sd15 import text
from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.video.write import write_video
from magictime_core.weights.card import Architecture, Defaults, ModelCard
from magictime_core.weights.checkpoint import PREFIXES
from magictime_core.weights.container import write_weights
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.models import write_card
from magictime_core.weights.motion_files import write_motion_module

ROOT = Path(__file__).parents[2]
RUN = ROOT / "training/run.py"
NARROW = Architecture((32, 64), 1, 1, 2, (32, 32, 32, 32), 1, 32, 1, 2)


def write_narrow_model(folder):
    torch.manual_seed(0)
    parts = {"denoiser": UNet(NARROW), "vae": Autoencoder(NARROW), "text_encoder": text.TextEncoder(NARROW)}
    motion = MotionNetwork(NARROW)
    for parameter in [*parts["denoiser"].parameters(), *motion.parameters()]:
        if not parameter.any():  # a layer that starts at zero would hide all that comes before it
            parameter.data.normal_(std=0.05)
    prefixes = {**PREFIXES, "text_encoder": PREFIXES["text_encoder"] + "text_model."}
    tensors = {prefixes[part] + name: value for part in parts for name, value in parts[part].state_dict().items()}
    write_weights(folder / "checkpoint.safetensors", tensors, {})
    write_motion_module(folder / "motion_module.safetensors", motion.state_dict(), "noise")
    write_card(folder, ModelCard(NARROW, Defaults(64, 64, frames=4, steps=2), latent_scale=1.0))
    return folder


def write_clip(path, caption="a bar grows", frames=20, size=(64, 64), seed=0):
    width, height = size
    ground = np.kron(np.random.default_rng(seed).integers(0, 160, (4, 4, 3)), np.ones((height // 4, width // 4, 1)))
    pictures = np.repeat(ground[None], frames, axis=0).astype(np.uint8)
    for number, picture in enumerate(pictures):
        picture[height // 3 : height // 2, : width * (number + 1) // frames] = 255
    write_video(path, pictures, 8)
    if caption:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")


def write_clips(folder):
    write_clip(folder / "one.mp4", "a bar grows")
    write_clip(folder / "two.mp4", "a white bar “stretches” " + "on and " * 40, seed=1)
    write_clip(folder / "wide.mp4", "a wide bar grows", size=(96, 48), seed=2)
    write_clip(folder / "ordinary/still.mp4", "a bar", frames=30, seed=3)
    return folder


def quick(model, data, out, steps=3, stage=None, **settings):
    each = {"steps": steps, "batch": 3, "micro_batch": 2, "rank": 4, "learning_rate": 1e-2, **(stage or {})}
    plain = {"preset": "mini", "windows": 2, "keyframes": 2, "tracker": "none", "preview_every": 0}
    plain |= {"crop_to_size": False, "held_out": 0, "mirror": False, "keep_steps": 0, "autocast": False}
    stages = {kind: {**each, **settings.pop(kind, {})} for kind in ADAPTER_KINDS}
    return {"model": str(model), "data": str(data), "out": str(out), **plain, **stages, **settings}


def config_file(path, settings):
    path.write_text(yaml.safe_dump(settings), encoding="utf-8")
    return path


def run_trainer(*arguments, launcher=(), ok=True, **options):
    command = [sys.executable, *launcher, str(RUN), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert (done.returncode == 0) == ok, done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return done


def weights_in(out):
    return {
        f"{path.name}/{name}": tensor
        for path in sorted(out.glob("*_adapter.safetensors"))
        for name, tensor in load_file(path).items()
    }
