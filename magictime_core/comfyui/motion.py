"""Motion modules in ComfyUI's UNet, by one of two routes.

The tuned route runs our whole forward pass on the host's layers. The host's route runs its own forward pass and
calls a motion module after each block, so it honours any other pack's patches.
"""

import logging
import math
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import forward_timestep_embed
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor, nn

from ..backbones.sd15.forward import Control, Forward
from ..backbones.sd15.motion import check_frames
from ..backbones.sd15.predictor import Predictor
from ..diffusion.solvers import finite
from ..errors import MagicTimeError
from ..ops.dispatch import best_ops
from .layers import HostWeights, alteration
from .progress import in_texts
from .stages import Conds, per_frame

log = logging.getLogger(__name__)

KEY = "magictime"
LAYER_HOOK = "forward_timestep_embed_patch"
MOTION_ACTIVATIONS = 0.25  # what the motion modules add to the host's estimate for the UNet alone

Options = dict[str, Any]  # the host's `transformer_options`


def attach(model: ModelPatcher, motion: ModelPatcher) -> None:
    """Make a clone of an SD1.5 model a video model. The host loads and offloads `motion` along with it."""
    model.set_additional_models(KEY, [motion])
    wrappers = {
        WrappersMP.PREPARE_SAMPLING: prepare,
        WrappersMP.SAMPLER_SAMPLE: sample_clip,
        WrappersMP.DIFFUSION_MODEL: predict,
    }
    for hook, wrapper in wrappers.items():
        model.remove_wrappers_with_key(hook, KEY)
        model.add_wrapper_with_key(hook, KEY, wrapper)


def attached(model: ModelPatcher) -> ModelPatcher | None:
    return next(iter(model.get_additional_models_with_key(KEY)), None)


class Run:
    """One model's state for one sampling run. The host cannot see the weights kept here, so they end with the run."""

    def __init__(self, model: ModelPatcher, shape: torch.Size) -> None:
        motion = model.get_additional_models_with_key(KEY)[0]
        self.unet, self.motion = model.model.diffusion_model, motion.model
        self.weights = HostWeights(model.load_device, model.model.get_dtype_inference(), may_keep(model, motion, shape))
        # No CUDA graph: the host's allocator may evict weights in mid-recording, and a recording that fails can leave
        # torch's random generator unusable for every later workflow.
        self.predictor = Predictor(self.unet, self.motion, self.weights, cuda_graphs=False)
        self.obstacle = alteration(model, self.unet, "diffusion_model") or frugal_attention(model.load_device)
        self.gave_way = False

    def tuned(self, x: Tensor, timesteps: Tensor, text: Tensor, frames: int, control: Control | None) -> Tensor:
        copies = len(x) // frames
        if not (all_alike(x.unflatten(0, (copies, frames))) and all_alike(timesteps.view(copies, frames))):
            copies = 1
        if all_alike(text.unflatten(0, (-1, frames)).transpose(0, 1)):
            text = text[::frames]
        distinct = len(x) // copies
        return self.predictor(x[:distinct], timesteps[:distinct], text.contiguous(), frames, copies, control)


def all_alike(rows: Tensor) -> bool:
    return torch.equal(rows[1:], rows[:-1])


def may_keep(model: ModelPatcher, motion: ModelPatcher, shape: torch.Size) -> bool:
    """Whether the weights stay the same through a run, and a copy fits beside both halves of a guided batch."""
    if model.hook_patches or model.weight_wrapper_patches or model.model.model_lowvram or motion.model.model_lowvram:
        return False
    activations = 1.5 * model.model.memory_required([2 * shape[0], *shape[1:]])  # the host's own test for batching
    copies = sum(p.numel() for part in (model, motion) for p in part.model.parameters())
    spare = model.get_free_memory(model.load_device) - comfy.model_management.extra_reserved_memory()
    return spare > activations + copies * model.model.get_dtype_inference().itemsize


def frugal_attention(device: torch.device) -> str | None:
    """Where torch's attention holds its whole matrix, the host splits it up and we would run out of memory."""
    if device.type == "cpu" or comfy.model_management.pytorch_attention_enabled():
        return None
    return "ComfyUI avoids torch's attention on this device"


def foreign_patch(executor: WrapperExecutor, options: Options) -> str | None:
    if executor.idx < len(executor.wrappers) - 1:
        return "another node wraps the UNet"
    names = [name for kind in ("patches", "patches_replace") for name, some in options.get(kind, {}).items() if some]
    if "optimized_attention_override" in options:
        names.append("optimized_attention_override")
    return f"another node patches the UNet ({', '.join(names)})" if names else None


def prepare(executor: WrapperExecutor, model: ModelPatcher, shape: torch.Size, conds: Conds, **named: Any) -> Any:
    """Before any sampler. The host makes room in proportion to the batch, and uses this shape for nothing else."""
    roomier = [math.ceil(shape[0] * (1 + MOTION_ACTIVATIONS)), *shape[1:]]
    return executor(model, roomier, in_texts(model, per_frame(conds, shape[0]), shape[0]), **named)


def sample_clip(
    executor: WrapperExecutor, guider: Any, sigmas: Tensor, extra: Options, callback: Any, noise: Tensor, *rest: Any
) -> Tensor:
    """Around any sampler, once the models are loaded."""
    models = [guider.model_patcher, *guider.model_patcher.get_additional_models_with_key("multigpu")]
    runs = extra["model_options"]["transformer_options"][KEY] = tuple(Run(model, noise.shape) for model in models)
    try:
        return finite(executor(guider, sigmas, extra, callback, noise, *rest), "Sampling")
    finally:
        for run in runs:
            vars(run).clear()  # an error's traceback may hold on to the run


@torch.compiler.disable  # the host's compile node drops guards on the options, so a traced run would be reused
def predict(
    executor: WrapperExecutor,
    x: Tensor,
    timesteps: Tensor,
    text: Tensor,
    y: None,
    control: Control | None,
    options: Options,
    **named: Any,
) -> Tensor:
    """In place of the UNet's forward pass. The batch is one whole clip for each condition."""
    if KEY not in options:
        raise MagicTimeError("A model with a motion module can only be run by a sampler node.")
    run: Run = next(run for run in options[KEY] if run.unet is executor.class_obj)  # there is one for each GPU
    frames = len(x) // len(options["cond_or_uncond"])
    check_frames(frames, run.motion.max_frames)
    obstacle = run.obstacle or foreign_patch(executor, options)
    if not obstacle:
        return run.tuned(x, timesteps, text, frames, control)
    if not run.gave_way:
        log.info("MagicTime: using ComfyUI's forward pass, not the tuned one, because %s.", obstacle)
        run.gave_way = True

    hook, patches = MotionHook(run, frames), options.get("patches", {})
    patches = {**patches, LAYER_HOOK: [(nn.Module, hook), *patches.get(LAYER_HOOK, [])]}
    prediction = executor(x, timesteps, text, y, control, {**options, "patches": patches}, **named)
    if hook.waiting:
        raise MagicTimeError(
            "ComfyUI skipped the motion modules, so the frames would be unrelated. Update ComfyUI to 0.20.1 or later, "
            "and remove nodes that replace the UNet's forward pass."
        )
    return prediction


class MotionHook:
    """Called by the host in place of each UNet layer. Runs the layer, then any motion module that follows it."""

    def __init__(self, run: Run, frames: int) -> None:
        self.forward = Forward(best_ops(run.weights.device, run.weights.dtype), run.weights)
        self.sites, self.frames = run.motion.sites(run.unet), frames
        self.waiting = set(self.sites)

    def __call__(self, layer: nn.Module, x: Tensor, time: Tensor, text: Tensor, options: Options, *rest: Any) -> Tensor:
        patches = options["patches"]
        others = [entry for entry in patches[LAYER_HOOK] if entry[1] is not self]
        options["patches"] = {**patches, LAYER_HOOK: others}  # so that other packs' handlers get their turn
        x = forward_timestep_embed([layer], x, time, text, options, *rest)
        options["patches"] = patches
        self.waiting.discard(layer)
        return self.forward.motion(x, self.sites[layer], self.frames) if layer in self.sites else x
