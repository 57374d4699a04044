"""Magic Video Length: a film of any length, pace and size, from a clip or a recording."""

import logging
from fractions import Fraction
from typing import Any

import torch
from comfy_api.v0_0_2 import InputImpl, Types, io

from magictime_core.diffusion.curves import parse_curve
from magictime_core.pipeline.options import MAX_FILM_SIDE
from magictime_core.video.footage import LARGEST, plain_reel, recording_reel
from magictime_core.video.pictures import at_most, even_sides
from magictime_core.video.write import MAX_SECONDS, SMOOTH_FPS, frame_count

from .footage import as_batch, open_footage, output_size, reel_of, with_progress

log = logging.getLogger("magictime_core.nodes")

CLEANING = {"auto": None, "yes": True, "no": False}


def side(name: str) -> io.Int.Input:
    tooltip = f"The film's {name}. 0 follows the clip. Given both sides, it is cropped in the centre, never squashed."
    return io.Int.Input(name, default=0, min=0, max=MAX_FILM_SIDE, step=2, optional=True, tooltip=tooltip)


class MagicVideoLength(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicVideoLength",
            display_name="Magic Video Length",
            category="MagicTime",
            description="Makes a smooth, evenly paced film from a clip or a raw recording. Needs no model.",
            inputs=[
                io.MultiType.Input(
                    "frames", [io.Image, io.Video], tooltip="A clip's frames, or a recording from Load Video."
                ),
                io.Float.Input("seconds", default=10.0, min=0.1, max=MAX_SECONDS, step=0.01, tooltip="The length."),
                io.Float.Input("fps", default=SMOOTH_FPS, min=1.0, max=120.0, step=0.001, tooltip="Frames a second."),
                io.String.Input(
                    "progress",
                    default="even",
                    optional=True,
                    tooltip='How it runs: even, ease, reverse, loop, or as in "0 -> 1 @80% -> 1".',
                ),
                side("width"),
                side("height"),
                io.Combo.Input(
                    "clean",
                    list(CLEANING),
                    optional=True,
                    advanced=True,
                    tooltip="Leave out nights and visitors, level the light and undo bumps. auto does so for a video.",
                ),
                io.Boolean.Input(
                    "even_out",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Off keeps the clip's own timing, with any rush or pause in it.",
                ),
            ],
            outputs=[io.Video.Output(tooltip="For Save Video."), io.Image.Output(tooltip="The video's frames.")],
        )

    @classmethod
    def execute(
        cls,
        frames: Any,
        seconds: float,
        fps: float,
        progress: str = "even",
        width: int = 0,
        height: int = 0,
        clean: str = "auto",
        even_out: bool = True,
    ) -> io.NodeOutput:
        count = frame_count(seconds, fps)
        wanted, reel = parse_curve(progress or "even").film(count), None if CLEANING[clean] else reel_of(frames)
        with open_footage(frames) as footage:
            own = footage.info.width, footage.info.height
            is_recording = not isinstance(frames, torch.Tensor)
            own = at_most(own, LARGEST) if is_recording else own
            size = output_size(own, width, height) if width or height else own
            if is_recording or CLEANING[clean]:
                reel = recording_reel(footage, size, wanted, CLEANING[clean] is not False, with_progress)
            else:
                reel = reel or plain_reel(footage, size)
            if not even_out and reel.progress is not None:
                log.warning("even_out is off, but a long recording is always paced by its change.")
            film = (reel if even_out else reel.as_timed()).film(wanted, size)
            images = as_batch(map(even_sides, film), count, (size[0] + size[0] % 2, size[1] + size[1] % 2))
        rate = Fraction(fps).limit_denominator(1000)
        video = InputImpl.VideoFromComponents(Types.VideoComponents(images=images, frame_rate=rate))
        return io.NodeOutput(video, images)
