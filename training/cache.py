"""Work that is done once and kept on disk, under a name made from everything that it depends on."""

import re
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from accelerate import PartialState
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor

from magictime_core.errors import MagicTimeError
from magictime_core.util import hashing
from magictime_core.weights.container import open_weights, write_weights

T = TypeVar("T")
Result = TypeVar("Result")

FORMAT = 1  # part of every name, so entries of another format are never found
MEMORY_BYTES = 1 << 29
KEY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]+)*")
SCANS, LATENTS, TEXT, REHEARSAL = "scans", "latents", "text", "rehearsal"


def digest(*parts: object) -> str:
    return hashing.digest(FORMAT, *parts)


def stamp(files: Iterable[Path]) -> str:
    """Changes when a file is replaced, edited, added or removed."""
    return digest([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)])


def share_out(work: Callable[[Sequence[T]], Result], items: Sequence[T]) -> Result:
    """Let each process cache its share. `work` must pass over what is cached already."""
    state = PartialState()
    if state.num_processes > 1:
        work(items[state.process_index :: state.num_processes])
        state.wait_for_everyone()
    return work(items)  # whatever went to another machine's disk


def is_entry(path: Path) -> bool:
    """Other trainers keep a `cache/latents` too."""
    with suppress(MagicTimeError):
        return bool(KEY.fullmatch(path.stem)) and open_weights(path).metadata.get("kind") == "cache"
    return False


class Cache:
    """Tensors by key. The first half gigabyte that is read stays in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.held: dict[str, dict[str, Tensor]] = {}
        self.room = MEMORY_BYTES

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def __contains__(self, key: str) -> bool:
        try:
            with safe_open(self.path(key), "pt"):  # which also refuses an entry cut short by a power failure
                return True
        except (OSError, SafetensorError):
            return False

    def keep_only(self, families: Set[str]) -> None:
        """Remove our other entries. A key's family is what comes before its dash, if it has one."""
        for path in self.folder.glob("*.safetensors"):
            if path.stem.partition("-")[0] not in families and is_entry(path):
                path.unlink()

    def __setitem__(self, key: str, tensor: Tensor) -> None:
        self.store(key, {"value": tensor})

    def __getitem__(self, key: str) -> Tensor:
        return self.entry(key)["value"]

    def store(self, key: str, tensors: dict[str, Tensor]) -> None:
        write_weights(self.path(key), tensors, {"kind": "cache"})

    def entry(self, key: str) -> dict[str, Tensor]:
        if key in self.held:
            return self.held[key]
        try:
            tensors = load(self.path(key).read_bytes())
        except (FileNotFoundError, SafetensorError) as error:
            raise MagicTimeError(f"{self.path(key)} was removed or changed during the run. Run again.") from error
        if (size := sum(tensor.nbytes for tensor in tensors.values())) <= self.room:
            self.held[key], self.room = tensors, self.room - size
        return tensors
