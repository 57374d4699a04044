"""Holding frames of a clip to given pictures, with a model that never learned to."""

from collections.abc import Mapping

import torch
from torch import Tensor

Keyframes = Mapping[int, Tensor]  # latents [channels, height, width], by the number of their latent frame


def with_keyframes(latents: Tensor, keyframes: Keyframes) -> Tensor:
    result = latents.clone()
    for number, keyframe in keyframes.items():
        result[:, number] = keyframe
    return result


def corrected(denoised: Tensor, keyframes: Keyframes) -> Tensor:
    """An estimate of the clip, with its keyframes put right and the other frames moved along with them.

    The model is wrong about neighbouring frames in much the same way. The correction fades to nothing at the far
    end, which is left to the model: so the change survives, and no error is handed on from chapter to chapter.
    """
    if not keyframes:
        return denoised
    count, result = denoised.shape[1], denoised
    for number, keyframe in keyframes.items():
        nearness = 1 - (torch.arange(count).to(denoised).view(-1, 1, 1) - number).abs() / (count - 1)
        result = result + nearness * (keyframe - denoised[:, number])[:, None]
    return with_keyframes(result, keyframes)  # exactly, whatever the rounding
