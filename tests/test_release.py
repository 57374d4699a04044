"""The authors' real files, which these tests download (about 9 GB): every key must find its layer."""

import pytest
import torch

from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.text import TextEncoder
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.weights import release
from magictime_core.weights.adapter import weighted_layers
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.card import Architecture
from magictime_core.weights.checkpoint import read_checkpoint
from magictime_core.weights.hub import HubUnavailable
from magictime_core.weights.motion_files import read_motion_module

pytestmark = [pytest.mark.slow, pytest.mark.full_size, pytest.mark.timeout(0)]

PREFIXES = {
    "denoiser": "diffusion_model",
    "motion": "motion_module",
    "text_encoder": "text_encoders.clip_l.transformer.text_model",
}


def fetch(file):
    try:
        return release.fetch(file)
    except HubUnavailable as error:
        pytest.skip(str(error))


def empty(part):
    build = {"denoiser": UNet, "motion": MotionNetwork, "vae": Autoencoder, "text_encoder": TextEncoder}[part]
    with torch.device("meta"):
        return build(Architecture())


def shapes(tensors):
    return {key.removeprefix("text_model."): tensor.shape for key, tensor in tensors.items()}


@pytest.mark.parametrize("style", release.STYLES)
def test_each_style_has_exactly_the_weights_of_sd15(style):
    path = fetch(release.STYLES[style])
    for part in "denoiser", "vae", "text_encoder":
        assert shapes(read_checkpoint(path, part)) == shapes(empty(part).state_dict())


def test_the_motion_module_is_animatediff_v3():
    motion = read_motion_module(fetch(release.MOTION_MODULE))
    assert shapes(motion.tensors) == shapes(empty("motion").state_dict())
    assert motion.contains_temporal is False


@pytest.mark.parametrize(("kind", "scale"), [("spatial", 4), ("temporal", None), ("text", 1 / 32)])
def test_every_layer_of_each_adapter_fits(kind, scale):
    adapter = read_adapter(fetch(release.ADAPTERS[kind]), kind)
    parts = ["text_encoder"] if kind == "text" else ["denoiser", "motion"]
    layers = [weighted_layers(empty(part), PREFIXES[part]) for part in parts]
    adapter.check_fits({name: layer.weight.shape for part in layers for name, layer in part.items()})
    assert any(change.up.any() for change in adapter.layers.values())
    assert scale is None or {change.scale for change in adapter.layers.values()} == {scale}
