"""Frames that are needed more than once. Past a small amount they wait on disk, so memory stays level with length."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from ..errors import MagicTimeError

IN_MEMORY = 64 << 20


class Spool:
    """Takes all of `frames` at once. They are uint8, and of one shape."""

    def __init__(self, frames: Iterable[np.ndarray]) -> None:
        self.file, self.lock = tempfile.SpooledTemporaryFile(IN_MEMORY), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.count = 0
        for frame in frames:
            self.shape, self.count = frame.shape, self.count + 1
            try:
                self.file.write(frame.tobytes())
            except OSError as error:
                raise no_room(error) from error

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> np.ndarray:
        length = math.prod(self.shape)
        with self.lock:
            self.file.seek(range(self.count)[number] * length)
            return np.frombuffer(bytearray(self.file.read(length)), np.uint8).reshape(self.shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(self.count))


def no_room(error: OSError) -> MagicTimeError:
    return MagicTimeError(
        f"Cannot keep the film's frames in {tempfile.gettempdir()}: {error.strerror}. Free some space, or set TMPDIR."
    )
