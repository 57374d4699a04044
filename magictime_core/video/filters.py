"""FFmpeg's filters. They behave alike in every PyAV version, which `VideoFrame.reformat` does not."""

import gc
from fractions import Fraction
from typing import cast

import av
from av.filter import Graph


class FilterChain:
    """Passes frames like `first` through filters written as on FFmpeg's command line."""

    def __init__(self, first: av.VideoFrame, filters: list[str]) -> None:
        self._graph = graph = Graph()
        layout = (
            f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:pixel_aspect=1"
            f":time_base={first.time_base or Fraction(1)}:colorspace={first.colorspace}:range={first.color_range}"
        )
        steps = [graph.add(*text.split("=", 1)) for text in filters]
        self._source, self._sink = graph.add("buffer", layout), graph.add("buffersink")
        graph.link_nodes(self._source, *steps, self._sink).configure()
        # A graph lists its filters, which point back at it. That cycle would keep its frames and threads until a full
        # collection, and Python cannot see their size. Nothing reads the lists once the graph is configured.
        for held in gc.get_referents(graph):
            if isinstance(held, dict | list):
                held.clear()

    def convert(self, frame: av.VideoFrame) -> av.VideoFrame:
        self._source.push(frame)
        return cast(av.VideoFrame, self._sink.pull())
