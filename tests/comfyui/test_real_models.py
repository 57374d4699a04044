"""Where real models differ from the small ones: half precision, quantised weights and the real VAE."""

import json
from fractions import Fraction

import pytest
import torch

from benchmarks.random_transformers import SMALL_WAN
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import write_adapter
from tests.harness.host_transformers import host_model
from tests.harness.workflows import error
from training.mini.footage import example

LAYER = "blocks.0.self_attn.q"
NAME = f"diffusion_model.{LAYER}"


@pytest.fixture(scope="module")
def wan():
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    return WanTransformer3DModel(text_dim=32, **SMALL_WAN)


def random_lora(size):
    """It changes each weight and bias by about `size`."""
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(4, 128, generator=generator), torch.randn(128, 4, generator=generator)
    return LoRA(down, up, size / 2, size * torch.randn(128, generator=generator))


def adapted(host, mini, model, lora):
    write_adapter(host.models / "magictime/one-layer.safetensors", Adapter("spatial", {NAME: lora}, "wan"))
    return host.call("MagicAdapterLoader", model=model, clip=mini.base_clip, spatial_adapter="one-layer.safetensors")[0]


@torch.inference_mode()
def loaded_weight(model, offloaded=False):
    import comfy.model_management
    import comfy.ops

    comfy.model_management.load_models_gpu([model])
    if offloaded:
        model.partially_unload(model.offload_device, model.model_size())
    layer = model.model.get_submodule(NAME)
    return comfy.ops.cast_bias_weight(layer, dtype=layer.bias.dtype, device=torch.device("cpu"))[0].float().clone()


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 3e-5), (torch.float16, 4e-6)])
def test_a_small_adapter_survives_half_precision(host, mini, wan, dtype, size, offloaded):
    model, lora = host_model("wan", wan), random_lora(size)
    model.model.to(dtype)
    before, wanted = loaded_weight(model), lora.added_to(torch.zeros(128, 128))

    def gain(after):
        return ((after - before) * wanted).sum() / wanted.square().sum()

    assert gain((before + wanted).to(dtype).float()) < 0.6  # what rounding to the nearest value would leave
    assert gain(loaded_weight(adapted(host, mini, model, lora), offloaded)) == pytest.approx(1, abs=0.1)


@torch.inference_mode()
def test_an_nvfp4_model_takes_an_adapter(host, mini, wan):
    import comfy.ops
    from comfy.quant_ops import QuantizedTensor

    packed = QuantizedTensor.from_float(wan.blocks[0].attn1.to_q.weight.detach(), "TensorCoreNVFP4Layout")
    weights = packed.state_dict(f"{LAYER}.weight")
    weights[f"{LAYER}.comfy_quant"] = torch.tensor(list(json.dumps({"format": "nvfp4"}).encode()), dtype=torch.uint8)
    model = host_model("wan", wan, comfy.ops.mixed_precision_ops({}, torch.float32), weights)
    assert model.model_state_dict()[f"{NAME}.weight"].shape == (128, 64)
    lora = random_lora(0.1)
    wanted = lora.added_to(loaded_weight(model))
    assert error(loaded_weight(adapted(host, mini, model, lora)), wanted) < 0.2  # four bits; without it, 0.9


def test_a_model_with_flat_packed_weights_takes_an_adapter(host, mini, wan):
    """The GGUF pack's layers hold blocks of bytes."""
    model = host_model("wan", wan)
    model.model.get_submodule(NAME).weight = torch.nn.Parameter(torch.zeros(128, 72, dtype=torch.uint8), False)
    assert f"{NAME}.weight" in adapted(host, mini, model, random_lora(0.1)).patches


@pytest.fixture(scope="module")
def round_trip(real_vae):
    """A picture, and what diffusers makes of it with the real VAE."""
    from diffusers import AutoencoderKL

    picture = torch.from_numpy(example("flower", "red", size=64)[-1:]) / 255
    with torch.no_grad():
        decoded = AutoencoderKL.from_pretrained(real_vae.parent)(2 * picture.movedim(-1, 1) - 1).sample
    return picture, (decoded[0].movedim(0, -1) / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-3)], ids=str)
def test_the_real_vae_encodes_and_decodes_in_the_sampler(
    host, mini, real_vae, round_trip, notices, monkeypatch, dtype, bound
):
    """float16 is left out because a CPU's convolutions crawl in it."""
    monkeypatch.setattr("comfy.model_management.vae_dtype", lambda *_: dtype)
    monkeypatch.setattr("folder_paths.get_full_path_or_raise", lambda *_: str(real_vae))
    (vae,), (picture, wanted) = host.call("VAELoader", vae_name="real.safetensors"), round_trip
    frames, _ = mini.run(vae=vae, start_image=picture, frames=2, steps=1)
    assert vae.vae_dtype == dtype and (frames[0] - wanted).abs().mean() < bound
    assert notices() == ["mini learned with a VAE of its own, so this one will give wrong colours and shapes."]


def test_odd_frames_save_at_the_rate_that_was_typed(host, tmp_path):
    import av

    video, images = host.call("MagicVideoLength", frames=torch.rand(2, 33, 51, 3), seconds=0.2, fps=29.97)
    video.save_to(str(tmp_path / "odd.mp4"))
    with av.open(tmp_path / "odd.mp4") as container:
        assert container.streams.video[0].average_rate == Fraction(2997, 100)
        assert [(frame.height, frame.width) for frame in container.decode(video=0)] == [(34, 52)] * len(images)
