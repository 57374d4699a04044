"""The UNet with its motion modules, as sampling calls it: many times over, with weights that do not change."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ...ops.cuda_graphs import Function, capture_graph, signature
from ...ops.dispatch import best_ops
from ...ops.weights import Layer, Weights
from .forward import Control, Forward
from .motion import MotionNetwork

LIVE_ACTIVATIONS = 14  # peak memory, in multiples of one activation at the UNet's highest resolution
LAUNCH_BOUND_PIXELS = 2 * 16 * 48 * 48  # up to so many latent pixels, a CUDA graph saves waiting for Python
MAX_GRAPHS = 4


def activation_bytes(width: int, shape: Sequence[int], dtype: torch.dtype) -> int:
    """The peak memory of a pass over latents of `shape`, for a UNet whose first level has `width` channels."""
    return LIVE_ACTIVATIONS * width * shape[0] * shape[-2] * shape[-1] * dtype.itemsize


def weights_version(network: nn.Module) -> object:
    """A value that stays equal only while no weight changes or moves, which is how long a `Predictor` is valid."""
    # An adapter in training is a parametrisation, whose factors are not among the network's parameters.
    if any(map(is_parametrized, network.modules())) or any(weight.requires_grad for weight in network.parameters()):
        return object()
    return [(weight.data_ptr(), weight._version) for weight in network.parameters()]


class Predictor:
    """`Forward.unet` with the fastest operations, and CUDA graphs. Make a new one when weights change or move."""

    def __init__(self, unet: Layer, motion: MotionNetwork | None, weights: Weights, cuda_graphs: bool = True) -> None:
        self.unet, self.motion, self.weights, self.cuda_graphs = unet, motion, weights, cuda_graphs
        self.graphs: dict[Hashable, Function | None] = {}  # None after a first, warm-up call with that shape

    @torch.no_grad()
    def __call__(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        frames: int,
        copies: int = 1,
        control: Control | None = None,
    ) -> Tensor:
        forward, inputs = Forward(best_ops(latents.device, latents.dtype), self.weights), (latents, timesteps, text)

        def predict(latents: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
            return forward.unet(self.unet, self.motion, latents, timesteps, text, frames, copies, control)

        small = copies * latents[:, 0].numel() <= LAUNCH_BOUND_PIXELS
        if not (latents.is_cuda and small and self.weights.keep and self.cuda_graphs) or control:
            return predict(*inputs)
        shape = frames, copies, signature(inputs)
        if shape not in self.graphs:
            if len(self.graphs) == MAX_GRAPHS:
                self.graphs.clear()
            self.graphs[shape] = None
            return predict(*inputs)
        replay = self.graphs[shape] = self.graphs[shape] or capture_graph(predict, inputs)
        return replay(*inputs)
