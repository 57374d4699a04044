"""Finished work, one small file for each outcome, so that no build repeats it."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..files import write_text
from ..hashing import digest
from ..video.clips import Clip
from .location import WORK_FOLDER

SAMPLE_BYTES = 1 << 16

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Store:
    """Records are filed by their type, under a key made of everything that they depend on.

    A type whose meaning changes raises its VERSION, and its older records are then made again.
    """

    dataset: Path

    def load(self, kind: type[Record], key: str) -> Record | None:
        with suppress(FileNotFoundError, ValidationError):  # a damaged record is work to be done again
            return kind.model_validate_json(self._path(kind, key).read_bytes())
        return None

    def save(self, key: str, record: BaseModel) -> None:
        write_text(self._path(type(record), key), record.model_dump_json())

    def _path(self, kind: type[BaseModel], key: str) -> Path:
        return self.dataset / WORK_FOLDER / f"{kind.__name__.lower()}-v{getattr(kind, 'VERSION', 1)}" / f"{key}.json"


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
