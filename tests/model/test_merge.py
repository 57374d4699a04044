import pytest
import torch
from torch import nn

from magictime_core.backbones.sd15.layers import group
from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter import Adapter, layers_with_parameters, merge


def block():
    module = group(norm=nn.LayerNorm(4), o=nn.Linear(4, 4))
    module.scale_shift_table = nn.Parameter(torch.randn(1, 6, 4))
    return module


def test_differences_reach_norms_biases_and_modulation():
    module = block()
    names = {"norm.weight": "b.norm.weight", "o.bias": "b.o.bias", "scale_shift_table": "b.modulation"}
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    differences = {theirs: torch.randn_like(before[ours]) for ours, theirs in names.items()}
    merge(Adapter("spatial", {}, differences=differences), layers_with_parameters(module, "b"), 0.5)
    for name, tensor in module.state_dict().items():
        torch.testing.assert_close(tensor, before[name] + (0.5 * differences[names[name]] if name in names else 0))


@pytest.mark.parametrize(("name", "message"), [("b.norm.weight", "another size"), ("b.other.bias", "does not have")])
def test_a_difference_that_has_no_place_is_refused(name, message):
    with pytest.raises(MagicTimeError, match=message):
        merge(Adapter("spatial", {}, differences={name: torch.ones(1)}), layers_with_parameters(block(), "b"))
