"""The UNet with its motion modules, as sampling calls it: many times over, with weights that do not change."""

import torch
from torch import Tensor

from .forward import Control, Forward
from .layers import Layer
from .motion import MotionNetwork
from .tuning import best_ops
from .weights import Weights


class Predictor:
    """`Forward.unet` at its fastest. Make a new one when weights change or move."""

    def __init__(self, unet: Layer, motion: MotionNetwork | None, weights: Weights) -> None:
        self.unet, self.motion, self.weights = unet, motion, weights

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
        forward = Forward(best_ops(latents.device, latents.dtype), self.weights)
        return forward.unet(self.unet, self.motion, latents, timesteps, text, frames, copies, control)
