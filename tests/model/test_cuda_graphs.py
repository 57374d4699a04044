"""What surrounds a CUDA graph. Without a GPU, the function itself stands where its graph would."""

import pytest
import torch

from magictime_core.ops.cuda_graphs import capture_graph
from training import cuda_graphs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_a_replayed_loss_gives_the_gradients_of_the_plain_one(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda_graphs, "capture_graph", lambda function, *_: function)
        for name in "graph_pool_handle", "max_memory_allocated", "memory_allocated":
            monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    torch.manual_seed(0)
    inner, outer = (torch.randn(4, 4, device=DEVICE, requires_grad=True) for _ in range(2))

    def loss(x, text):
        return (x @ inner @ text).tanh().mean()

    def gradients(function, batches):
        for x in batches:  # micro-batches add up, and `outer` learns by way of an input, as the text encoder does
            (0.5 * function(x, outer * 2)).backward()
        found, inner.grad, outer.grad = (inner.grad, outer.grad), None, None
        return found

    batches, replayed = [torch.randn(rows, 4, device=DEVICE) for rows in (3, 3, 5, 3, 5)], cuda_graphs.GraphedLoss(loss)
    torch.testing.assert_close(gradients(replayed, batches), gradients(loss, batches))
    assert len(replayed.graphs) == 2 and all(replayed.graphs.values())


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU.")
def test_a_graph_follows_its_inputs():
    first, second = torch.randn(2, 8, device=DEVICE)
    graph = capture_graph(torch.sin, [first])
    assert graph is not torch.sin
    torch.testing.assert_close([graph(first), graph(second)], [first.sin(), second.sin()])
