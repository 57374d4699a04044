"""Decoding chosen frames of a video file with PyAV, holding one at a time."""

import logging
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from ..errors import MagicTimeError
from ..threads import MAX_THREADS, usable_cores
from .clips import Clip, Size
from .display import converter
from .timeline import Timeline, decode, open_video, packets, read_timeline

log = logging.getLogger(__name__)


def video_frames(clip: Clip, numbers: np.ndarray, size: Size, rough: bool) -> Iterator[np.ndarray]:
    """The frames of the clip's file at rising `numbers`."""
    timeline = read_timeline(clip.path)
    shown = timeline.info.width, timeline.info.height
    with open_video(clip.path) as (container, stream):
        if rough and min(shown) >= 8 * min(size) and not clip.crop:  # block edges vanish in so small a picture
            stream.codec_context.options = {**stream.codec_context.options, "skip_loop_filter": "all"}
        if len(timeline.stamps):
            stream.codec_context.thread_type = "AUTO"  # not for damaged files: threads lose frames around an error
            stream.codec_context.thread_count = min(MAX_THREADS, usable_cores() + 1)
            frames = _by_seeking(clip, container, stream, timeline, numbers)
        else:
            frames = _by_counting(container, stream, numbers)
        layout = None
        for number in numbers:
            frame = next(frames, None)
            if frame is None:
                raise MagicTimeError(f"{clip.path} is damaged: nothing decodes from frame {number} on.")
            if layout != (layout := (frame.width, frame.height, frame.format.name, frame.colorspace)):
                convert = converter(stream, frame, size, clip.crop or (0, 0, *shown), shown, rough)
            yield convert(frame)


def _by_counting(container: InputContainer, stream: VideoStream, numbers: np.ndarray) -> Iterator[av.VideoFrame]:
    for repeats, frame in zip(np.bincount(numbers), decode(stream, packets(container, stream))):
        yield from [frame] * repeats


def _by_seeking(
    clip: Clip, container: InputContainer, stream: VideoStream, timeline: Timeline, numbers: np.ndarray
) -> Iterator[av.VideoFrame]:
    stamps = timeline.stamps[numbers]
    keys = np.searchsorted(timeline.keyframes, stamps, side="right") - 1
    wanted = set(stamps.tolist())
    frames = decode(stream, _needed_packets(container, stream, wanted))
    frame, reached = None, timeline.stamps[0]
    for number, stamp, key in zip(numbers, stamps, keys):
        if np.searchsorted(timeline.stamps, timeline.keyframes[key]) > np.searchsorted(timeline.stamps, reached) + 1:
            frames = _seek(container, stream, timeline.keyframes[: key + 1], stamp, wanted)
        while frame is None or reached < stamp:
            if (frame := next(frames, None)) is None:
                return
            reached = reached if frame.pts is None else frame.pts
        if reached != stamp:
            log.warning("Frame %d of %s is damaged. The next one that decodes stands in for it.", number, clip.path)
        yield frame


def _seek(
    container: InputContainer, stream: VideoStream, keyframes: np.ndarray, stamp: int, wanted: set[int]
) -> Iterator[av.VideoFrame]:
    """Frames from `stamp` or earlier. A container may land past the keyframe asked for; then try the one before."""
    for keyframe in keyframes[::-1]:
        container.seek(int(keyframe), stream=stream)
        frames = decode(stream, _needed_packets(container, stream, wanted))
        first = next(frames, None)
        if first is not None and ((first.pts or 0) <= stamp or keyframe == keyframes[0]):
            return chain([first], frames)
    return iter(())


def _needed_packets(container: InputContainer, stream: VideoStream, wanted: set[int]) -> Iterator[av.Packet]:
    """H.264 marks the frames that no other depends on, so its decoder can pass over those that are not wanted."""
    codec = stream.codec_context
    for packet in packets(container, stream):
        if codec.name == "h264":
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield packet
