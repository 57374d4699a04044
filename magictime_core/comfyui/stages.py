"""A staged prompt as a CONDITIONING. It has a row for each stage until a sampler says how many frames there are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from comfy.conds import CONDConstant
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor
from torch.nn.functional import pad

from ..diffusion.stages import MASKED, blend, relay, stack_stages
from ..errors import MagicTimeError

KEY = "magictime_stages"  # of the wrappers, and of the bias among the network's inputs
POINTS_KEY = "magictime_stage_points"

Conds = dict[str, list[dict[str, Any]]]  # conditioning as the host's samplers hold it


class NoBias(CONDConstant):
    """Holds the place of Wan's bias, and stops a model without our wrappers, which would read one stage alone."""

    def process_cond(self, *_: Any, **__: Any) -> None:
        raise MagicTimeError("For stages in a prompt (->), pass the model through MagicAdapter Loader.")


def staged(conditionings: Sequence[list[Any]], points: Sequence[float], relayed: bool) -> list[Any]:
    """Each stage's conditioning has one entry, or several if the text encoder's weights are scheduled."""
    extras = {POINTS_KEY: points} | ({"model_conds": {KEY: NoBias(None)}} if relayed else {})
    return [
        [stack_stages([embedding for embedding, _ in entries]), entries[0][1] | extras]
        for entries in zip(*conditionings)
    ]


def is_staged(cond: dict[str, Any]) -> bool:
    """Another node may have replaced the rows."""
    return len(cond.get(POINTS_KEY, ())) == len(cond.get("cross_attn", [None]))


def per_frame(conds: Conds, frames: int) -> Conds:
    """SD1.5 reads a text for each frame."""

    def blended(cond: dict[str, Any]) -> dict[str, Any]:
        return {**cond, "cross_attn": blend(cond["cross_attn"], cond[POINTS_KEY], frames)} if is_staged(cond) else cond

    return {name: list(map(blended, entries)) for name, entries in conds.items()}


def attach(model: ModelPatcher) -> None:
    """Wan reads one text, with a bias for each frame in its attention to it."""
    for hook, wrapper in (WrappersMP.PREPARE_SAMPLING, prepare), (WrappersMP.APPLY_MODEL, apply_biased):
        model.remove_wrappers_with_key(hook, KEY)
        model.add_wrapper_with_key(hook, KEY, wrapper)


def prepare(executor: WrapperExecutor, model: ModelPatcher, shape: torch.Size, conds: Conds, **named: Any) -> Any:
    """Before any sampler. The host never batches a prompt that has a bias with one that has none."""

    def relayed(cond: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: value for name, value in cond["model_conds"].items() if name != KEY}
        if not is_staged(cond):
            return {**cond, "model_conds": inputs}
        text, bias = relay(cond["cross_attn"], cond[POINTS_KEY], shape[2])
        if shape[2] * patches_per_frame(shape) == text.shape[1]:  # `attend` knows the text by its length
            text, bias = pad(text, (0, 0, 0, 1)), pad(bias, (0, 1), value=MASKED)
        return {**cond, "cross_attn": text, "model_conds": inputs | {KEY: CONDConstant(bias)}}

    return executor(model, shape, {name: list(map(relayed, entries)) for name, entries in conds.items()}, **named)


def patches_per_frame(shape: torch.Size) -> int:
    return ((shape[-2] + 1) // 2) * ((shape[-1] + 1) // 2)


def apply_biased(executor: WrapperExecutor, x: Tensor, *given: Any, **named: Any) -> Tensor:
    """Around each call of the network."""
    if (bias := named.pop(KEY, None)) is None:
        return executor(x, *given, **named)
    *rest, options = given
    mask = bias.to(x.device, executor.class_obj.get_dtype_inference()).repeat_interleave(patches_per_frame(x.shape), 0)
    other_packs = options.get("optimized_attention_override")

    def attend(attention: Callable[..., Tensor], q: Tensor, k: Tensor, *more: Any, **settings: Any) -> Tensor:
        if k.shape[1] == mask.shape[1]:
            if q.shape[1] != len(mask):
                raise MagicTimeError("Stages in a prompt (->) cannot be used with context windows or reference frames.")
            settings["mask"] = mask.to(q)
        return (partial(other_packs, attention) if other_packs else attention)(q, k, *more, **settings)

    return executor(x, *rest, options | {"optimized_attention_override": attend}, **named)
