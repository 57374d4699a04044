"""A network's features for each clip. They are computed once, kept on disk, and read back one clip at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import MagicTimeError
from ..util.devices import if_memory_runs_out
from ..util.files import atomic
from ..util.hashing import sha256
from ..video.choice import even_frames
from ..video.clips import Clip
from ..video.read import probe, read_frames
from ..video.score.measure import FRAMES
from .networks import Network

FORMAT_VERSION = 1  # part of the folder's name; raise it when the frames given to a network change


class Features(Sequence[np.ndarray]):
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        return np.load(self.files[index])


def cached_features(network: Network, clip: Clip, cache: Path) -> Path:
    """The file that holds the clip's [rows, features]. It is named after the clip's contents and the weights."""
    path = cache / f"v{FORMAT_VERSION}-{network.digest}" / f"{sha256(*clip.files())[:32]}.npy"
    if not _is_intact(path):
        frames = read_frames(clip, even_frames(probe(clip).times, FRAMES), (network.side, network.side))
        with torch.inference_mode(), if_memory_runs_out(f"{network.name} ran out of memory. Try --device cpu."):
            features = network.embed(frames).cpu().numpy()
        if not np.isfinite(features).all():
            raise MagicTimeError(f"The network {network.name} gives features that are not finite for {clip}.")
        with atomic(path) as scratch:
            np.save(scratch, features)
    return path


def _is_intact(path: Path) -> bool:
    try:
        return np.load(path).ndim == 2
    except (OSError, ValueError, EOFError):
        return False
