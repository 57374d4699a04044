"""Decoding chosen frames of a video file with PyAV, holding one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, groupby, islice

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from ..errors import MagicTimeError
from ..util.threads import MAX_THREADS, usable_cores
from .clips import Clip, Size
from .display import converter
from .filters import filtered, layout_of
from .timeline import (
    LANDMARK_SPACING,
    Signature,
    Timeline,
    decode,
    keyframe_signature,
    open_video,
    packets,
    read_timeline,
)

SEEK_ATTEMPTS = 3  # landmarks tried before a file without an index is read from its start
DEINTERLACE = "bwdif=mode=send_frame:deint=interlaced"


def video_frames(clip: Clip, numbers: np.ndarray, size: Size, rough: bool) -> Iterator[tuple[np.ndarray, str]]:
    """The frames of the clip's file at rising `numbers`, each with what is wrong with it, if anything."""
    timeline = read_timeline(clip.path)
    shown = timeline.info.width, timeline.info.height
    with open_video(clip.path) as (container, stream):
        codec, indexed = stream.codec_context, len(timeline.stamps) > 0
        if indexed and rough and min(shown) >= 8 * min(size) and not clip.crop:  # block edges vanish at this size
            codec.options = {**codec.options, "skip_loop_filter": "all"}
        if indexed:
            codec.thread_type = "AUTO"  # not for damaged files: threads lose the frames around an error
            codec.thread_count = min(MAX_THREADS, usable_cores() + 1)
            frames = _by_seeking(container, stream, timeline, numbers)
        else:
            blended = rough and min(shown) >= 4 * min(size) and not clip.crop  # the two fields, by scaling down
            frames = _by_counting(clip, container, stream, timeline, numbers, timeline.interlaced and not blended)
        layout = None
        for number in numbers:
            frame, intact = next(frames, (None, False))
            if frame is None:
                raise MagicTimeError(f"{clip.path} is damaged: nothing decodes from frame {number} on.")
            if layout != (layout := layout_of(frame)):
                convert = converter(stream, frame, size, clip.crop or (0, 0, *shown), shown, rough)
            yield convert(frame), "" if intact and not frame.is_corrupt else f"{clip.path.name} is damaged there"


def _by_counting(
    clip: Clip,
    container: InputContainer,
    stream: VideoStream,
    timeline: Timeline,
    numbers: np.ndarray,
    deinterlace: bool,
) -> Iterator[tuple[av.VideoFrame, bool]]:
    """For a file whose timestamps cannot be trusted: count frames from its start, or from a landmark."""
    places = np.fromiter((number for number, _ in timeline.landmarks.values()), int)
    signatures = list(timeline.landmarks)
    # Strictly before each frame, as deinterlacing looks one frame back.
    before = np.searchsorted(places, numbers) - 1
    frames, reached, frame = decode(stream, packets(container, stream)), -1, None
    frames, may_seek = _deinterlaced(frames) if deinterlace else frames, True
    with ExitStack() as reopened:
        for number, landmark in zip(numbers.tolist(), before):
            if may_seek and landmark >= 0 and places[landmark] > reached + LANDMARK_SPACING:
                nearest = signatures[max(0, landmark + 1 - SEEK_ATTEMPTS) : landmark + 1][::-1]
                found = _seek_landmark(container, stream, timeline, nearest)
                if not (may_seek := found is not None):
                    container, stream = reopened.enter_context(open_video(clip.path))
                first, frames = found or (0, decode(stream, packets(container, stream)))
                frames, reached = _deinterlaced(frames) if deinterlace else frames, first - 1
            if number > reached:
                frame, reached = next(islice(frames, number - reached - 1, None), None), number
            if frame is None:
                return
            yield frame, True


def _seek_landmark(
    container: InputContainer, stream: VideoStream, timeline: Timeline, nearest: list[Signature]
) -> tuple[int, Iterator[av.VideoFrame]] | None:
    """The number of a landmark no later than the first of `nearest`, and the frames from it on.

    Such files land only roughly where they are asked to, so the landmark must be recognised before counting starts.
    """
    latest = timeline.landmarks[nearest[0]][0]
    for signature in nearest:
        start, stamp = timeline.landmarks[signature]
        with suppress(av.FFmpegError):
            container.seek(stamp, stream=stream)
            frames = decode(stream, packets(container, stream))
            for frame in islice(frames, latest - start + 2 * LANDMARK_SPACING):
                if frame.key_frame and (known := timeline.landmarks.get(keyframe_signature(frame))):
                    if known[0] <= latest:
                        return known[0], chain([frame], frames)
                    break
    return None


def _deinterlaced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """One frame for each, with the second field made to fit the first, as players do."""
    for _, alike in groupby(frames, layout_of):
        yield from filtered(alike, [DEINTERLACE])


def _by_seeking(
    container: InputContainer, stream: VideoStream, timeline: Timeline, numbers: np.ndarray
) -> Iterator[tuple[av.VideoFrame, bool]]:
    """Each frame, and whether it is the one asked for. The next that decodes stands in for one that does not."""
    stamps = timeline.stamps[numbers]
    keys = np.searchsorted(timeline.keyframes, stamps, side="right") - 1
    wanted = set(stamps.tolist())
    frames = decode(stream, _needed_packets(container, stream, wanted))
    frame, reached = None, timeline.stamps[0]
    for stamp, key in zip(stamps, keys):
        if np.searchsorted(timeline.stamps, timeline.keyframes[key]) > np.searchsorted(timeline.stamps, reached) + 1:
            frames = _seek(container, stream, timeline.keyframes[: key + 1], stamp, wanted)
        while frame is None or reached < stamp:
            if (frame := next(frames, None)) is None:
                return
            reached = reached if frame.pts is None else frame.pts
        yield frame, reached == stamp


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
