"""Finished work, one small file for each outcome, so that no build repeats it."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar
from zipfile import BadZipFile

from pydantic import BaseModel, ValidationError

from ..errors import MagicTimeError
from ..util.files import atomic
from ..util.hashing import digest
from ..video.clips import Clip
from .location import WORK_FOLDER

SAMPLE_BYTES = 1 << 16


class Arrays(Protocol):
    """A record that is too large for JSON."""

    def to_bytes(self) -> bytes: ...

    @classmethod
    def from_bytes(cls, data: bytes) -> Any: ...


Record = TypeVar("Record", bound=BaseModel)
ArrayRecord = TypeVar("ArrayRecord", bound=Arrays)


class StoreError(MagicTimeError):
    """A record cannot be written. A full disk is no fault of the clip in hand, and stops the build."""


@dataclass(frozen=True)
class Store:
    """Records are filed by their type, under a key made of everything that they depend on.

    A type whose meaning changes raises its VERSION. Its older records are then made again, as damaged ones are.
    """

    dataset: Path

    def load(self, kind: type[Record], key: str) -> Record | None:
        with suppress(FileNotFoundError, ValidationError):
            return kind.model_validate_json(self._path(kind, f"{key}.json").read_bytes())
        return None

    def save(self, key: str, record: BaseModel) -> None:
        self._write(self._path(type(record), f"{key}.json"), record.model_dump_json().encode())

    def load_arrays(self, kind: type[ArrayRecord], key: str) -> ArrayRecord | None:
        with suppress(FileNotFoundError, ValueError, EOFError, BadZipFile):
            return kind.from_bytes(self._path(kind, f"{key}.npz").read_bytes())
        return None

    def save_arrays(self, key: str, record: Arrays) -> None:
        self._write(self._path(type(record), f"{key}.npz"), record.to_bytes())

    def _path(self, kind: type, name: str) -> Path:
        return self.dataset / WORK_FOLDER / f"{kind.__name__.lower()}-v{getattr(kind, 'VERSION', 1)}" / name

    def _write(self, path: Path, data: bytes) -> None:
        try:
            with atomic(path) as scratch:
                scratch.write_bytes(data)
        except MagicTimeError as error:
            raise StoreError(error) from error.__cause__


def clip_key(clip: Clip) -> str:
    """Changes when the clip's files do, but not when their folder is moved.

    Files in two folders can share a name, a size and a date, so a little of the content counts too.
    """
    files = clip.files() or [clip.path]
    stamps = [(file.name, status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()]]
    sample = b""
    if files[0].is_file():
        with files[0].open("rb") as first:
            first.seek(stamps[0][1] // 2)
            sample = first.read(SAMPLE_BYTES)
    return digest(clip.path.name, stamps, zlib.crc32(sample), clip.start, clip.stop, clip.crop)
