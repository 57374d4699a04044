"""Which frames a video file really holds, and where. Headers are never believed."""

import logging
import re
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from ..errors import MagicTimeError
from .clips import MAX_FRAMES, MAX_VIDEO_PIXELS, NOMINAL_FPS, PHOTO_SUFFIXES, ClipInfo, Size
from .display import displayed_size

# Playlists are left out: FFmpeg would follow them to other files and to the network, whatever the file is called.
CONTAINERS = (
    "mov,matroska,avi,gif,apng,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,dv,ivf,nut,h264,hevc,m4v,mjpeg,obu,yuv4mpegpipe"
)
# In these, each packet is one frame and carries the time at which it is shown.
INDEXED_CONTAINERS = ("mov", "matroska")
INDEXED_CODECS = ("h264", "hevc", "av1", "vp9", "prores", "mjpeg", "ffv1")
MAX_OPENING = 1000  # packets remembered while waiting for the first frame
# These state all that a decoder needs, so opening them need not decode frames to find out.
SELF_DESCRIBING = (".mp4", ".m4v", ".mov", ".webm")
# Older PyAV fails on a tag that is not UTF-8 unless it is told not to. PyAV 19 never does, and has no such argument.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if hasattr(InputContainer, "metadata_errors") else {}
# Given options for decoders, older PyAV crashes the process on a file whose streams appear late, as in .mpg and .flv.
PROBES_WITH_OPTIONS = tuple(map(int, av.__version__.split(".")[:2])) >= (18, 1)
LANDMARK_SPACING = 16  # frames, at least; fewer are quicker to decode than to seek past
MISSING_FRAMES = 2.5  # by which a header may be out through rounding and reordering

Signature = tuple[int | None, int]  # a keyframe's timestamp, and a checksum of its pixels

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Timeline:
    """`stamps` and `keyframes` are sorted timestamps, and are empty for a file whose frames must be counted.

    Such a file has `landmarks`: keyframes that can be recognised, each with its number and the time to seek to.
    """

    info: ClipInfo
    stamps: np.ndarray
    keyframes: np.ndarray
    landmarks: dict[Signature, tuple[int, int]] = field(default_factory=dict)
    interlaced: bool = False


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    if not path.is_file():
        raise MagicTimeError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    limit = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    skipping = "all" if path.suffix.lower() in SELF_DESCRIBING else "default"
    decoding = {"skip_frame": skipping, **limit} if PROBES_WITH_OPTIONS else {}
    options = {"options": decoding, "container_options": {"format_whitelist": CONTAINERS}, **LENIENT_TAGS}
    try:
        # An absolute path cannot be taken for a protocol, as "12:30.mp4" would be.
        with av.open(str(path.absolute()), "r", **options) as container:
            streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
            if not streams or streams[0].codec_context is None:
                raise MagicTimeError(f"{path} holds no video that can be decoded.")
            streams[0].codec_context.options = limit
            yield container, streams[0]
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a video, or is damaged or incomplete"
        advice = " For photos, name their folder." if path.suffix.lower() in PHOTO_SUFFIXES else ""
        raise MagicTimeError(f"Cannot read {path}: {cause}.{advice}") from error


def packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """The stream's packets, up to its end or to where the file breaks off."""
    with suppress(av.InvalidDataError, av.EOFError):
        yield from (packet for packet in container.demux(stream) if packet.size)


def decode(stream: VideoStream, source: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """Like a player, carry on past packets that do not decode."""
    for packet in source:
        with suppress(av.FFmpegError):
            yield from stream.decode(packet)
    with suppress(av.FFmpegError):
        yield from stream.decode(None)


def read_timeline(path: Path) -> Timeline:
    status = path.stat() if path.exists() else None
    return _read_timeline(path, status and (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=32)
def _read_timeline(path: Path, _version: object) -> Timeline:
    with open_video(path) as (container, stream):
        if container.format.name.startswith("mov"):  # its count is the length of its index, and no mere claim
            _check_length(path, stream.frames)
        source = _limited(path, packets(container, stream))
        opening: deque[av.Packet] = deque(maxlen=MAX_OPENING)
        first = next(decode(stream, _noted(source, opening)), None)
        if first is None:
            raise MagicTimeError(f"No frame of {path} decodes. It is damaged, or larger than 8192x8192.")
        size = displayed_size(stream, first)
        codec = stream.codec_context.codec.canonical_name
        regular = container.format.name.startswith(INDEXED_CONTAINERS) and codec in INDEXED_CODECS
        if regular and not first.interlaced_frame and (index := _index_packets(chain(opening, source))):
            stamps, keyframes, held = index
            tick = float(stream.time_base or 0)
            return Timeline(_info(path, stream, size, (stamps - stamps[0]) * tick, held * tick), stamps, keyframes)
    return _count_frames(path, size)


def keyframe_signature(frame: av.VideoFrame) -> Signature:
    plane = frame.planes[0]
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(-1, abs(plane.line_size))
    return frame.pts, zlib.crc32(rows[::8, : plane.width].tobytes())  # the padding of a row holds anything


def _count_frames(path: Path, size: Size) -> Timeline:
    """Decode the whole file, as nothing less shows which frames it holds."""
    stamps, interlaced, held = array("d"), False, 0
    landmarks: list[tuple[Signature, tuple[int, int]]] = []
    with open_video(path) as (container, stream):
        for number, frame in enumerate(decode(stream, _limited(path, packets(container, stream)))):
            stamps.append(np.nan if frame.pts is None else frame.pts)
            interlaced |= bool(frame.interlaced_frame)
            held = getattr(frame, "duration", 0)  # older PyAV does not tell
            due = not landmarks or number >= landmarks[-1][1][0] + LANDMARK_SPACING
            if due and frame.key_frame and frame.pts is not None:
                landmarks.append((keyframe_signature(frame), (number, frame.pts)))
        tick = float(stream.time_base or 0)
        times = np.asarray(stamps) * tick
        if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
            times = np.arange(len(times)) / float(stream.guessed_rate or NOMINAL_FPS)
        info = _info(path, stream, size, times - times[0], held * tick)
    uses = Counter(signature for signature, _ in landmarks)
    distinct = {signature: place for signature, place in landmarks if uses[signature] == 1}
    return Timeline(info, np.empty(0, int), np.empty(0, int), distinct, interlaced)


def _info(path: Path, stream: VideoStream, size: Size, times: np.ndarray, last_held: float) -> ClipInfo:
    """With a warning if the frames end well before the header says that they do."""
    step = times[-1] / (len(times) - 1) if len(times) > 1 else 1 / float(stream.guessed_rate or NOMINAL_FPS)
    found, promised = times[-1] + max(last_held, step), _promised_seconds(stream)
    if promised - found <= MISSING_FRAMES * step:
        return ClipInfo(*size, times)
    warning = (
        f"{path.name} is cut short or damaged: only {len(times)} frames decode, "
        f"which last {found:.1f} of its {promised:.1f} seconds."
    )
    log.warning(warning)
    return ClipInfo(*size, times, (warning,))


def _promised_seconds(stream: VideoStream) -> float:
    """The video's length by its header, or 0. For other containers, FFmpeg only estimates it from what is there."""
    container, tick = stream.container, float(stream.time_base or 0)
    if container.format.name == "avi":
        return stream.frames * tick
    if container.format.name.startswith("mov"):
        return (stream.duration or 0) * tick
    if container.format.name.startswith("matroska") and isinstance(container, InputContainer):
        tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
        whole = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0  # sound may last longer
        end = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) if tag else whole
        return end - (stream.start_time or 0) * tick
    return 0


def _index_packets(source: Iterable[av.Packet]) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The timestamps of frames and of keyframes, and how long the last frame lasts, without decoding.

    None on any sign that packets and frames differ.
    """
    stamps, keyframes, end = array("q"), array("q"), 0
    for packet in source:
        unfilled = not any(memoryview(packet)[:16])  # a download that reserved its space and then stopped
        if packet.pts is None or packet.is_corrupt or unfilled:
            return None
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if not packet.is_discard:  # trimming without re-encoding leaves packets that are never shown
            if not keyframes or packet.pts < keyframes[0]:
                return None
            stamps.append(packet.pts)
            end = max(end, packet.pts + (packet.duration or 0))
    distinct = np.unique(stamps)
    return (distinct, np.sort(keyframes), end - distinct[-1]) if len(distinct) == len(stamps) > 0 else None


def _noted(source: Iterable[av.Packet], notes: deque[av.Packet]) -> Iterator[av.Packet]:
    for packet in source:
        notes.append(packet)
        yield packet


def _limited(path: Path, source: Iterable[av.Packet]) -> Iterator[av.Packet]:
    for count, packet in enumerate(source, 1):
        _check_length(path, count)
        yield packet


def _check_length(path: Path, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise MagicTimeError(f"{path} has more than {MAX_FRAMES:,} frames, the limit. Split it first.")
