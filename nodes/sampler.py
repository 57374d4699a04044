"""MagicTime Sampler: from conditioning to frames, as the official code samples them."""

import logging
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from comfy_api.v0_0_2 import io

from magictime_core.comfyui.folders import AUTO
from magictime_core.diffusion.curves import parse_moments
from magictime_core.diffusion.schedules import TRAINING_STEPS
from magictime_core.diffusion.steps import Preset, SolverName
from magictime_core.pipeline.options import MAX_FILM_SIDE, MAX_SEED, RESTYLE_STRENGTH, Keyframe, Request, keyframes_of
from magictime_core.video.clips import Size

from .footage import as_batch, as_frames, output_size, with_reel, with_seed

log = logging.getLogger("magictime_core.nodes")


def side(name: str) -> io.Int.Input:
    tooltip = f"The {name} in pixels. 0 follows the keyframes, or is the model's own: 512, or 96 for mini."
    return io.Int.Input(name, default=0, min=0, max=MAX_FILM_SIDE, step=8, tooltip=tooltip)


def rare(name: str, most: float, tooltip: str) -> io.Float.Input:
    return io.Float.Input(
        name, default=0.0, min=0.0, max=most, step=0.1, round=0.01, optional=True, advanced=True, tooltip=tooltip
    )


class MagicTimeSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicTimeSampler",
            display_name="MagicTime Sampler",
            category="MagicTime",
            description="Generates a time-lapse with SD1.5, Wan or CogVideoX, and decodes it.",
            inputs=[
                io.Model.Input("model", tooltip="The model from MagicAdapter Loader. Of two experts, the first."),
                io.Conditioning.Input("positive", tooltip="What the clip should show."),
                io.Conditioning.Input("negative", tooltip="What the clip should not show."),
                io.Vae.Input("vae", tooltip="The model's VAE, which turns latents into frames."),
                side("width"),
                side("height"),
                io.Int.Input(
                    "frames",
                    default=0,
                    min=0,
                    max=4096,  # the model has a lower limit, and its message says what to do instead
                    tooltip="0 is the model's own: 16 for SD1.5. For a longer video, add Magic Video Length.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="One seed gives one clip, here and on the command line.",
                ),
                io.Int.Input(
                    "steps",
                    default=0,
                    min=0,
                    max=TRAINING_STEPS - 1,
                    tooltip="The number of steps. 0 is the model's own: 25 for the release, and 10 for mini.",
                ),
                io.Float.Input(
                    "cfg",
                    default=0.0,
                    min=0.0,
                    max=30.0,
                    step=0.1,
                    round=0.01,
                    tooltip="How closely to follow the prompt. 0 is the model's own: 8 for the release, 2 for mini. "
                    "1 ignores the negative prompt and is twice as fast.",
                ),
                io.Combo.Input(
                    "preset",
                    list(get_args(Preset)),
                    optional=True,
                    tooltip="draft does about a third of the work, for trying out a prompt.",
                ),
                io.Image.Input("start_image", optional=True, tooltip="A picture to start on, cropped to fit."),
                io.Image.Input("end_image", optional=True, tooltip="A picture to end on, cropped to fit."),
                io.Latent.Input(
                    "previous_chapter", optional=True, tooltip="Another sampler's LATENT, to carry on from its end."
                ),
                io.Image.Input("restyle", optional=True, tooltip="The frames of a real time-lapse, to redraw."),
                io.Float.Input(
                    "restyle_strength",
                    default=RESTYLE_STRENGTH,
                    min=0.05,
                    max=1.0,
                    step=0.05,
                    round=0.01,
                    optional=True,
                    advanced=True,
                    tooltip="With restyle connected: near 0 keeps the footage, and 1 ignores it.",
                ),
                io.Int.Input(
                    "best_of",
                    default=1,
                    min=1,
                    max=1000,
                    optional=True,
                    tooltip="Try this many seeds, from seed upwards, and keep the clip that transforms best.",
                ),
                io.Combo.Input(
                    "solver",
                    [AUTO, *get_args(SolverName)],
                    optional=True,
                    tooltip="auto is the model's own. Few-step LoRAs want euler, and an LCM-LoRA wants lcm.",
                ),
                rare("shift", 100, "Wan: higher spends more steps on the layout. 0 is the model's own."),
                rare("high_noise_cfg", 30, "Guidance for the first of Wan 2.2's experts. 0 follows cfg."),
                io.Model.Input("low_noise_model", optional=True, tooltip="The second expert of Wan 2.2 14B."),
                io.ClipVision.Input("clip_vision", optional=True, tooltip="For Wan 2.1's picture models."),
                io.Image.Input("keyframes", optional=True, tooltip="A batch of pictures to pass through, in order."),
                io.String.Input(
                    "moments",
                    default="",
                    optional=True,
                    placeholder="0%, 30%, 100%",
                    tooltip="When each keyframe comes. Empty spreads them evenly.",
                ),
                io.Mask.Input("keep", optional=True, tooltip="Where the first picture stays as it is."),
                io.Boolean.Input(
                    "clean",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Align the pictures and level their light.",
                ),
                rare("upscale", 4, "Redraw it so many times as large, in a second, shorter pass. 0 is none."),
            ],
            outputs=[
                io.Image.Output(tooltip="The frames."),
                io.Latent.Output(),
                io.Float.Output(display_name="fps", tooltip="The rate that the model learned, for Create Video."),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        negative: Any,
        vae: Any,
        width: int,
        height: int,
        frames: int,
        seed: int,
        steps: int,
        cfg: float,
        preset: Preset = "standard",
        start_image: Any = None,
        end_image: Any = None,
        previous_chapter: Any = None,
        restyle: Any = None,
        restyle_strength: float = RESTYLE_STRENGTH,
        best_of: int = 1,
        solver: Any = AUTO,
        shift: float = 0.0,
        high_noise_cfg: float = 0.0,
        low_noise_model: Any = None,
        clip_vision: Any = None,
        keyframes: Any = None,
        moments: str = "",
        keep: Any = None,
        clean: bool = True,
        upscale: float = 0.0,
    ) -> io.NodeOutput:
        from magictime_core.comfyui.backbone import HostBackbone
        from magictime_core.comfyui.sampler import generate
        from magictime_core.pipeline.clips import describe_scores, winning_seed
        from magictime_core.video.choice import even_frames

        backbone = HostBackbone(model, vae, positive, negative, low_noise_model, clip_vision)
        own = backbone.spec.defaults
        frames = frames or own.frames
        warn_of_unused(restyle, restyle_strength)
        request = Request(
            seed=seed,
            steps=steps or None,
            cfg=cfg or None,
            frames=frames,
            keyframe=keyframes_at(keyframes, moments),
            keep=as_mask(keep),
            clean=clean,
            upscale=upscale or None,
            preset=preset,
            best_of=best_of,
            solver=None if solver == AUTO else solver,
            shift=shift or None,
            high_noise_cfg=high_noise_cfg or None,
            # A batch gives its last picture to start on and its first to end on, so that a clip can lead in or out.
            start_image=None if start_image is None else as_frames(start_image[-1]),
            end_image=None if end_image is None else as_frames(end_image[0]),
            restyle=None if restyle is None else as_frames(restyle[even_frames(np.arange(len(restyle)), frames)]),
            restyle_strength=None if restyle is None else restyle_strength,
        )
        request = replace(request, size=size_asked(request, width, height, (own.width, own.height)))
        reel, images, samples, scores = generate(backbone, request, previous_chapter and previous_chapter["samples"])
        images = as_batch(reel.film(), len(reel.frames), reel.size) if images is None else images
        images = with_reel(images, reel) if previous_chapter is None else images[1:]
        images = with_seed(images, winning_seed(scores) if scores else seed)
        notes = {"magictime_notes": [describe_scores(scores)]} if scores else None  # web/js/warnings.js shows them
        return io.NodeOutput(images, {"samples": samples}, own.fps, ui=notes)


def size_asked(request: Request, width: int, height: int, models_own: Size) -> Size | None:
    """A side of 0 is the model's own, or with keyframes or a mask follows the first picture's shape."""
    if not (width or height):
        return None
    if (request.keyframe or request.keep is not None) and (pictures := keyframes_of(request)):
        from magictime_core.pipeline.inputs import size_of

        return output_size(size_of(pictures[0].picture), width, height)
    return width or models_own[0], height or models_own[1]


def keyframes_at(images: Any, moments: str) -> list[Keyframe]:
    pictures = [] if images is None else list(map(as_frames, images))
    return list(map(Keyframe, pictures, parse_moments(moments, len(pictures))))


def as_mask(masks: Any) -> np.ndarray | None:
    """Load Image gives an empty mask until one is painted."""
    return None if masks is None or not masks.any() else as_frames(masks.reshape(-1, *masks.shape[-2:], 1)[0])


def warn_of_unused(restyle: Any, restyle_strength: float) -> None:
    if restyle is None and restyle_strength != RESTYLE_STRENGTH:
        log.warning("restyle_strength has no effect until frames are connected to restyle.")
    if restyle is not None and restyle_strength == 1:
        log.warning("At a restyle_strength of 1, next to nothing of the footage is kept.")
