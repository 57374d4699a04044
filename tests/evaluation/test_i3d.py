"""I3D against stored outputs of pytorch-i3d's own code, on weights that depend only on their names."""

import pytest
import torch

from magictime_core.evaluation.i3d import i3d
from tests.backbones.seeded import seeded, seeded_weight

LOGITS = [4.21, -7.049, 3.5905, 4.859, 6.3328, -8.7588, -1.8444, 3.6293]  # every fiftieth


def weights(shapes):
    """Variances must be positive, and the gain keeps the input's signal alive through the ReLUs."""
    tensors = {name: seeded_weight(name, shape) * (1.4 if len(shape) == 5 else 1) for name, shape in shapes.items()}
    return {name: each + name.endswith("running_var") for name, each in tensors.items()}


@pytest.mark.slow
@torch.no_grad()
def test_it_computes_what_the_reference_does():
    network = i3d().eval()
    network.load_state_dict(
        weights({name: each.shape for name, each in network.state_dict().items() if each.ndim}), strict=False
    )
    assert network(seeded("clip", (1, 3, 16, 224, 224)))[0, ::50].tolist() == pytest.approx(LOGITS, abs=1e-3)
