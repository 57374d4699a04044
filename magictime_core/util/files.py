"""Reading and writing files without losing anyone's work."""

import json
import logging
import os
import platform
import re
import shutil
import time
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from .hashing import digest
from .ownership import require_ours

MAX_TEXT_BYTES = 1 << 30
MACHINE = digest(platform.node())[:6]
SCRATCH_NAME = re.compile(r"\.partial-[0-9a-f]{12}(?:-(?P<machine>[0-9a-f]{6})-(?P<process>\d+))?(\.\w+)?")
ABANDONED_SECONDS = 24 * 3600
# What Excel and Notepad save. Among all the encodings that exist, a short text is too often taken for a rare one.
CODE_PAGES = ["cp874", "cp932", "cp949", "big5hkscs", "gb18030", *(f"cp{number}" for number in range(1250, 1259))]
WINDOWS_ENCODINGS = ["utf-8", "utf-16", *CODE_PAGES]

log = logging.getLogger(__name__)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A text file as editors and spreadsheets save it, with every kind of line ending read as a newline."""
    if path.stat().st_size > limit:
        raise MagicTimeError(f"{path} is larger than {limit / 2**20:g} MiB, the limit for this kind of file.")
    try:
        text = path.read_text(encoding="utf-8-sig")  # first, so that valid UTF-8 is never left to a guess
    except UnicodeDecodeError:
        text = read_windows_text(path)
    if "\0" in text:
        raise not_utf8(path)
    return text


def read_windows_text(path: Path) -> str:
    # Guess from the lines that are not ASCII: many that are would outweigh the few that tell code pages apart.
    telling = [line for line in path.read_bytes().split(b"\n") if not line.isascii()]
    try:
        import chardet

        encoding = chardet.detect(b"\n".join(telling), include_encodings=WINDOWS_ENCODINGS)["encoding"] or "utf-8"
        text = path.read_text(encoding=encoding)
    except (UnicodeError, ImportError, TypeError) as error:  # ComfyUI may have no chardet, or one from before 7
        raise not_utf8(path) from error
    if encoding.lower() != "utf-16":
        if 2 * sum("\ufffd" not in line.decode(errors="replace") for line in telling) >= len(telling):
            raise MagicTimeError(f"{path} mixes UTF-8 with another encoding. Save all of it as UTF-8.")
        log.warning("%s was read as %s. If its letters come out wrong, save it as UTF-8.", path, encoding)
    return text


def not_utf8(path: Path) -> MagicTimeError:
    return MagicTimeError(f"{path} is not UTF-8 text. Save the file as UTF-8.")


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise MagicTimeError(f"{path} is not valid JSON: {error}") from error


@contextmanager
def writing(path: Path, scratch: str) -> Iterator[None]:
    """Report a failure to write a scratch file as one to write `path`. Errors that name other files pass through."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and scratch not in str(error.filename)):
            raise
        held = isinstance(error, PermissionError) and path.is_file()  # Windows replaces no file that is open
        advice = " Close it in any other program." if held else ""
        raise MagicTimeError(f"Cannot write {path}: {error.strerror}.{advice}") from error


def expanded(path: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises for a file called ~bud.jpg, as no user has that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def folded(name: str) -> str:
    """For comparing file names. Windows and macOS ignore case, and a Mac stores accents apart from their letters."""
    return unicodedata.normalize("NFD", name).casefold()


def scratch_name() -> str:
    """A hidden name that says which process is writing, so that a later run can tell whether it was killed."""
    return f".partial-{uuid.uuid4().hex[:12]}-{MACHINE}-{os.getpid()}"


@cache  # a cache's folder gets thousands of files, and must not be listed for each
def clear_abandoned(folder: Path) -> None:
    """Delete the scratch files of killed runs. One from another machine is given a day to be finished."""
    for path in folder.glob(".partial-*"):
        if name := SCRATCH_NAME.fullmatch(path.name):
            import psutil

            with suppress(OSError):  # another run may be clearing it too
                killed = name["machine"] == MACHINE and not psutil.pid_exists(int(name["process"]))
                if killed or time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    remove(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path with the same suffix, which becomes `path` only if the block succeeds. It may be a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(path.parent)
    scratch = path.with_name(scratch_name() + path.suffix)
    try:
        with writing(path, scratch.name):
            yield scratch
            if scratch.is_dir() and path.is_dir() and not any(path.iterdir()):
                path.rmdir()  # Windows replaces no folder, not even an empty one
            scratch.replace(path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        # A file's name need not be valid Unicode. In JSON, the escape reads back as the same name.
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def require_replaceable(path: Path, overwrite: bool = False) -> None:
    """`require_free` for a file that gets a seal. Somebody else's is refused even with `overwrite`."""
    require_ours(path)
    require_free(path, overwrite)


def require_free(path: Path, overwrite: bool = False) -> None:
    """Refuse, before any work is done, a target that holds something or cannot be written. An empty folder is free."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise MagicTimeError(f"{path} already exists. Choose another name, or pass --overwrite.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    # Try writing there. `tempfile` would hang on Windows, where it retries every name after a permission error.
    trial = (path.parent if path.is_file() else nearest) / scratch_name()
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise MagicTimeError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep a second run out of an output folder. The lock ends with its process, however that ends."""
    from filelock import FileLock, Timeout  # it imports asyncio, which would slow every command's start

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise MagicTimeError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    with lock:
        yield


def check_version(path: Path, found: object, newest: int) -> None:
    """Refuse a stored format that only a later release can read."""
    if str(found) not in map(str, range(1, newest + 1)):
        raise MagicTimeError(f"{path} has format version {found}; this release reads up to {newest}. Update MagicTime.")
