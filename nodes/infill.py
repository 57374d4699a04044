"""Magic Infill: the frames between keyframes, made by a model that is given both ends of each gap."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.v0_0_2 import io

from magictime_core.comfyui import folders
from magictime_core.diffusion.curves import EVEN
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.options import Request, has_both_ends, keyframes_of
from magictime_core.video.footage import HANDFUL
from magictime_core.video.pictures import at_most
from magictime_core.video.reel import Reel
from magictime_core.weights.kinds import WEIGHT_SUFFIXES

from .footage import as_batch, output_size, reel_of, with_reel
from .sampler import MagicTimeSampler, as_mask, keyframes_at

MODEL_INPUTS = "model", "positive", "negative", "vae"
OTHER_INPUTS = "moments", "keep", "clean", "solver", "shift", "high_noise_cfg", "low_noise_model", "clip_vision"
ZERO_IS_AUTO = "frames", "steps", "cfg", "shift", "high_noise_cfg"
OWN_TOOLTIPS = {
    "width": "The film's width. 0 follows the keyframes.",
    "height": "The film's height. 0 follows the keyframes.",
    "frames": "In each gap. 0 is the model's own: 16 for SD1.5, and 81 for Wan, where 17 fill a short gap sooner.",
}


class MagicInfill(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        shared = {each.id: each for each in MagicTimeSampler.define_schema().inputs}
        for name, tooltip in OWN_TOOLTIPS.items():
            shared[name].tooltip = tooltip
        shared["seed"].control_after_generate = io.ControlAfterGenerate.fixed  # or a run after Cancel would start anew
        return io.Schema(
            node_id="MagicInfill",
            display_name="Magic Infill",
            category="MagicTime",
            description="Joins keyframes into a long film, with SD1.5 or Wan's first-and-last-frame models.",
            search_aliases=["first last frame", "keyframes", "in-between"],
            inputs=[
                *map(shared.get, MODEL_INPUTS),
                io.Image.Input("keyframes", tooltip="Photos in order, or the frames from MagicTime Sampler."),
                *map(shared.get, (*OWN_TOOLTIPS, "seed", "steps", "cfg", *OTHER_INPUTS)),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            outputs=[
                io.Image.Output(tooltip="The frames, for Magic Video Length."),
                io.Float.Output(display_name="fps", tooltip="The rate that the model learned."),
            ],
        )

    @classmethod
    def execute(cls, keyframes: Any, width: int, height: int, **inputs: Any) -> io.NodeOutput:
        from magictime_core.comfyui.backbone import HostBackbone
        from magictime_core.comfyui.sampler import infill
        from magictime_core.pipeline.infill import SavedLinks
        from magictime_core.pipeline.records import picture_hash

        others = inputs.get("low_noise_model"), inputs.get("clip_vision")
        backbone = HostBackbone(inputs["model"], inputs["vae"], inputs["positive"], inputs["negative"], *others)
        reel = reel_for(
            keyframes, width, height, inputs.get("moments", ""), inputs.get("keep"), inputs.get("clean", True)
        )
        settings: dict[str, Any] = {name: inputs.get(name) or None for name in ZERO_IS_AUTO}
        solver = None if inputs.get("solver") == folders.AUTO else inputs.get("solver")
        request = Request(seed=inputs["seed"], solver=solver, size=reel.size if width or height else None, **settings)
        # A sampler's frames may differ by rounding from run to run, and the workflow says what they are.
        photos = [] if reel_of(keyframes) else list(map(picture_hash, reel.frames))
        workflow = upstream(cls.hidden.prompt, cls.hidden.unique_id) if cls.hidden else {}
        saved = SavedLinks.of(vars(request), photos, workflow, list(model_stamps(workflow)))
        reel = infill(backbone, reel, request, saved)
        reel = reel.resampled(EVEN.film(len(reel.frames)))
        images = as_batch(reel.film(), len(reel.frames), reel.size)
        saved.delete()
        return io.NodeOutput(with_reel(images, reel), backbone.spec.defaults.fps)


def reel_for(images: Any, width: int, height: int, moments: str, keep: Any, clean: bool) -> Reel:
    """Frames from our own nodes know their moments and what is kept."""
    from magictime_core.pipeline.inputs import check_inputs, kept_in
    from magictime_core.pipeline.plan import LARGEST_FROM_PHOTOS, Plan
    from magictime_core.pipeline.reels import keyframe_reel

    if len(images) < 2:
        raise MagicTimeError("Infill needs at least two keyframes. Join your pictures with Batch Images.")
    keep = as_mask(keep)
    own, reel = (images.shape[2], images.shape[1]), reel_of(images)
    if width or height:
        size = output_size(own, width, height)
    else:
        size = own if keep is not None or reel else at_most(own, LARGEST_FROM_PHOTOS)
    # A long batch comes from a model or the extractor, and has nothing left to clean.
    clean = clean and not reel and len(images) < HANDFUL
    request = Request(keyframe=keyframes_at(images, moments), keep=keep, clean=clean)
    if not has_both_ends(keyframes_of(request)):
        raise MagicTimeError("Infill fills the gaps between keyframes, so moments must start at 0% and end at 100%.")
    check_inputs(request)
    photos = keyframe_reel(Plan(request, size))
    if reel:
        kept = reel.kept and kept_in(*reel.kept, size)
        return replace(photos, moments=photos.moments if moments.strip() else reel.moments, kept=photos.kept or kept)
    return photos if moments.strip() or len(images) < HANDFUL else replace(photos, moments={})


def upstream(workflow: dict[str, Any], last: str) -> dict[str, Any]:
    """The inputs of a node and of all that lead to it."""
    found, waiting = {}, [last]
    while waiting:
        if (key := waiting.pop()) in workflow and key not in found:
            found[key] = workflow[key]["inputs"]
            waiting += [str(value[0]) for value in found[key].values() if isinstance(value, list) and value]
    return found


def model_stamps(workflow: dict[str, Any]) -> Iterator[str]:
    """Links that were made before a file was replaced must not be mixed with new ones."""
    names = {value for inputs in workflow.values() for value in inputs.values() if isinstance(value, str)}
    for name in sorted(name for name in names if name.lower().endswith((*WEIGHT_SUFFIXES, ".gguf"))):
        paths = (folder_paths.get_full_path(folder, name) for folder in sorted(folder_paths.folder_names_and_paths))
        yield from (folders.stamp(Path(path)) for path in paths if path)
