"""A loss and its gradients as one CUDA graph. A fast GPU otherwise spends much of each step waiting for Python."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from magictime_core.ops.cuda_graphs import Function, capture_graph, signature
from magictime_core.util.devices import spare_memory

MAX_GRAPHS = 16


class Differentiated(torch.autograd.Function):
    """Puts a loss whose gradients are already known back into autograd. `packed` is the loss, then the gradients."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, *variables: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = packed[1:], [variable.shape for variable in variables]
        return packed[0].clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        parts = (ctx.gradients * weight).split([shape.numel() for shape in ctx.shapes])
        return None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes))


def parameters_behind(loss: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """What `loss` trains, other than by way of its inputs."""
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in inputs)}
    waiting: list[Any] = [loss.grad_fn]
    parameters = []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            parameters += [node.variable] if hasattr(node, "variable") else []
            waiting += [earlier for earlier, _ in node.next_functions]
    return parameters


class GraphedLoss:
    """Runs `loss` plainly the first time it meets a shape. From then on it replays it, if memory is plentiful."""

    def __init__(self, loss: Function) -> None:
        self.loss, self.pool = loss, torch.cuda.graph_pool_handle()
        self.parameters: list[Tensor] = []
        self.graphs: dict[Hashable, Function | None] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        shape = signature(inputs)
        if shape not in self.graphs:
            loss = self.loss(*inputs)
            if len(self.graphs) < MAX_GRAPHS:
                self.graphs[shape], self.parameters = None, parameters_behind(loss, inputs)
            return loss
        learning = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
        values = [tensor.detach() for tensor in inputs]
        replay = self.graphs[shape] = self.graphs[shape] or self.capture(values, learning)
        if replay is None:
            return self.loss(*inputs)
        return Differentiated.apply(replay(*values), *self.parameters, *(inputs[index] for index in learning))

    def capture(self, values: Sequence[Tensor], learning: Sequence[int]) -> Function | None:
        """A graph holds its memory for good, so there must be as much again for previews and other shapes."""
        device = values[0].device
        if spare_memory(device) < 2.5 * (torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)):
            return None

        def packed(*values: Tensor) -> Tensor:
            inputs = [value.detach().requires_grad_(index in learning) for index, value in enumerate(values)]
            loss = self.loss(*inputs)
            gradients = torch.autograd.grad(loss, [*self.parameters, *(inputs[index] for index in learning)])
            return torch.cat([tensor.float().flatten() for tensor in (loss.detach(), *gradients)])

        torch.cuda.empty_cache()
        return capture_graph(packed, values, self.pool)
