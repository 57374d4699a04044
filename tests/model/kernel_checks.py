"""Each Triton kernel against its torch twin. Run by test_kernels.py: on a GPU if there is one, else interpreted."""

import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from magictime_core.backbones.sd15.forward import Forward
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.ops import dispatch, torch_ops, triton_ops
from magictime_core.ops.kernels import hopper
from magictime_core.ops.weights import Affine, Norm
from magictime_core.weights.card import Architecture

DEVICE, DTYPE, TOLERANCE = ("cuda", torch.float16, 3e-3) if torch.cuda.is_available() else ("cpu", torch.float32, 2e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rand(*shape, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(DEVICE, DTYPE)


def norm(width):
    return Norm(rand(width, scale=0.2, mean=1), rand(width), 1e-5)


def affine(inputs, outputs):
    return Affine(rand(outputs, inputs, scale=inputs**-0.5), rand(outputs))


def doubled(value):
    if isinstance(value, tuple):
        return type(value)(*map(doubled, value))
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_close(found, wanted, tolerance=TOLERANCE):
    assert found.shape == wanted.shape
    assert (found.double() - wanted).norm() <= tolerance * wanted.norm()


def assert_twins(name, x, *arguments):
    """The results agree, with and without autograd, and so do the gradients."""
    exact, ours = x.double().requires_grad_(), x.clone().requires_grad_()
    wanted = getattr(torch_ops, name)(exact, *map(doubled, arguments))
    with torch.no_grad():
        assert_close(getattr(triton_ops, name)(x.clone(), *arguments), wanted)
    found, dy = getattr(triton_ops, name)(ours, *arguments), rand(*wanted.shape)
    assert_close(found, wanted)
    found.backward(dy)
    wanted.backward(dy.double())
    assert_close(ours.grad, exact.grad)


@pytest.mark.parametrize(
    ("shape", "silu", "rows"), [((2, 5, 3, 320), True, 2), ((1, 19, 15, 96), False, 0), ((2, 2, 2, 1280), True, 1)]
)
def test_group_norm(shape, silu, rows):
    assert_twins("group_norm", rand(*shape, mean=3), norm(shape[-1]), silu, rand(rows, shape[-1]) if rows else None)


@pytest.mark.parametrize("extras", [False, True])
def test_layer_norm(extras):
    assert_twins("layer_norm", rand(6, 7, 320), norm(320), *([rand(320), rand(3, 320)] if extras else []))


@pytest.mark.parametrize(("frames", "size"), [(16, 40), (3, 32), (24, 160)])
def test_frame_attention(frames, size):
    assert_twins("frame_attention", rand(2 * frames, 3, 3 * 2 * size), frames, 2)


@pytest.mark.parametrize("width", [64, 96, 320])
def test_geglu_and_residual(width):
    x = rand(3, 47, width, scale=2)
    assert_twins("geglu", x, affine(width, 8 * width))
    assert_twins("add_bias", x, rand(3, 47, width), rand(width))


@pytest.mark.parametrize("width", [96, 320])
def test_geglu_for_hopper(width):
    x, layer = rand(3, 47, width, scale=2), affine(width, 8 * width)
    assert_close(hopper.project(x, layer), torch_ops.geglu(x.double(), doubled(layer)))


@pytest.fixture
def probe(monkeypatch):
    """The check at start-up. Triton's interpreter would multiply the bits of bfloat16 matrices, so they are widened."""
    dot = InterpreterBuilder.create_dot

    def widened_dot(builder, *operands):
        widened = [builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in operands[:2]]
        return dot(builder, *widened, *operands[2:])

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened_dot)
    return lambda dtype, training: dispatch.checked_ops.__wrapped__(torch.device(DEVICE), dtype, training)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_kernel_passes_the_check_at_start_up(probe, dtype):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert probe(dtype, False) is triton_ops
    assert probe(dtype, True) is triton_ops
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", list(dispatch.examples(torch.device("cpu"), torch.float16)))
@pytest.mark.parametrize(
    ("spoil", "training"),
    [(lambda y: y * 1.1, False), (lambda y: y * torch.nan, False), (lambda y: 2 * y - y.detach(), True)],
)
def test_a_kernel_with_wrong_results_or_gradients_is_not_used(probe, monkeypatch, caplog, name, spoil, training):
    for each in dispatch.examples(torch.device("cpu"), torch.float16):
        monkeypatch.setattr(triton_ops, each, getattr(torch_ops, each))
    monkeypatch.setattr(triton_ops, name, lambda *arguments: spoil(getattr(torch_ops, name)(*arguments)))
    assert probe(torch.bfloat16, training) is torch_ops
    assert f"{name} gives wrong results" in caplog.text


def test_group_norm_by_sums():
    x, layer, add = rand(4, 5, 3, 64, mean=2).half(), Norm(rand(64).half(), rand(64).half(), 1e-5), rand(2, 64).half()
    wanted = torch_ops.group_norm(x.double(), doubled(layer), True, add.double())
    assert_close(torch_ops.group_norm_by_sums(x, layer, True, add), wanted, 1e-3)


@torch.no_grad()
def test_a_whole_guided_pass():
    sizes = Architecture(widths=(32,), attention_levels=1, blocks_per_level=1, heads=1, text_width=32)
    networks = UNet(sizes).to(DEVICE, DTYPE), MotionNetwork(sizes).to(DEVICE, DTYPE)
    latents, step, text = rand(2, 4, 3, 2), torch.tensor([500], device=DEVICE), rand(2, 5, 32)
    found = Forward(triton_ops).unet(*networks, latents, step, text, frames=2, copies=2)
    exact = [network.double() for network in networks]
    assert_close(
        found, Forward().unet(*exact, latents.double().repeat(2, 1, 1, 1), step, text.double(), 2), 3 * TOLERANCE
    )
