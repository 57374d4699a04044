"""Magic Video Length: a video of any length from a clip's few frames."""

from fractions import Fraction

import numpy as np
import torch
from comfy_api.v0_0_2 import InputImpl, Types, io

from magictime_core.video.retime import retime
from magictime_core.video.write import MAX_SECONDS, SMOOTH_FPS, frame_count

from .footage import as_frames, as_images, check_batch, with_progress


class MagicVideoLength(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicVideoLength",
            display_name="Magic Video Length",
            category="MagicTime",
            description="Makes a video of the length that you ask for, by interpolating frames. Needs no model.",
            inputs=[
                io.Image.Input("frames", tooltip="The clip. Its first and last frame are kept."),
                io.Float.Input("seconds", default=10.0, min=0.1, max=MAX_SECONDS, step=0.01, tooltip="The length."),
                io.Float.Input("fps", default=SMOOTH_FPS, min=1.0, max=120.0, step=0.001, tooltip="Frames a second."),
            ],
            outputs=[io.Video.Output(tooltip="For Save Video."), io.Image.Output(tooltip="The video's frames.")],
        )

    @classmethod
    def execute(cls, frames: torch.Tensor, seconds: float, fps: float) -> io.NodeOutput:
        count, (length, height, width, _) = frame_count(seconds, fps), frames.shape
        check_batch(count, (width, height), "Lower seconds or fps.")
        images = torch.empty(count, height + height % 2, width + width % 2, 3)  # H.264 takes only even sides
        for number, frame in enumerate(with_progress(retime(map(as_frames, frames), length, count), count)):
            images[number] = as_images(np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge"))
        rate = Fraction(fps).limit_denominator(1000)
        video = InputImpl.VideoFromComponents(Types.VideoComponents(images=images, frame_rate=rate))
        return io.NodeOutput(video, images)
