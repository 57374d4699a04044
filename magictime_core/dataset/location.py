"""Where a dataset's source is, recorded so that sharing the dataset gives away no path and no user's name.

dataset.json holds the way to the source as a short checksum of each folder's name. That is enough to pick the folder
out of a listing, and too little to tell its name.
"""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..util.files import check_version, read_json, write_json
from ..util.hashing import digest
from ..util.ownership import not_ours

FORMAT_VERSION = 2
INFO = "dataset.json"
WORK_FOLDER = ".work"
MAX_INFO_BYTES = 1 << 16
CHECKSUM_DIGITS = 4
VERSION_1_PATHS = "source", "absolute_source"
BACKSLASHES = re.compile(r"\\+")  # an OSError doubles those of a Windows path
LEADING_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?[\\/](?:[^\s\\/]+[\\/])+""")

log = logging.getLogger(__name__)


def read_info(dataset: Path) -> dict[str, Any]:
    """What a build recorded about its dataset, or nothing for any other folder."""
    path = dataset / INFO
    # Other trainers use this file name too, for JSON lines and tables of any size.
    if not path.is_file() or path.stat().st_size > MAX_INFO_BYTES or b"magictime_format" not in path.read_bytes():
        return {}
    if not isinstance(info := read_json(path), dict) or "magictime_format" not in info:
        return {}
    check_version(path, info["magictime_format"], FORMAT_VERSION)
    return info


def write_info(dataset: Path, root: Path, source: Path, first_video: str) -> None:
    """The way is recorded from the dataset and from the disk's root, so it can move with its source or without it."""
    earlier, path = read_info(dataset), dataset / INFO
    if not earlier and path.exists() and path.stat().st_size:
        raise not_ours(path)
    relative = Path(os.path.relpath(root, dataset)).parts if root.drive == dataset.drive else ()
    info = {key: value for key, value in earlier.items() if key not in (*VERSION_1_PATHS, "only")}  # the user's notes
    info |= {"magictime_format": FORMAT_VERSION, "first_video": first_video, "drive": root.drive}
    info |= {"from_dataset": [*map(_checksum, relative)], "from_drive": [*map(_checksum, root.parts[1:])]}
    write_json(path, info | ({} if source == root else {"only": source.name}))
    if source_folder(dataset) != root:
        log.warning("The trainer will not find %s, as a folder above it cannot be listed. Build beside it.", root)


def source_folder(dataset: Path) -> Path:
    """The folder that the file names in a dataset's table are relative to. If it is gone, the dataset's own."""
    info, here = read_info(dataset), dataset.resolve()
    places = [(here / str(info[key])).resolve() for key in VERSION_1_PATHS if key in info]
    for start, key in (here, "from_dataset"), (Path(f"{info.get('drive', '')}{os.sep}"), "from_drive"):
        if isinstance(way := info.get(key), list) and way:
            places += _follow(start, way, known=[*here.parts, *Path(os.path.expanduser("~")).parts])  # noqa: PTH111
    holding = [place for place in places if (place / str(info.get("first_video", ""))).exists()]
    return [*holding, *places, dataset][0]


def without_paths(text: str, *folders: Path) -> str:
    """A message for a file that gets shared: it names files relative to `folders`, and any others by name alone."""
    text = BACKSLASHES.sub(r"\\", text)
    for folder in sorted((each for each in folders if each.is_absolute() and each.name), reverse=True):
        spelled = re.escape(BACKSLASHES.sub(r"\\", str(folder)))
        text = folder.name.join(re.split(spelled, re.sub(rf"{spelled}[\\/]", "", text)))
    return LEADING_FOLDERS.sub("", text)


def _checksum(name: str) -> str:
    return name if name == ".." else digest(name)[:CHECKSUM_DIGITS]


def _follow(folder: Path, way: Sequence[str], known: Sequence[str]) -> list[Path]:
    """Every folder that the checksums lead to. `known` names get past a folder that cannot be listed, as /home."""
    if not way:
        return [folder]
    if way[0] == "..":
        return _follow(folder.parent, way[1:], known)
    names = set(known)
    with suppress(OSError):
        names.update(path.name for path in folder.iterdir())
    steps = [folder / name for name in sorted(names) if _checksum(name) == way[0]]
    return [found for step in filter(os.path.isdir, steps) for found in _follow(step, way[1:], known)]
