"""Finds the change in a recording and chooses its frames."""

import logging
from typing import Any

import numpy as np
from comfy_api.v0_0_2 import io, ui

from magictime_core.video.analysis import Samples
from magictime_core.video.chart import draw_chart, shown_frames
from magictime_core.video.choice import MAX_COUNT, MAX_CUTS, STRIDE
from magictime_core.video.cuts import SIMILARITY
from magictime_core.video.extract import Cascade, CascadeName, extract
from magictime_core.video.footage import Chosen

from .footage import as_images, check_batch, open_footage, output_size, with_progress

log = logging.getLogger("magictime_core.nodes")


class MagicFrameExtractor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        follows = "0 follows the clip. Given both sides, frames are cropped in the centre, never squashed."
        return io.Schema(
            node_id="MagicFrameExtractor",
            display_name="Dynamic Frame Extractor",
            category="MagicTime",
            description="Turns a raw recording into a few clean frames, at equal steps of its change.",
            is_output_node=True,
            inputs=[
                io.MultiType.Input("video", [io.Video, io.Image], tooltip="A video, or its frames as a batch."),
                io.Int.Input("count", default=16, min=1, max=MAX_COUNT, tooltip="How many frames to choose."),
                io.Combo.Input(
                    "strategy",
                    ["auto", "uniform", "window", "change"],
                    tooltip="change takes usable frames at equal steps of change; uniform, at equal steps of time; "
                    "window, a short run. auto is change, or window if there are many cuts.",
                ),
                io.Int.Input("seed", default=0, min=0, max=2**64 - 1, tooltip="Places the window."),
                _optional(io.Int, "width", f"The frames' width. {follows}", default=0, min=0, max=8192),
                _optional(io.Int, "height", f"The frames' height. {follows}", default=0, min=0, max=8192),
                _optional(io.Int, "stride", "The step between a window's frames.", default=STRIDE, min=1),
                _optional(io.Int, "max_cuts", "With more cuts, auto takes a window.", default=MAX_CUTS, min=0),
                _optional(
                    io.Combo, "cascade", "How cuts are found. paper downloads CLIP.", options=["default", "paper"]
                ),
                _optional(
                    io.Float,
                    "difference",
                    "The pixel difference that proposes a cut. 0 takes the cascade's own: 4, or 40 for paper.",
                    default=0,
                    min=0,
                    max=255,
                ),
                _optional(
                    io.Float,
                    "similarity",
                    "A proposal is a cut if the frames are less alike than this.",
                    default=SIMILARITY,
                    min=-1,
                    max=1,
                    step=0.01,
                ),
                _optional(io.Boolean, "clean", "For change: level the light, and undo bumps and shake.", default=True),
            ],
            outputs=[
                io.Image.Output("frames", tooltip="The chosen frames, in order."),
                io.Image.Output("chart", tooltip="What was left out and what was chosen, along the clip."),
                io.String.Output("report", tooltip="The frame numbers, and what was left out or corrected."),
            ],
        )

    @classmethod
    def execute(
        cls,
        video: Any,
        count: int,
        strategy: Any,
        seed: int,
        width: int = 0,
        height: int = 0,
        stride: int = STRIDE,
        max_cuts: int = MAX_CUTS,
        cascade: CascadeName = "default",
        difference: float = 0,
        similarity: float = SIMILARITY,
        clean: bool = True,
    ) -> io.NodeOutput:
        finder = Cascade(cascade, difference or None, similarity)
        with open_footage(video) as footage:
            info = footage.info
            size = output_size((info.width, info.height), width, height)
            check_batch(count, size, "Lower count, or set width.")
            samples = Samples(info.frames)
            scan = finder.scan(samples.watch(with_progress(footage.scanned(finder, samples.damaged), info.frames)))
            extraction = extract(info, scan, samples, count, strategy, seed, max_cuts, stride, clean)
            frames = np.stack(list(Chosen(footage, extraction.indices, size, extraction.corrections)))
        for warning in extraction.warnings:
            log.warning(warning)
        chart = as_images(draw_chart(extraction, frames[shown_frames(range(count))], finder.threshold)[None])
        return io.NodeOutput(as_images(frames), chart, extraction.report(), ui=ui.PreviewImage(chart, cls=cls))


def _optional(kind: Any, name: str, tooltip: str, **options: Any) -> Any:
    return kind.Input(name, tooltip=tooltip, optional=True, **options)
