"""The shortcuts that training and sampling take on a CPU give what the plain way gives."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.peer import RandomSD15, peer_text_encoder
from magictime_core.backbones.local import Conditioning
from magictime_core.backbones.sd15 import forward, text
from magictime_core.ops import checkpointing, torch_ops
from magictime_core.ops.linear import linear
from magictime_core.weights.card import Architecture
from training import network
from training.config import Config

SIZES = Architecture(
    widths=(64, 64), attention_levels=1, blocks_per_level=1, heads=2, text_width=64, text_layers=2, text_heads=2
)


def with_gradient(function, x):
    y = function(x := x.clone().requires_grad_())
    return y, *torch.autograd.grad(y, x, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("pixels", [(2, 3, 5), (3, 18, 21)])
def test_a_wide_convolution_and_its_gradient(pixels):
    x, weight = torch.randn(*pixels, 192), torch.randn(200, 192, 3, 3) / 40
    wanted = with_gradient(lambda x: F.conv2d(x.movedim(-1, 1), weight, padding=1).movedim(1, -1), x)
    torch.testing.assert_close(with_gradient(lambda x: torch_ops.convolve(x, weight), x), wanted, atol=2e-4, rtol=0)


def test_a_large_product_and_its_gradient():
    x, weight, bias = torch.randn(3, 200, 90).mT, torch.randn(400, 200)[100:] / 14, torch.randn(300)
    wanted = with_gradient(lambda x: F.linear(x, weight, bias), x)
    torch.testing.assert_close(with_gradient(lambda x: linear(x, weight, bias), x), wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["spatial", "temporal"])
def test_going_through_the_factors_gives_the_gradients_of_merged_weights(monkeypatch, kind):
    backbone = RandomSD15(SIZES, torch.device("cpu"), torch.float32)
    factors = network.named_parameters(network.set_up(backbone, [kind], {}, Config(**{kind: {"rank": 4}}))).values()
    for factor in factors:
        torch.nn.init.normal_(factor, std=0.1)
    inputs = torch.randn(1, 4, 2, 8, 8), torch.tensor([500]), Conditioning(torch.randn(1, 77, 64))
    found = torch.autograd.grad(backbone.predict(*inputs).square().sum(), [*factors])
    monkeypatch.setattr(forward, "through_factors", lambda *_: False)
    wanted = torch.autograd.grad(backbone.predict(*inputs).square().sum(), [*factors])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("spare", "passes"), [(float("inf"), 1), (0, 2)])
def test_attention_is_computed_once_while_memory_allows_and_the_gradients_are_the_same(monkeypatch, spare, passes):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, given=(), named=None):
            names.append(operation.__name__)
            return operation(*given, **named or {})

    def block(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos()).tanh()

    names, x = [], torch.randn(1, 2, 9, 8)
    monkeypatch.setattr(checkpointing, "spare_memory", lambda _: spare)
    with Counter():
        found = with_gradient(lambda x: checkpointing.checkpointed(block, x), x)
    torch.testing.assert_close(found, with_gradient(block, x), atol=0, rtol=0)
    assert sum("attention" in name and "backward" not in name for name in names) == passes


def test_the_text_encoder_is_clips():
    ours, theirs = text.TextEncoder(SIZES), peer_text_encoder(SIZES).eval()
    getattr(theirs, "text_model", theirs).load_state_dict(ours.state_dict())
    ids, _ = text.tokenize([("a red flower blooms", 1)])
    torch.testing.assert_close(ours(ids), theirs(ids).last_hidden_state)
