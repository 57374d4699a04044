"""Warnings about a sampling run or a saved model, whichever node does the sampling or the saving."""

import logging
import weakref
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrapperExecutor, WrappersMP
from comfy.samplers import KSAMPLER, CFGGuider, Sampler
from torch import Tensor

from . import messages, motion, progress, text
from .models import spec_of
from .schedule import has_own_schedule, objective_of

log = logging.getLogger(__name__)

KEY = "magictime_checks"


def attach(model: ModelPatcher) -> None:
    model.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, checked_run)
    if motion.attached(model):
        model.remove_callbacks_with_key(CallbacksMP.ON_CLONE, KEY)
        model.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, lambda _, clone: warn_on_saving(clone))
        warn_on_saving(model)


@messages.on_node()
def checked_run(
    executor: WrapperExecutor,
    noise: Tensor,
    latents: Tensor,
    sampler: Sampler,
    sigmas: Tensor,
    *rest: Any,
    **named: Any,
) -> Tensor:
    """Around any sampler, before the models are loaded."""
    guider, model = executor.class_obj, executor.class_obj.model_patcher
    warn_if_clip_bypassed(guider)
    progress.check_asked(model, guider.conds)
    spec = spec_of(model)
    if isinstance(sampler, KSAMPLER):  # MagicTime Sampler makes these checks itself
        sides = latents.shape[2:] if latents.ndim == 5 else (len(latents), *latents.shape[2:])
        if latents.ndim == 5 or motion.attached(model):
            for warning in spec.untrained(*spec.clip_shape(sides), guider.cfg):
                log.warning(warning)
        if motion.attached(model):
            check_stock_sampler(model, latents, sigmas)
    elif spec.family != "wan" and not has_own_schedule(model):
        log.warning(
            "MagicTime Sampler takes the steps of the model's own schedule, not those of the Model Sampling node. "
            "Remove that node, or sample with KSampler."
        )
    return executor(noise, latents, sampler, sigmas, *rest, **named)


def check_stock_sampler(model: ModelPatcher, latents: Tensor, sigmas: Tensor) -> None:
    if len(latents) == 1:
        frames = spec_of(model).defaults.frames
        log.warning(f"The latent's batch_size is the number of frames. Set it to {frames}: 1 gives a still picture.")
    pure_noise = model.get_model_object("model_sampling").sigma_max
    if objective_of(model) == "velocity" and not latents.any() and sigmas[0] < 0.99 * pure_noise:
        log.warning("This model learned to start from pure noise. Set scheduler to simple, and denoise to 1.")


def warn_if_clip_bypassed(guider: CFGGuider) -> None:
    """The text adapter and the tags reach the prompt only through the loader's CLIP."""
    needed = text.effects_of(guider.model_patcher)
    found = [cond[text.EFFECTS_KEY] for cond in guider.original_conds.get("positive", []) if text.EFFECTS_KEY in cond]
    if found and not any(each.covers(needed) for each in found):
        log.warning(
            "The prompt was encoded without this model's text adapter or tags, so the subject may hardly change. "
            "Connect the CLIP output of the last MagicAdapter Loader to Magic Text Encode."
        )
    elif not found and needed.tags and not progress.learned_by(guider.model_patcher).token:
        log.warning(
            f'The subject will hardly change unless the prompt begins with "{needed.tags}" and its CLIP comes from '
            "MagicAdapter Loader. Magic Text Encode adds those tags."
        )


def warn_on_saving(model: ModelPatcher) -> None:
    """The host has no hook for saving, so this replaces the method on one patcher."""
    patcher = weakref.ref(model)  # the host frees a model as soon as nothing refers to its patcher
    save = type(model).state_dict_for_saving

    @messages.on_node()
    def state_dict_for_saving(*parts: Any, **named: Any) -> dict[str, Tensor]:
        log.warning(
            "A checkpoint has no place for the motion module and adapter T, so this file makes still pictures. To use "
            "it, pass it through MagicAdapter Loader with none for each adapter that is now merged in: "
            "spatial_adapter, and text_adapter if its CLIP was saved too."
        )
        return save(patcher(), *parts, **named)

    model.state_dict_for_saving = state_dict_for_saving
