"""Where a page or a plot may be written."""

import logging
from collections.abc import Iterable
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import require_replaceable
from ..util.ownership import LABEL, require_apart

# What our pages and plots held before they had seals.
UNSEALED_MARKS = b"<title>Clips compared</title>", b", with 95% intervals. Participants: "

log = logging.getLogger(__name__)


def check_output(path: Path, suffixes: tuple[str, ...], overwrite: bool, inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, a path that is an input, or that holds anything but our own unedited file."""
    if path.suffix.lower() not in suffixes:
        raise MagicTimeError(f"Cannot write {path}: it must be an {suffixes[0]} file.")
    require_apart([path], inputs)
    backup = path.with_suffix(f".old{path.suffix}")
    if overwrite and _predates_seals(path) and not backup.exists():
        path.rename(backup)  # nothing shows whether it was edited
        log.warning("%s came from an earlier release, and is kept as %s.", path, backup.name)
    require_replaceable(path, overwrite)


def _predates_seals(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return LABEL.encode() not in content and any(mark in content for mark in UNSEALED_MARKS)
