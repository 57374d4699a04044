"""Telling what we wrote from what is the user's. We replace or delete only the first, and only while it is unedited.

A file proves both by its seal: a hash of the file, kept inside it in a comment or a metadata field. So the proof
survives copying and renaming, and needs no list on the side.
"""

import hashlib
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import MagicTimeError

LABEL, DIGITS = "magictime-seal-", 32
BLANK_SEAL = LABEL + "0" * DIGITS  # a writer puts this into its file, then calls `seal`
SEAL = re.compile(f"{LABEL}([0-9a-f]{{{DIGITS}}})".encode())


def seal(path: Path) -> None:
    """Fill in the blank seal of a finished file."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        start = content.find(BLANK_SEAL.encode()) + len(LABEL)
        assert start >= len(LABEL), f"{path} has no blank seal"
        content[start : start + DIGITS] = _hash_around(content, start)


def is_sealed(path: Path) -> bool:
    """Whether we wrote this file, and nobody has changed it since."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        seals = [(match.start(1), match[1]) for match in SEAL.finditer(content)]  # a page may embed sealed clips
        return any(digits == _hash_around(content, start) for start, digits in seals[:1] + seals[1:][-1:])


def _hash_around(content: mmap.mmap, start: int) -> bytes:
    with memoryview(content) as view:
        hashed = hashlib.sha256(view[:start])
        hashed.update(view[start + DIGITS :])
    return hashed.hexdigest()[:DIGITS].encode()


def require_ours(path: Path) -> None:
    """Refuse to replace a file that is not ours, whatever the user's options say."""
    if path.exists() and not is_sealed(path):
        raise not_ours(path)


def not_ours(path: Path) -> MagicTimeError:
    return MagicTimeError(
        f"{path} was not written by MagicTime, or has been edited since, so it is never replaced. "
        "Choose another name, or move it away."
    )


def require_apart(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """An input is never an output, nor inside one, under any spelling of its path or through any link."""
    files = [path for path in inputs if path and path.exists()]
    sources = {_identity(place): path for path in files for place in (*path.resolve().parents[:1], path)}
    for path in outputs:
        if path and path.exists() and (source := sources.get(_identity(path))):
            raise MagicTimeError(f"{source} is an input, so it cannot be the output too. Choose another name.")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
