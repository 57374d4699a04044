"""What the sources were at the last build, so that the trainer never uses old ranges on other pictures."""

import hashlib
import unicodedata
from pathlib import Path

from pydantic import BaseModel

from ..errors import MagicTimeError
from ..util.files import folded
from ..util.tables import Row
from ..video.clips import Clip
from .spreadsheets import is_mangled
from .store import SAMPLE_BYTES, Store

SAMPLED_FILES, SAMPLED_BLOCKS = 8, 4


class Sources(BaseModel):
    hashes: dict[str, str] = {}  # by file
    files: dict[str, str] = {}  # by videoid
    sidecars: dict[str, str] = {}  # what each file is that only accompanies the footage

    @classmethod
    def read(cls, dataset: Path) -> "Sources":
        return Store(dataset).load(cls, "latest") or cls()

    def write(self, dataset: Path) -> None:
        Store(dataset).save("latest", self)

    def has_changed(self, root: Path, name: str) -> bool:
        return name in self.hashes and content_hash(root / name) not in (self.hashes[name], "")

    def restore_name(self, row: Row) -> None:
        """Undo what a spreadsheet has done to a `file` cell. The row's id tells even `002` from `02`."""
        if (composed := unicodedata.normalize("NFC", row["videoid"])) in self.files:  # a Mac splits accents off
            row["videoid"] = composed
        written, cell = self.files.get(row["videoid"], ""), row["file"]
        if written and (is_mangled(written, cell) or (cell not in self.hashes and folded(cell) == folded(written))):
            row["file"] = written


def content_hash(path: Path) -> str:
    """Of a recording's sizes and a few blocks of its bytes, so it survives copying. Empty if it cannot be read."""
    try:
        files = Clip(path).files()
        if not files or not all(map(Path.is_file, files)):  # opening a pipe would wait for ever
            return ""
        sizes = [file.stat().st_size for file in files]
        hashed = hashlib.sha256(str(sizes).encode())
        for number in sorted({(len(files) - 1) * step // (SAMPLED_FILES - 1) for step in range(SAMPLED_FILES)}):
            with files[number].open("rb") as file:
                for block in range(SAMPLED_BLOCKS):
                    file.seek(sizes[number] * block // SAMPLED_BLOCKS)
                    hashed.update(file.read(SAMPLE_BYTES))
    except (MagicTimeError, OSError):
        return ""
    return hashed.hexdigest()[:32]
