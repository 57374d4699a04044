"""A short hash of weights, by which a record can name them without a path. It is the same on every machine."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import expanded, write_text
from ..util.hashing import digest, sha256
from .kinds import MODEL_PARTS, WEIGHT_SUFFIXES
from .recognise import candidates
from .release import model_folders

DIGITS = 16
CACHED_FROM_BYTES = 32 << 20  # smaller files are hashed in a moment
SHA256 = re.compile("[0-9a-f]{64}")

log = logging.getLogger(__name__)


def fingerprint(path: Path) -> str:
    """The start of a file's SHA-256, or a hash of the weight files in a folder."""
    if path.is_file():
        return cached_sha256(path.resolve())[:DIGITS]
    if not path.is_dir():
        raise MagicTimeError(f"{path} does not exist.")
    return digest(sorted((file.relative_to(path).as_posix(), fingerprint(file)) for file in weights_of(path)))[:DIGITS]


def remember(*sources: str | Path | None) -> None:
    """Note where weights lie, in this machine's cache alone, since adapters and clips give only their names."""
    for path in (expanded(source) for source in sources if source):
        with suppress(OSError, MagicTimeError):
            path = path.resolve() if path.is_dir() else path.absolute()  # a linked file keeps the name it was given by
            if path.exists() and not (entry := notes_on(path.name) / digest(path)).exists():
                write_text(entry, str(path))


def remembered(name: str) -> list[Path]:
    """Where weights of this name have been, latest first. They may have moved or changed since."""
    with suppress(OSError, ValueError):
        entries = sorted(notes_on(name).glob("[!.]*"), key=lambda entry: -entry.stat().st_mtime_ns)
        return [Path(entry.read_text(encoding="utf-8")) for entry in entries]
    return []


def notes_on(name: str) -> Path:
    return model_folders()[-1] / "places" / digest(name)


def weights_of(folder: Path) -> list[Path]:
    """A model's own weights or, in any other folder, the adapters. Training into a model's folder changes nothing."""
    if (folder / "model.json").is_file():
        return [folder / name for name in MODEL_PARTS if (folder / name).is_file()]
    networks = [config.parent for pattern in ("config.json", "[!.]*/config.json") for config in folder.glob(pattern)]
    files = [file for network in networks for file in network.glob("[!.]*") if file.suffix.lower() in WEIGHT_SUFFIXES]
    return files or candidates(folder)


def cached_sha256(file: Path) -> str:
    """A large file is read again only once it has changed."""
    status = file.stat()
    if status.st_size < CACHED_FROM_BYTES:
        return sha256(file)
    if file.parent.name == "blobs" and SHA256.fullmatch(file.name):  # the hub's cache names large files so
        return file.name
    entry = model_folders()[-1] / "fingerprints" / digest(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with suppress(OSError, ValueError):
        if SHA256.fullmatch(known := entry.read_text(encoding="ascii")):
            return known
    log.info("Hashing %s, which is needed only once", file.name)
    hashed = sha256(file)
    with suppress(OSError, MagicTimeError):  # a cache that cannot be written costs only time
        write_text(entry, hashed)
    return hashed
