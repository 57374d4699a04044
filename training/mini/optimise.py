"""The base's step loop. A model this small spends its time launching kernels, so on a GPU a step is one CUDA graph."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from magictime_core.backbones.sd15.forward import Forward
from magictime_core.errors import MagicTimeError
from magictime_core.ops.weights import Affine, Layer, Weights

from .muon import Muon, is_matrix

log = logging.getLogger(__name__)
WARMUP = 20
DECAY = 0.7  # the rate falls to zero over this share of the steps
READ_EVERY = 20
LOG_EVERY = 500


@dataclass(frozen=True)
class Budget:
    steps: int
    batch: int
    learning_rate: float


class CastWeights(Weights):
    """Float32 weights, read in the activations' type. Autocast would widen every norm's output again."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def read(self, layer: Layer) -> Affine:
        return Affine(layer.weight.to(self.dtype), None if layer.bias is None else layer.bias.to(self.dtype))


def working_precision(device: torch.device) -> tuple[Forward, torch.dtype]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return Forward(weights=CastWeights(dtype)), dtype


def random_rows(pool: Tensor, count: int) -> Tensor:
    return torch.randint(len(pool), (count,), device=pool.device)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(3):  # kernels are chosen, and the optimiser's state made, before the capture
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def optimise(
    name: str, parameters: Iterable[nn.Parameter], loss_of_batch: Callable[[], Tensor], budget: Budget
) -> None:
    """`loss_of_batch` draws its own batch, on the device and without waiting for it."""
    parameters = list(parameters)
    rate = torch.zeros((), device=parameters[0].device)
    muon, others = Muon(filter(is_matrix, parameters)), [p for p in parameters if not is_matrix(p)]
    adam = torch.optim.Adam(others, rate, (0.9, 0.98), fused=True, capturable=rate.is_cuda)

    def update() -> Tensor:
        adam.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        adam.step()
        muon.step(rate)
        return loss.detach()

    step = captured(update) if rate.is_cuda else update
    for done in range(budget.steps):
        rate.fill_(budget.learning_rate * min((done + 1) / WARMUP, 1, (1 - done / budget.steps) / DECAY))
        loss = step()
        if done % READ_EVERY == 0 and not loss.isfinite():
            raise MagicTimeError(f"Training the {name} diverged at step {done}. Lower its learning rate.")
        if done % LOG_EVERY == 0:
            log.info("%s %d/%d  loss %.4f", name, done, budget.steps, loss.item())
