"""Muon (Jordan et al. 2024): momentum, made orthogonal. torch's takes no convolutions, and is slow on a CPU."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
ITERATIONS = 4


def is_matrix(parameter: Tensor) -> bool:
    """Biases, norms and the narrow layers at a network's ends do better with Adam."""
    return parameter.ndim > 1 and min(len(parameter), parameter.shape[1]) >= 32


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring the singular values of [n, rows, columns] near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon:
    """Its updates are scaled to the size of Adam's, so that one rate serves both."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            self.by_shape[parameter.flatten(1).shape].append(parameter)
        self.momenta = [same[0].new_zeros(len(same), *shape) for shape, same in self.by_shape.items()]

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for (shape, same), momentum in zip(self.by_shape.items(), self.momenta):
            gradients = torch.stack([p.grad.flatten(1) for p in same if p.grad is not None])
            direction = gradients.lerp_(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            for parameter, update in zip(same, orthogonalised(direction) * (0.2 * max(shape) ** 0.5 * rate)):
                parameter -= update.view_as(parameter)
                parameter.grad = None
