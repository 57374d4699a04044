"""FFmpeg's filters. They behave alike in every PyAV version, which `VideoFrame.reformat` does not."""

from fractions import Fraction

import av
from av.filter import Graph


def filter_chain(first: av.VideoFrame, filters: list[str]) -> Graph:
    """A graph that passes frames like `first` through filters written as on FFmpeg's command line."""
    graph = Graph()
    source = (
        f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:pixel_aspect=1"
        f":time_base={first.time_base or Fraction(1)}:colorspace={first.colorspace}:range={first.color_range}"
    )
    steps = [graph.add(*text.split("=", 1)) for text in filters]
    graph.link_nodes(graph.add("buffer", source), *steps, graph.add("buffersink")).configure()
    return graph
