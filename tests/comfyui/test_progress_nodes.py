"""The nodes tell a model the progress as the command does, and leave adapter T out without the tags."""

import pytest
import torch

from magictime_core import Pipeline
from magictime_core.diffusion.prompts import TAGS
from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import write_adapter
from tests.backbones.seeded import seeded
from tests.comfyui.test_directed_nodes import OPTIONS, assert_same, images
from tests.comfyui.test_transformer_sampler import COG, FRAMES, SIDE, TEXT, Both
from tests.harness.workflows import NO_FILES, PROMPT, error, on_host_route
from training.mini.footage import example

pytestmark = pytest.mark.slow
ASKS = [{"progress": "1 -> 0 @40% -> 0.5"}, {"tags": "off"}, {}]  # in this order, so that T has to come back


def write_temporal(host, backbone):
    """A random adapter T, on one layer, with a token."""
    name, layer = next(iter(backbone.targets("temporal").items()))
    lora = LoRA(seeded("down", (2, layer.weight.shape[1])), seeded("up", (len(layer.weight), 2)))
    path, family = host.models / "magictime" / f"token-{backbone.spec.family}.safetensors", backbone.spec.family
    path.parent.mkdir(exist_ok=True)
    table = 3 * seeded("token", (5, backbone.token_width))
    write_adapter(path, Adapter("temporal", {name: lora}, family, TAGS, progress=table))
    return path


@pytest.fixture(scope="module")
def token_file(host):
    return write_temporal(host, Pipeline.from_pretrained("mini").backbone)


def test_on_sd15_the_nodes_give_the_commands_clip(mini, token_file):
    model, clip = mini.adapted(temporal_adapter=token_file.name)
    command = Pipeline.from_pretrained("mini", adapters=token_file, device="cpu")
    for ask in ASKS:
        frames, _ = mini.run(model, positive=mini.encode(clip=clip, **ask)[0])
        assert_same(frames, command(PROMPT, **OPTIONS | ask).frames)
    footage = example("flower", "red")
    frames, _ = mini.run(model, positive=mini.encode(clip=clip)[0], restyle=images(footage), restyle_strength=0.9)
    assert_same(frames, command(PROMPT, restyle=footage, restyle_strength=0.9, **OPTIONS).frames)


def test_the_stock_sampler_follows_the_curve_on_both_routes(mini, token_file):
    model, clip = mini.adapted(temporal_adapter=token_file.name)
    even, reverse = (mini.encode(clip=clip, progress=curve)[0] for curve in ("auto", "reverse"))
    tuned = mini.stock_latents(model, positive=reverse)
    assert error(mini.stock_latents(on_host_route(model), positive=reverse), tuned) < 1e-3
    assert error(mini.stock_latents(model, positive=even), tuned) > 1e-2
    stock = mini.host.call("CLIPTextEncode", clip=clip, text=f"{TAGS}, {PROMPT}")[0]
    torch.testing.assert_close(mini.stock_latents(model, positive=stock), mini.stock_latents(model, positive=even))
    with pytest.raises(MagicTimeError, match="an adapter T that learned progress"):
        mini.stock_latents(mini.adapted(temporal_adapter="none")[0], positive=reverse)


@pytest.mark.parametrize("variant", [TEXT, COG])
def test_on_a_transformer_the_nodes_give_the_commands_clip(host, tmp_path, variant):
    both = Both(host, variant, tmp_path)
    path, clips = write_temporal(host, both.pipeline.backbone), []
    files = NO_FILES | {"temporal_adapter": path.name}
    model, clip = host.call("MagicAdapterLoader", model=both.experts[0], clip=both.clip, **files)
    command = Pipeline.from_pretrained(tmp_path, adapters=path, device="cpu")
    for ask in ASKS:
        positive, negative = host.call("MagicTextEncode", clip=clip, prompt=PROMPT, **ask)
        clips.append(both.node(model=model, positive=positive, negative=negative)[0])
        assert_same(clips[-1], command(PROMPT, size=SIDE, seed=3, steps=3, frames=FRAMES, **ask).frames)
    assert (clips[0] - clips[2]).abs().max() > 0.02
