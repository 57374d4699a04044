"""Footage from video files and folders of photos: checked, scanned for cuts, bucketed, and cached as latents."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from magictime_core.backbones.base import Backbone
from magictime_core.dataset.manifest import CaptionedClip, read_manifest
from magictime_core.errors import MagicTimeError
from magictime_core.prompts import checked
from magictime_core.sampling import MIN_SIDE
from magictime_core.threads import ahead, usable_cores
from magictime_core.video.clips import Size
from magictime_core.video.extract import Cascade, scan_clip
from magictime_core.video.read import probe, read_frames

from .cache import Cache, digest, share_out, stamp
from .footage import Clip, View
from .progress import counted

ASPECTS = 9 / 16, 3 / 4, 4 / 3, 16 / 9
THREADS = min(4, usable_cores())


def buckets(width: int, height: int, size_step: int) -> list[Size]:
    """The training size, its quarter turn, and the common shapes at about its area."""
    step = size_step * max(1, min(width, height) // 8 // size_step)

    def side(aspect: float) -> int:
        return round(math.sqrt(width * height * aspect) / step) * step

    shapes = [(side(aspect), side(1 / aspect)) for aspect in (1, *ASPECTS)]
    return [(width, height), (height, width), *(shape for shape in shapes if min(shape) >= MIN_SIDE)]


def nearest_bucket(sizes: Sequence[Size], width: int, height: int) -> Size:
    return min(sizes, key=lambda size: abs(math.log(size[0] / size[1] * height / width)))


def scanned(source: CaptionedClip, cascade: Cascade, cache: Cache) -> Clip:
    """A clip at its own size. Every frame is decoded once, so that a bad file shows now and not in mid-run."""
    clip = source.clip
    pictures = digest(stamp(clip.files()), clip.start, clip.stop, clip.crop)
    key = digest(pictures, cascade, cascade.threshold)
    if key not in cache:
        info = probe(clip)
        if info.frames < 2:
            raise MagicTimeError(f"{clip} has only one frame.")
        cuts = scan_clip(clip, cascade).cuts
        cache[key] = torch.tensor([info.width, info.height, len(cuts), *cuts, *info.times], dtype=torch.float64)
    (width, height, count), rest = cache[key][:3].int().tolist(), cache[key][3:].numpy()
    cuts, times = rest[:count].astype(int).tolist(), rest[count:]
    timelapse, caption = source.kind != "ordinary", checked(source.caption)
    return Clip(
        source.id, caption, len(times), (width, height), timelapse, tuple(cuts), source.title, (), pictures, times
    )


class VideoFootage:
    def __init__(
        self, data: Path, caption: str | None, cascade: Cascade, cache: Path, sizes: Sequence[Size], encoder: str
    ) -> None:
        """Check every caption and clip. Those that cannot be read go into `skipped`, with the reason.

        Each clip gets the one of `sizes` that is nearest its shape. `encoder` identifies the model that encodes them.
        """
        manifest = read_manifest(data, caption)
        self.scans, self.cache = Cache(cache / "scans"), Cache(cache / "latents")
        self.skipped = dict(manifest.skipped)
        self.sources: list[CaptionedClip] = []
        self.clips: list[Clip] = []
        self.cascade, self.sizes, self.encoder = cascade, sizes, encoder
        share_out(self.scan, manifest.clips)
        if not self.clips:
            raise MagicTimeError(f"None of the clips in {data} can be read. {next(iter(self.skipped.values()))}")

    def scan(self, sources: Sequence[CaptionedClip]) -> None:
        def attempt(source: CaptionedClip) -> Clip | str:
            try:
                return scanned(source, self.cascade, self.scans)
            except (MagicTimeError, OSError) as error:
                if str(self.scans.folder) in str(error):
                    raise  # the disk is full or read-only, which is no fault of the clip
                return str(error)

        outcomes = list(counted("Checking clips", ahead(attempt, sources, THREADS), len(sources)))
        self.skipped |= {source.id: outcome for source, outcome in zip(sources, outcomes) if isinstance(outcome, str)}
        self.sources = [source for source in sources if source.id not in self.skipped]
        self.clips = [
            replace(clip, size=nearest_bucket(self.sizes, *clip.size)) for clip in outcomes if isinstance(clip, Clip)
        ]

    def key(self, view: View) -> str:
        clip = self.clips[view.clip]
        return digest(self.encoder, clip.stamp, clip.size, view.frames)

    def prepare(self, backbone: Backbone, views: Sequence[View]) -> None:
        by_clip = defaultdict(list)
        for view in dict.fromkeys(views):
            by_clip[view.clip].append(view)
        share_out(lambda groups: self.encode(backbone, groups), list(by_clip.values()))

    @torch.no_grad()
    def encode(self, backbone: Backbone, groups: Sequence[list[View]]) -> None:
        missing = [views for group in groups if (views := [view for view in group if self.key(view) not in self.cache])]
        for views, frames in zip(missing, counted("Encoding clips", ahead(self.read, missing, 2), len(missing))):
            for view in views:
                pixels = torch.from_numpy(np.stack([frames[number] for number in view.frames])).to(backbone.device)
                latents = backbone.encode_video(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
                self.cache[self.key(view)] = latents.to(backbone.dtype)

    def read(self, views: Sequence[View]) -> dict[int, np.ndarray]:
        """The frames of one clip's views, in one pass over its file."""
        numbers, clip = sorted({number for view in views for number in view.frames}), views[0].clip
        return dict(zip(numbers, read_frames(self.sources[clip].clip, numbers, self.clips[clip].size)))

    def latents(self, views: Sequence[View]) -> Tensor:
        return torch.stack([self.cache[self.key(view)] for view in views])
