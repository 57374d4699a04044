"""A small adapter must act in half precision as it does in float32.

A result in half precision has a rounding error about as large as such an adapter's effect, so effects are not compared
value by value. The gain says how much of the true effect arrives; the error is compared with the bare model's own.
"""

import copy

import pytest
import torch
from torch import nn

from magictime_core.backbones.sd15.forward import Forward
from magictime_core.backbones.sd15.layers import group
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.predictor import weights_version
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.errors import MagicTimeError
from magictime_core.ops.rounding import round_stochastically
from magictime_core.util.devices import choose_precision, spare_memory
from magictime_core.weights.adapter import Adapter, LoRA, merge, weighted_layers
from magictime_core.weights.card import Architecture
from training.adapters import TrainableLoRA, attach, new_lora, store_in_eight_bits

HALVES = [torch.bfloat16, torch.float16]
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def t5():
    """Its weights are as large as the real encoders', and its norms as small."""
    from transformers import UMT5Config, UMT5EncoderModel

    sizes = UMT5Config(vocab_size=300, d_model=128, d_kv=32, num_heads=4, d_ff=128, num_layers=2, dropout_rate=0.0)
    network, ids = UMT5EncoderModel(sizes).eval(), torch.randint(300, (8, 48))
    for name, weight in network.named_parameters():
        weight.data.normal_(*((0.1, 0.01) if "layer_norm" in name else (0, 0.1 if ".q." in name else 0.5)))
    return network, lambda network: network(ids).last_hidden_state.float()


def sd15():
    sizes = Architecture(widths=(64,), attention_levels=1, blocks_per_level=1, heads=2, text_width=32)
    latents, text = torch.randn(8, 4, 12, 12), torch.randn(2, 5, 32)

    def run(network):
        like, steps = network.unet.out[2].bias, torch.tensor([900, 100])
        return Forward().unet(network.unet, network.motion, latents.to(like), steps, text.to(like), 4).float()

    return group(unet=UNet(sizes), motion=MotionNetwork(sizes)), run


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 64, "text_dim": 32}
    latents, text = torch.randn(4, 16, 3, 12, 12), torch.randn(4, 5, 32)

    def run(network):
        like = network.patch_embedding.weight
        return network(latents.to(like), torch.tensor([900, 600, 300, 100]), text.to(like)).sample.float()

    return WanTransformer3DModel(**sizes).eval(), run


@torch.no_grad()
def adapter_for(network, size):
    """It changes each linear layer's weight by the share `size`."""
    layers = {}
    for name, layer in weighted_layers(network, "").items():
        if isinstance(layer, nn.Linear):
            down, up = torch.randn(4, layer.in_features), torch.randn(layer.out_features, 4)
            layers[name] = LoRA(down, up, size * float(layer.weight.norm() / (up @ down).norm()))
    return Adapter("text", layers)


def learned_adapter(network, run, size):
    """As small, but along a loss's gradient, as after a short training. So its effect stands out of the noise."""
    layers = {name: layer for name, layer in weighted_layers(network, "").items() if isinstance(layer, nn.Linear)}
    with torch.enable_grad():
        loss = (y := run(network)).mul(torch.randn_like(y)).sum()
        gradients = torch.autograd.grad(loss, [layer.weight for layer in layers.values()])
    loras = {}
    for (name, layer), gradient in zip(layers.items(), gradients):
        down = torch.svd_lowrank(gradient, 4)[2].T
        up = gradient @ down.T
        loras[name] = LoRA(down, up, size * float(layer.weight.norm() / up.norm()))
    return Adapter("text", loras)


def merged(network, adapter):
    merge(adapter, weighted_layers(network, ""))


def in_training(network, adapter):
    for name, lora in adapter.layers.items():
        attach(TrainableLoRA(lora, CPU), network.get_submodule(name))


@torch.no_grad()
def gain_and_error(model, dtype, size, apply):
    network, run = model()
    half = network.to(dtype)
    exact = copy.deepcopy(half).float()
    adapter, exact_before, half_before = learned_adapter(exact, run, size), run(exact), run(half)
    merged(exact, adapter)
    apply(half, adapter)
    wanted, found = run(exact), run(half)
    effect = wanted - exact_before
    gain = ((found - half_before) * effect).sum() / effect.square().sum()
    return gain, (found - wanted).norm() / (half_before - exact_before).norm()


@pytest.mark.parametrize("apply", [merged, in_training])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 3e-3), (torch.bfloat16, 1e-3), (torch.float16, 1e-4)])
@pytest.mark.parametrize("model", [t5, sd15, wan])
def test_a_small_adapter_has_its_whole_effect(model, dtype, size, apply):
    gain, error = gain_and_error(model, dtype, size, apply)
    print(f"gain {gain:.2f}, error {error:.2f}")
    assert 0.9 < gain < 1.1 and error < 1.5


@pytest.mark.parametrize("dtype", HALVES)
def test_small_changes_stack_even_if_they_are_alike(dtype):
    network = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).to(dtype).requires_grad_(False)
    size, before = torch.finfo(dtype).eps / 20, [layer.weight.float() for layer in network]
    lora = adapter_for(network[:1], size).layers["0"]
    change = lora.scale * lora.up @ lora.down
    for _ in range(10):
        merged(network, Adapter("text", {"0": lora}, differences={"1.weight": change}))
    for layer, weight in zip(network, before):
        assert ((layer.weight - weight) * change).sum() / change.square().sum() == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("apply", [merged, in_training])
def test_offloading_and_gradient_checkpointing_change_nothing(apply):
    network, run = wan()
    apply(network.bfloat16(), adapter_for(network, 3e-3))
    wanted = run(network)
    network.enable_gradient_checkpointing()
    network.enable_group_offload(CPU, CPU, offload_type="leaf_level")
    (found := run(network)).sum().backward()
    assert found.equal(wanted)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [1e-5, 1e-4, 3e-3, 0.1])
def test_rounding_is_right_on_average_and_never_a_step_out(dtype, size):
    weights = (torch.randn(2**21) / 2).to(dtype).float()
    change = torch.randn(2**21) * size / 2
    moved = torch.cat([round_stochastically(part, dtype) for part in (weights + change).chunk(32)]) - weights
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)
    assert ((moved - change).abs() <= torch.finfo(dtype).eps * (weights + change).abs() + 1e-7).all()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_rounding_keeps_every_value_that_fits(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    rounded = round_stochastically(values.float().clone(), dtype)
    torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("on_output", [False, True])
@pytest.mark.parametrize("called", [False, True])
def test_gradients_are_those_of_float32(dtype, eight_bit, on_output, called):
    layer, x, dy = nn.Linear(64, 48).to(dtype).requires_grad_(False), torch.randn(3, 20, 64), torch.randn(3, 20, 48)
    up, results = torch.randn(48, 4) / 20, []
    for precision in torch.float32, dtype:
        own, lora = copy.deepcopy(layer).to(precision), new_lora(layer.weight, 4, on_output, "seed")
        lora.up.data.copy_(up)
        if eight_bit:
            store_in_eight_bits(own)
        attach(lora, own)
        y = own(x.to(precision)) if called else nn.functional.linear(x.to(precision), own.weight, own.bias)
        results.append([y.float(), *torch.autograd.grad(y, [lora.down, lora.up], dy.to(y))])
    for wanted, found in zip(*results):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_predictor_is_stale_after_a_merge_and_while_an_adapter_learns():
    network = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False)
    before = weights_version(network)
    assert weights_version(network) == before
    merged(network, adapter_for(network, 0.1))
    assert weights_version(network) != before
    in_training(network, adapter_for(network, 0.1))
    assert weights_version(network) != weights_version(network)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("native", [False, True])
def test_t5_is_never_in_float16(monkeypatch, native, training):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    usual = torch.bfloat16 if native else torch.float16
    assert choose_precision("wan", CUDA, None, training) == (usual, torch.bfloat16, torch.float32)
    assert choose_precision("cogvideox", CUDA, torch.float16, training).text_encoder == torch.bfloat16
    assert set(choose_precision("sd15", CUDA, None, training)) == {usual if training else torch.float16}
    assert set(choose_precision("cogvideox", CPU, None, training)) == {torch.float32}
    if not native:
        with pytest.raises(MagicTimeError, match="no bfloat16"):
            choose_precision("wan", CUDA, torch.bfloat16, training)


def test_spare_memory_on_a_torch_that_cannot_report_a_cap(monkeypatch):
    monkeypatch.delattr(torch.cuda, "get_per_process_memory_fraction")
    for name, answer in {"mem_get_info": (50, 100), "memory_reserved": 30, "memory_allocated": 20}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert spare_memory(torch.device("cuda:0")) == 60
