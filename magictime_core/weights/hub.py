"""Downloading one file from the Hugging Face hub, so that a later run carries on where this one stopped.

huggingface_hub gives the address, size, checksum and the user's token. The transfer is ours, because its own
downloader discards a partial file, and neither reports progress to a caller nor lets one interrupt it.
"""

import glob
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import requests
from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from ..errors import MagicTimeError
from ..hashing import digest, sha256

OnProgress = Callable[[str, int, int], None]  # the file's name, bytes so far, bytes in all; it may raise to interrupt

CHUNK_BYTES = 1 << 20
FRUITLESS_ATTEMPTS = 3

log = logging.getLogger(__name__)


class HubUnavailable(MagicTimeError):
    """The hub cannot be reached, or refuses the file."""


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    etag: str  # the SHA-256 of a large file


def download(
    repo: str, name: str, target: Path, on_progress: OnProgress | None = None, repo_type: str = "model"
) -> None:
    """Write a repository's file to `target`, unless that exists. It appears only when it is whole and checked."""
    if target.exists():
        return
    url = hf_hub_url(repo, name, repo_type=repo_type)
    remote = look_up(url, target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock"), timeout=0):
            if not target.exists():  # another run may have just finished
                log.info("Downloading %s to %s", url, target)
                complete(remote, target, on_progress)
    except Timeout as error:
        raise MagicTimeError(f"Another run is downloading {target}. Wait for it to finish.") from error
    except OSError as error:
        raise MagicTimeError(f"Cannot write {target}: {error.strerror}.") from error


def look_up(url: str, target: Path) -> Remote:
    try:
        found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except EntryNotFoundError as error:
        raise MagicTimeError(f"The hub has no {url}. Update MagicTime, or save the file as {target}.") from error
    except Exception as error:  # the types differ with the HTTP library under each version of huggingface_hub
        raise unavailable(url, target, error) from error
    if found.size is None or found.etag is None:
        raise unavailable(url, target, "something other than the hub answered")
    return Remote(url, found.size, found.etag)


def unavailable(url: str, target: Path, cause: Exception | str) -> HubUnavailable:
    if status := getattr(getattr(cause, "response", None), "status_code", None):
        cause = f"the hub answered {status}"
    elif isinstance(cause, Exception):
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub cannot be reached"
    return HubUnavailable(
        f"Cannot download {url}: {cause}. Try again, set HF_ENDPOINT to a mirror, or save the file as {target}."
    )


def complete(remote: Remote, target: Path, on_progress: OnProgress | None) -> None:
    partial = partial_file(remote, target)
    done = partial.stat().st_size
    if shutil.disk_usage(target.parent).free < remote.size - done:
        raise MagicTimeError(f"Cannot write {target}: it needs {(remote.size - done) / 1e9:.1f} GB of free space.")
    with tqdm(desc=target.name, initial=done, total=remote.size, unit="B", unit_scale=True, disable=None) as bar:
        for done in transfer(remote, partial):
            bar.update(done - bar.n)
            if on_progress:
                on_progress(target.name, done, remote.size)
    size = partial.stat().st_size
    if size < remote.size:
        raise MagicTimeError(
            f"The download of {target} stopped at {size:,} of {remote.size:,} bytes. Run again to resume."
        )
    if size > remote.size or (re.fullmatch("[0-9a-f]{64}", remote.etag) and sha256(partial) != remote.etag):
        partial.unlink()
        raise MagicTimeError(f"The download of {target} does not match the hub's checksum. Run again to start afresh.")
    partial.replace(target)


def partial_file(remote: Remote, target: Path) -> Path:
    """Named after the file's version, so that bytes of two versions are never joined."""
    partial = target.with_name(f".{target.name}.{digest(remote.etag)[:12]}.partial")
    for other in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        if other != partial:
            other.unlink()
    partial.touch()
    return partial


def transfer(remote: Remote, partial: Path) -> Iterator[int]:
    """Append what is missing, yielding the size so far. Reconnects for as long as that brings new bytes."""
    fruitless, furthest = 0, partial.stat().st_size
    while furthest < remote.size and fruitless < FRUITLESS_ATTEMPTS:
        try:
            yield from append_rest(remote, partial)
        except requests.RequestException as error:
            log.debug("The connection broke: %s", type(error).__name__)  # its message holds a signed address
        size = partial.stat().st_size
        fruitless, furthest = (0, size) if size > furthest else (fruitless + 1, furthest)


def append_rest(remote: Remote, partial: Path) -> Iterator[int]:
    """The hub redirects large files to another host, by an address that expires. requests keeps the token from it."""
    headers = {**build_hf_headers(), "Range": f"bytes={partial.stat().st_size}-", "Accept-Encoding": "identity"}
    with requests.get(remote.url, headers=headers, stream=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        response.raise_for_status()
        # A server that ignores the range sends the whole file again.
        with partial.open("ab" if response.status_code == requests.codes.partial_content else "wb") as file:
            for chunk in response.iter_content(CHUNK_BYTES):
                file.write(chunk)
                yield file.tell()
                if file.tell() > remote.size:
                    return
