"""CUDA graphs. Without a GPU, torch's tracer records the operations, and like a graph replays them with no Python."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from magictime_core.backbones.loading import load_backbone
from magictime_core.ops.cuda_graphs import capture_graph
from training import cuda_graphs, network
from training.config import Config
from training.losses import Objective

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
def test_a_replayed_training_step_gives_the_gradients_of_the_plain_one(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(
            cuda_graphs, "capture_graph", lambda function, inputs, _: torch.no_grad()(make_fx(function)(*inputs))
        )
        for name in "graph_pool_handle", "max_memory_allocated", "memory_allocated":
            monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    backbone = load_backbone("mini", dtype=torch.float32)
    factors = network.named_parameters(network.set_up(backbone, ["spatial"], {}, Config()))
    words, objective = torch.randn(1, 77, 64, device=DEVICE, requires_grad=True), Objective(backbone, None, None, False)
    learning, clips = (
        [*factors.values(), words],
        [torch.randn(2, 1, 4, 1, side, 8, device=DEVICE) for side in (8, 8, 4, 8)],
    )

    def gradients(loss):
        found = []
        for number, (noisy, target) in enumerate(clips):  # `words` learns by way of an input, as the text encoder does
            timesteps, progress = torch.tensor([[200.0 * number]] * 2, device=DEVICE)
            found.append(torch.autograd.grad(0.5 * loss(noisy, timesteps, 2 * words, progress, target), learning))
        return found

    torch.testing.assert_close(gradients(objective.graphed), gradients(objective.error), rtol=1e-2, atol=1e-5)
    assert [graph is not None for graph in objective.graphed.graphs.values()] == [True, False]


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU.")
def test_a_graph_follows_its_inputs():
    first, second = torch.randn(2, 8, device=DEVICE)
    graph = capture_graph(torch.sin, [first])
    assert graph is not torch.sin
    torch.testing.assert_close([graph(first), graph(second)], [first.sin(), second.sin()])
