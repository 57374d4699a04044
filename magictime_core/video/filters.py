"""FFmpeg's filters. They behave alike in every PyAV version, which `VideoFrame.reformat` does not."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import cast

import av
from av.filter import Graph


def layout_of(frame: av.VideoFrame) -> tuple[int, int, str, int]:
    """Frames that differ in this, as they may within one file, need different filter chains."""
    return frame.width, frame.height, frame.format.name, frame.colorspace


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

    def stream(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """For filters that look ahead, and so give a frame back only later. This uses the chain up."""
        for frame in chain(frames, [None]):
            self._source.push(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    yield cast(av.VideoFrame, self._sink.pull())


def filtered(frames: Iterator[av.VideoFrame], filters: list[str]) -> Iterator[av.VideoFrame]:
    """Frames of one layout, at least one, through filters that may look ahead."""
    first = next(frames)
    return FilterChain(first, filters).stream(chain([first], frames))
