"""Reading and writing files without losing anyone's work."""

import json
import shutil
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import MagicTimeError

MAX_TEXT_BYTES = 1 << 30


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A UTF-8 file, with or without a byte-order mark, with every kind of line ending read as a newline."""
    if path.stat().st_size > limit:
        raise MagicTimeError(f"{path} is larger than {limit / 2**20:g} MiB, the limit for this kind of file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise MagicTimeError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise MagicTimeError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    return text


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


def folded(name: str) -> str:
    """For comparing file names. Windows and macOS ignore case, and a Mac stores accents apart from their letters."""
    return unicodedata.normalize("NFD", name).casefold()


def scratch_name() -> str:
    return f".partial-{uuid.uuid4().hex[:12]}"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path with the same suffix, which becomes `path` only if the block succeeds. It may be a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(scratch_name() + path.suffix)
    try:
        with writing(path, scratch.name):
            yield scratch
            if scratch.is_dir() and path.is_dir() and not any(path.iterdir()):
                path.rmdir()  # Windows replaces no folder, not even an empty one
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        elif scratch.exists():
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        # A file's name need not be valid Unicode. In JSON, the escape reads back as the same name.
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def require_free(path: Path, overwrite: bool = False) -> None:
    """Refuse, before any work is done, a target that holds something or cannot be written. An empty folder is free."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise MagicTimeError(f"{path} already exists. Choose another name, or pass --overwrite.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    # Not `tempfile`: on Windows it takes a refusal for a name that is in use, and tries two billion others.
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
