"""Footage from video files and folders of photos: checked, analysed, bucketed, and cached as latents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from magictime_core.backbones.base import Images
from magictime_core.backbones.catalogue import SD15_MIN_SIDE
from magictime_core.backbones.local import LocalBackbone
from magictime_core.dataset.manifest import CaptionedClip, read_manifest, read_weight
from magictime_core.dataset.store import clip_key
from magictime_core.diffusion.prompts import checked
from magictime_core.errors import MagicTimeError
from magictime_core.util.threads import ahead, usable_cores
from magictime_core.video import clips
from magictime_core.video.analysis import VERSION, Analysis, analyse_thumbnails, read_clean
from magictime_core.video.clips import Size
from magictime_core.video.extract import Cascade, scan_clip
from magictime_core.video.read import probe

from .cache import LATENTS, SCANS, Cache, digest, share_out
from .config import Config
from .footage import Clip, View
from .meter import counted
from .mirroring import may_mirror

ASPECTS = 9 / 16, 3 / 4, 4 / 3, 16 / 9
THREADS = min(4, usable_cores())


def buckets(width: int, height: int, size_step: int) -> list[Size]:
    """The training size, its quarter turn, and the common shapes at about its area."""
    step = size_step * max(1, min(width, height) // 8 // size_step)

    def side(aspect: float) -> int:
        return round(math.sqrt(width * height * aspect) / step) * step

    shapes = [(side(aspect), side(1 / aspect)) for aspect in (1, *ASPECTS)]
    return [(width, height), (height, width), *(shape for shape in shapes if min(shape) >= SD15_MIN_SIDE)]


def nearest_bucket(sizes: Sequence[Size], width: int, height: int) -> Size:
    return min(sizes, key=lambda size: abs(math.log(size[0] / size[1] * height / width)))


def scan(clip: clips.Clip, cascade: Cascade, find_change: bool) -> tuple[Tensor, Analysis | None]:
    """The tensor holds width, height, the number of cuts, the cuts, then each frame's time.

    Every frame is decoded, so that a bad file shows now and not in mid-run.
    """
    info = probe(clip)
    if info.frames < 2:
        raise MagicTimeError(f"{clip} has only one frame.")
    damaged: dict[int, str] = {}
    frames = cascade.frames(clip, damaged)
    analysis = analyse_thumbnails(frames, info.frames, damaged, cascade.scan) if find_change else None
    cuts = (analysis or scan_clip(clip, cascade)).cuts
    return torch.tensor([info.width, info.height, len(cuts), *cuts, *info.times], dtype=torch.float64), analysis


def selection_of(clip: clips.Clip) -> str:
    return digest(clip.start, clip.stop, clip.crop, [file.stat().st_size for file in clip.files() or [clip.path]])


class VideoFootage:
    def __init__(self, config: Config, data: Path, cache: Path, sizes: Sequence[Size], encoder: str) -> None:
        """Check every caption and clip. Those that cannot be read go into `skipped`, with the reason.

        Each clip gets the one of `sizes` that is nearest its shape. `encoder` identifies the model that encodes them.
        """
        manifest = read_manifest(data, config.caption)
        self.scans, self.cache = Cache(cache / SCANS), Cache(cache / LATENTS)
        self.config, self.cascade, self.sizes, self.encoder = config, Cascade(config.cascade), sizes, encoder
        self.weights = {source.id: read_weight(manifest.rows[source.id]) for source in manifest.clips}
        outcomes = list(zip(manifest.clips, share_out(self.check_all, manifest.clips)))
        self.skipped = manifest.skipped | {source.id: why for source, why in outcomes if isinstance(why, str)}
        self.sources = [source.clip for source, clip in outcomes if isinstance(clip, Clip)]
        self.clips = [clip for _, clip in outcomes if isinstance(clip, Clip)]
        if not self.clips:
            raise MagicTimeError(f"None of the clips in {data} can be read. {next(iter(self.skipped.values()))}")

    def check_all(self, sources: Sequence[CaptionedClip]) -> list[Clip | str]:
        return list(counted("Checking clips", ahead(self.check, sources, THREADS), len(sources)))

    def check(self, source: CaptionedClip) -> Clip | str:
        """The clip as it trains, or why it cannot."""
        timelapse = source.kind != "ordinary"
        find_change = timelapse and self.config.frame_choice == "change"
        try:
            caption, stamp = checked(source.caption), clip_key(source.clip)
            key = self.scan_key(stamp, find_change)
            cached = key in self.scans and (not find_change or f"{key}-analysis" in self.scans)
            fresh, analysis = (None, None) if cached else scan(source.clip, self.cascade, find_change)
        except (MagicTimeError, OSError) as error:
            return str(error)
        if fresh is not None:
            self.scans[key] = fresh  # a full disk is no fault of the clip, and stops the run
        if analysis:
            self.scans[f"{key}-analysis"] = torch.frombuffer(bytearray(analysis.to_bytes()), dtype=torch.uint8)
        elif find_change:
            analysis = Analysis.from_bytes(self.scans[f"{key}-analysis"].numpy().tobytes())
        (width, height, count), rest = self.scans[key][:3].int().tolist(), self.scans[key][3:].numpy()
        cuts, times = tuple(rest[:count].astype(int).tolist()), rest[count:]
        size = nearest_bucket(self.sizes, width, height)
        # A run must not go on with other frames than it began with, as a later release might choose.
        selection = selection_of(source.clip) + (f"-{VERSION}" if analysis else "")
        marks: dict[str, Any] = {"stamp": stamp, "selection": selection, "times": times, "analysis": analysis}
        marks |= {"weight": self.weights[source.id], "mirror": may_mirror(self.config.mirror, caption, source.title)}
        return Clip(source.id, caption, len(times), size, timelapse, cuts, source.title, **marks)

    def scan_key(self, stamp: str, find_change: bool) -> str:
        return digest(stamp, self.cascade, self.cascade.threshold, *[VERSION] * find_change)

    def corrections(self, clip: Clip) -> Analysis | None:
        return clip.analysis if self.config.clean else None

    def family(self, clip: Clip) -> str:
        cleaned = [self.scan_key(clip.stamp, True)] if self.corrections(clip) else []
        return digest(self.encoder, clip.stamp, clip.size, *cleaned)

    def key(self, view: View) -> str:
        return f"{self.family(self.clips[view.clip])}-{digest(view.frames)[:16]}" + "-1" * view.mirrored

    def forget_others(self) -> None:
        """Drop what was cached for other clips, sizes and models."""
        self.scans.keep_only({self.scan_key(clip.stamp, bool(clip.analysis)) for clip in self.clips})
        self.cache.keep_only(set(map(self.family, self.clips)))

    def prepare(self, backbone: LocalBackbone, views: Sequence[View]) -> None:
        by_clip = defaultdict(list)
        for view in dict.fromkeys(views):
            by_clip[view.clip].append(view)
        share_out(lambda groups: self.encode(backbone, groups), list(by_clip.values()))

    @torch.no_grad()
    def encode(self, backbone: LocalBackbone, groups: Sequence[list[View]]) -> None:
        missing = [views for group in groups if (views := [view for view in group if self.key(view) not in self.cache])]
        for views, frames in zip(missing, counted("Encoding clips", ahead(self.read, missing, 2), len(missing))):
            for view in views:
                pixels = torch.from_numpy(np.stack([frames[number] for number in view.frames])).to(backbone.device)
                pixels = (pixels.flip(2) if view.mirrored else pixels).permute(0, 3, 1, 2) / 127.5 - 1
                tensors = {"value": backbone.encode(pixels), **backbone.training_images(pixels)}
                self.cache.store(self.key(view), {name: each.to(backbone.dtype) for name, each in tensors.items()})

    def read(self, views: Sequence[View]) -> dict[int, np.ndarray]:
        """The frames of one clip's views, in one pass over its file."""
        numbers, clip = sorted({number for view in views for number in view.frames}), views[0].clip
        return dict(zip(numbers, self.frames(clip, numbers, self.clips[clip].size)))

    def frames(self, clip: int, numbers: Sequence[int], size: Size) -> np.ndarray:
        return read_clean(self.sources[clip], self.corrections(self.clips[clip]), numbers, size)

    def latents(self, views: Sequence[View]) -> Tensor:
        return torch.stack([self.cache[self.key(view)] for view in views])

    def images(self, views: Sequence[View]) -> Images:
        entries = [self.cache.entry(self.key(view)) for view in views]
        return {name: torch.cat([entry[name] for entry in entries]) for name in entries[0].keys() - {"value"}}
