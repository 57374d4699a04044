"""Diffusers' UniPC for flow models, as a reference that is the same in every release that we allow."""

import inspect

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler


class EarlyUniPC(UniPCMultistepScheduler):
    """Early releases count down from 0.999 to 0. This gives them the sigmas of later ones, from 1 to 0.001."""

    def set_timesteps(self, count, device=None):
        super().set_timesteps(count, device)
        shift, sigmas = self.config.flow_shift, np.linspace(1, 0.001, count + 1)[:-1]
        sigmas = (shift * sigmas / (1 + (shift - 1) * sigmas)).clip(max=1 - 1e-6)
        self.sigmas, self.timesteps = torch.tensor([*sigmas, 0]).float(), torch.from_numpy(1000 * sigmas).long()


def flow_unipc(shift):
    is_early = "sigmas" not in inspect.signature(UniPCMultistepScheduler.set_timesteps).parameters
    kind = EarlyUniPC if is_early else UniPCMultistepScheduler
    return kind(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
