"""The authors' ChronoMagic dataset, fetched from the hub and laid out for the trainer."""

import shutil
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from ..errors import MagicTimeError
from ..util.files import atomic, exclusive
from ..util.tables import read_table
from ..weights.hub import download
from .manifest import CHRONOMAGIC_TABLE, EXPORT_FOLDER, TABLE

REPOSITORY = "BestWishYsh/ChronoMagic"
ARCHIVE = "video/video.zip"


def fetch(out: Path) -> Path:
    """Leave the captions and `video/ID.mp4` in `out`, carrying on from an earlier attempt. Returns `out`."""
    table, unpacked = out / CHRONOMAGIC_TABLE, out / EXPORT_FOLDER / ".unpacked"
    ours = out / EXPORT_FOLDER / ".download.zip"
    archive = out / ARCHIVE if (out / ARCHIVE).exists() else ours  # one that the user fetched is used, and kept
    if (out / TABLE).exists():
        raise MagicTimeError(f"{out} holds another dataset. Choose a new or empty folder.")
    with exclusive(out):
        if not table.exists():
            download(REPOSITORY, CHRONOMAGIC_TABLE, table, repo_type="dataset")
        if not unpacked.exists():
            if not archive.exists():
                download(REPOSITORY, ARCHIVE, archive, repo_type="dataset")
            _unpack(archive, {f"{row['videoid']}.mp4" for row in read_table(table, "videoid")})
            unpacked.touch()
        ours.unlink(missing_ok=True)
    return out


def _unpack(archive: Path, wanted: set[str]) -> None:
    """Put the wanted files beside the archive. Its own folders are ignored, so nothing can land anywhere else."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {
                name: each for each in opened.infolist() if (name := PureWindowsPath(each.filename).name) in wanted
            }
            if not members:
                raise MagicTimeError(f"{archive} holds none of the videos that the captions name.")
            missing = {name: each for name, each in members.items() if not archive.with_name(name).exists()}
            if (needed := sum(each.file_size for each in missing.values())) > shutil.disk_usage(archive).free:
                raise MagicTimeError(f"Cannot unpack {archive}: it needs {needed / 1e9:.1f} GB of free space.")
            for name, member in missing.items():
                with (
                    atomic(archive.with_name(name)) as scratch,
                    opened.open(member) as data,
                    scratch.open("wb") as file,
                ):
                    shutil.copyfileobj(data, file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise MagicTimeError(f"{archive} is damaged: {error}. Delete it, and download again.") from error
