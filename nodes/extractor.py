"""Finds a clip's cuts and chooses its frames."""

from typing import Any

from comfy_api.v0_0_2 import io, ui

from magictime_core.video.chart import draw_chart
from magictime_core.video.choice import MAX_COUNT, MAX_CUTS, STRIDE
from magictime_core.video.clips import ClipInfo, Size
from magictime_core.video.cuts import SIMILARITY
from magictime_core.video.extract import Cascade, CascadeName, extract

from .footage import as_images, check_batch, open_footage, with_progress


class MagicFrameExtractor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        follows = "0 follows the clip. Given both sides, frames are cropped in the centre, never squashed."
        return io.Schema(
            node_id="MagicFrameExtractor",
            display_name="Dynamic Frame Extractor",
            category="MagicTime",
            description="Finds a clip's cuts, then takes frames evenly from all of it, or a window if there are many.",
            is_output_node=True,
            inputs=[
                io.MultiType.Input("video", [io.Video, io.Image], tooltip="A video, or its frames as a batch."),
                io.Int.Input("count", default=16, min=1, max=MAX_COUNT, tooltip="How many frames to choose."),
                io.Combo.Input(
                    "strategy",
                    ["auto", "uniform", "window"],
                    tooltip="uniform spans the whole clip; window takes a short run; auto decides by the cuts.",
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
            ],
            outputs=[
                io.Image.Output("frames", tooltip="The chosen frames, in order."),
                io.Image.Output("chart", tooltip="Scores, cuts and chosen frames along the clip."),
                io.String.Output("report", tooltip="The cuts, the strategy and the frame numbers."),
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
    ) -> io.NodeOutput:
        finder = Cascade(cascade, difference or None, similarity)
        with open_footage(video) as footage:
            info = footage.info
            size = _output_size(info, width, height)
            check_batch(count, size, "Lower count, or set width.")
            scan = finder.scan(with_progress(footage.scanned(finder), info.frames))
            extraction = extract(info, scan, count, strategy, seed, max_cuts, stride)
            frames = footage.read(extraction.indices, size)
        chart = as_images(draw_chart(extraction, frames, finder.threshold)[None])
        return io.NodeOutput(as_images(frames), chart, extraction.report(), ui=ui.PreviewImage(chart, cls=cls))


def _optional(kind: Any, name: str, tooltip: str, **options: Any) -> Any:
    return kind.Input(name, tooltip=tooltip, optional=True, **options)


def _output_size(info: ClipInfo, width: int, height: int) -> Size:
    scale = width / info.width or height / info.height or 1
    return width or max(1, round(info.width * scale)), height or max(1, round(info.height * scale))
