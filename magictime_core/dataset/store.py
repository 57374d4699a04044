"""Finished work, one small file for each outcome, so that no build repeats it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ..files import write_text
from ..hashing import digest
from ..video.clips import Clip
from .manifest import FORMAT_VERSION

WORK_FOLDER = ".work"

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Store:
    """Records are filed by their type, under a key made of everything that they depend on."""

    dataset: Path
    read_only: bool = False

    def load(self, kind: type[Record], key: str) -> Record | None:
        with suppress(FileNotFoundError, ValidationError):  # a damaged record is work to be done again
            return kind.model_validate_json(self._path(kind, key).read_bytes())
        return None

    def save(self, key: str, record: BaseModel) -> None:
        if not self.read_only:
            write_text(self._path(type(record), key), record.model_dump_json())

    def _path(self, kind: type[BaseModel], key: str) -> Path:
        return self.dataset / WORK_FOLDER / f"{kind.__name__.lower()}-v{FORMAT_VERSION}" / f"{key}.json"


def clip_key(clip: Clip) -> str:
    """Changes when the clip's files do, but not when their folder is moved."""
    statuses = [(file.name, file.stat()) for file in clip.files()]
    stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
    return digest(clip.path.name, stamps, clip.start, clip.stop, clip.crop)
