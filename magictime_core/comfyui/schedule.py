"""A model's true noise schedule as ComfyUI's `model_sampling`, so that every sampler node uses it."""

import logging

import torch
from comfy.model_patcher import ModelPatcher
from comfy.model_sampling import (
    EPS,
    V_PREDICTION,
    ModelSamplingDiscrete,
    ModelSamplingDiscreteFlow,
    rescale_zero_terminal_snr_sigmas,
)
from torch import Tensor

from ..backbones.catalogue import sd15_schedule
from ..weights.card import Objective

log = logging.getLogger(__name__)

COGVIDEOX_2B_SNR_SHIFT = 3.0


class Epsilon(ModelSamplingDiscrete, EPS):
    pass


class VPrediction(ModelSamplingDiscrete, V_PREDICTION):
    pass


def objective_of(model: ModelPatcher) -> Objective:
    return "velocity" if isinstance(model.get_model_object("model_sampling"), V_PREDICTION) else "noise"


def has_own_schedule(model: ModelPatcher) -> bool:
    return isinstance(model.get_model_object("model_sampling"), Epsilon | VPrediction)


def shift_of(model: ModelPatcher) -> float | None:
    """What a Model Sampling node has set on a flow model. The host's own is the same for every Wan."""
    schedules = model.model.model_sampling, model.object_patches.get("model_sampling")
    return schedules[1].shift if all(isinstance(each, ModelSamplingDiscreteFlow) for each in schedules) else None


def set_schedule(model: ModelPatcher, objective: Objective) -> None:
    """The schedule that motion modules are trained on."""
    replace_schedule(
        model,
        {"noise": Epsilon, "velocity": VPrediction}[objective](),
        torch.tensor(sd15_schedule(objective).all_sigmas),
    )


def set_cogvideox_schedule(model: ModelPatcher) -> None:
    """The host's own never scales the network's input to unit variance, and lacks the 2B's shift."""
    config = model.model.model_config
    shift = 1.0 if config.unet_config["use_rotary_positional_embeddings"] else COGVIDEOX_2B_SNR_SHIFT
    schedule = VPrediction(config, zsnr=False)
    replace_schedule(model, schedule, rescale_zero_terminal_snr_sigmas(schedule.sigmas.double() * shift**0.5))
    model.add_object_patch("diffusion_model.spatial_interpolation_scale", 1.0)  # the host's 1.875 is the 2B's alone


def replace_schedule(model: ModelPatcher, schedule: ModelSamplingDiscrete, sigmas: Tensor) -> None:
    if "model_sampling" in model.object_patches and not has_own_schedule(model):
        log.warning(
            "This node sets the noise schedule that the model was trained on, in place of the one from the Model "
            "Sampling node before it. To use that one, put it after this node."
        )
    schedule.set_sigmas(sigmas)
    model.add_object_patch("model_sampling", schedule)
