"""Holding frames of a clip to given pictures, with a model that never learned to."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .stages import shares

Keyframes = Mapping[int, Tensor]  # latents [channels, height, width], by the number of their latent frame


def with_keyframes(latents: Tensor, keyframes: Keyframes) -> Tensor:
    result = latents.clone()
    for number, keyframe in keyframes.items():
        result[:, number] = keyframe
    return result


def nearness(numbers: list[int], count: int) -> Tensor:
    """[frames, keyframes]: each frame's share in those beside it. It fades to nothing at an end that has none."""
    knots = sorted({0, *numbers, count - 1})
    return shares([knot / max(1, count - 1) for knot in knots], count)[:, [knots.index(each) for each in numbers]]


def corrected(denoised: Tensor, keyframes: Keyframes) -> Tensor:
    """An estimate of the clip, with its keyframes put right and the other frames moved along with them.

    The model is wrong about neighbouring frames in much the same way. The correction fades to nothing at a free end,
    which is left to the model: so the change survives, and no error is handed on from chapter to chapter.
    """
    if not keyframes:
        return denoised
    errors = torch.stack([keyframe - denoised[:, number] for number, keyframe in keyframes.items()], 1)
    weights = nearness(list(keyframes), denoised.shape[1]).to(denoised)
    return with_keyframes(denoised + torch.einsum("fk,ckhw->cfhw", weights, errors), keyframes)
