"""Downloading one file from the Hugging Face hub, so that a later run carries on where this one stopped.

huggingface_hub gives the address, size, checksum and the user's token, and its HTTP client carries every request, so
all of them use the same certificates and proxies. The loop is ours, because its own downloader discards a partial
file, and neither reports progress to a caller nor lets one interrupt it.
"""

import glob
import itertools
import logging
import math
import re
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from pathlib import Path
from time import sleep, time
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from ..errors import MagicTimeError
from ..util.hashing import digest, sha256

OnProgress = Callable[[str, int, int], None]  # the file's name, bytes so far, bytes in all; it may raise to interrupt

CHUNK_BYTES = 1 << 20
WAITS = 1, 2, 4, 8, 16  # seconds before each new attempt, while none brings a new byte
LONGEST_WAIT = 300  # the hub counts requests in windows of five minutes
BUSY = {408, 429, 500, 502, 503, 504}
STATUSES = {
    401: "HF_TOKEN is missing or wrong",
    403: "access is refused, by that host or by a proxy or firewall",
    429: "too many requests; setting HF_TOKEN raises the limit",
    503: "it is overloaded or down",
}
HTTP_LOGGERS = "httpx", "httpx2"
URL_SECRETS = re.compile(r"(?<=://)[^\s/]*@|\?\S*")  # a mirror's password, and the query that signs an address

log = logging.getLogger(__name__)


class HubUnavailable(MagicTimeError):
    """The hub cannot be reached, or refuses the file."""


class RequestFailed(Exception):
    """Says which host failed, and how. The HTTP library's own message would hold a signed address."""

    def __init__(self, cause: str, status: int | None = None, retry_after: float = 0, hopeless: bool = False) -> None:
        super().__init__(cause)
        self.status, self.retry_after, self.hopeless = status, retry_after, hopeless


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    etag: str  # the SHA-256 of a large file


def without_secrets(text: str) -> str:
    return URL_SECRETS.sub("", text)


@contextmanager
def redacted_http_log() -> Iterator[None]:
    """httpx logs each address in full. ComfyUI keeps that level, and people attach its log to bug reports."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = without_secrets(record.getMessage()), ()
        return True

    for name in HTTP_LOGGERS:
        logging.getLogger(name).addFilter(redact)
    try:
        yield
    finally:
        for name in HTTP_LOGGERS:
            logging.getLogger(name).removeFilter(redact)


@redacted_http_log()
def download(
    repo: str, name: str, target: Path, on_progress: OnProgress | None = None, repo_type: str = "model"
) -> None:
    """Write a repository's file to `target`, unless that exists. It appears only when it is whole and checked."""
    if target.exists():
        return
    url = hf_hub_url(repo, name, repo_type=repo_type)
    remote = look_up(url, target, on_progress or ignore_progress)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock"), timeout=0):
            if not target.exists():  # another run may have just finished
                log.info("Downloading %s to %s", without_secrets(url), target)
                complete(remote, target, on_progress or ignore_progress)
    except Timeout as error:
        raise MagicTimeError(f"Another run is downloading {target}. Wait for it to finish.") from error
    except OSError as error:
        raise MagicTimeError(f"Cannot write {target}: {error.strerror}.") from error


def ignore_progress(name: str, done: int, total: int) -> None:
    pass


def look_up(url: str, target: Path, on_progress: OnProgress) -> Remote:
    """Waits only for a hub that is busy. Someone who is offline or refused should hear so at once."""
    for attempt in itertools.count():
        try:
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            break
        except EntryNotFoundError:
            advice = f"Update MagicTime, or save the file as {target}."
            raise MagicTimeError(f"The hub has no {without_secrets(url)}. {advice}") from None
        except Exception as error:
            failure = explain(error, url)
            if failure.status not in BUSY or not can_retry(failure, attempt):
                raise unavailable(url, target, failure) from None
        for _ in back_off(failure, attempt):
            on_progress(target.name, 0, 1)  # the size is not known yet
    if found.size is None or found.etag is None:
        raise unavailable(url, target, f"{host(url)} did not answer as the hub does")
    return Remote(url, found.size, found.etag)


def unavailable(url: str, target: Path, cause: object, advice: str = "Try again") -> HubUnavailable:
    advice += f", set HF_ENDPOINT to a mirror, or save the file as {target}."
    return HubUnavailable(f"Cannot download {without_secrets(url)}: {cause}. {advice}")


def complete(remote: Remote, target: Path, on_progress: OnProgress) -> None:
    partial = partial_file(remote, target)
    done = partial.stat().st_size
    if shutil.disk_usage(target.parent).free < remote.size - done:
        raise MagicTimeError(f"Cannot write {target}: it needs {(remote.size - done) / 1e9:.1f} GB of free space.")
    with tqdm(desc=target.name, initial=done, total=remote.size, unit="B", unit_scale=True, disable=None) as bar:
        try:
            for done in transfer(remote, partial):
                bar.update(done - bar.n)
                on_progress(target.name, done, remote.size)
        except RequestFailed as failure:
            advice = f"It stopped at {partial.stat().st_size:,} of {remote.size:,} bytes. Run again to resume"
            raise unavailable(remote.url, target, failure, advice) from None
    size = partial.stat().st_size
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
    attempt, furthest = 0, partial.stat().st_size
    while partial.stat().st_size < remote.size:
        try:
            yield from append_rest(remote, partial)
        except RequestFailed as failure:
            if (size := partial.stat().st_size) > furthest:
                attempt, furthest = 0, size
            if not can_retry(failure, attempt):
                raise
            yield from (size for _ in back_off(failure, attempt))
            attempt += 1


def append_rest(remote: Remote, partial: Path) -> Iterator[int]:
    with partial.open("r+b") as file, closing(chunks(remote, partial.stat().st_size)) as received:
        for offset, chunk in received:
            file.seek(offset)
            file.write(chunk)
            yield file.truncate()
            if file.tell() > remote.size:
                return
    if partial.stat().st_size < remote.size:
        raise RequestFailed(f"{host(remote.url)} sent only a part of the file")


def chunks(remote: Remote, start: int) -> Generator[tuple[int, bytes], None, None]:
    """A file's bytes from `start` on, each piece with its offset. A server that ignores the range starts at 0.

    The hub redirects large files to another host, by an address that expires. The client keeps the token from it.
    """
    url = remote.url
    client: Any = get_session()
    headers = {**build_hf_headers(), "Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    is_httpx = callable(client.stream)  # ComfyUI may have a huggingface_hub from before 1.0, which uses requests
    try:
        with client.stream("GET", url, **options) if is_httpx else client.get(url, stream=True, **options) as response:
            url = str(response.url)
            response.raise_for_status()
            offset = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            length, kind = (response.headers.get(name, "") for name in ("Content-Length", "Content-Type"))
            is_other = length != str(remote.size) if length else kind.startswith("text/html")
            if response.status_code != HTTPStatus.PARTIAL_CONTENT and is_other:  # it would overwrite what has come
                raise RequestFailed(f"{host(url)} sent something other than the file, such as a network's login page")
            for chunk in response.iter_bytes(CHUNK_BYTES) if is_httpx else response.iter_content(CHUNK_BYTES):
                yield offset, chunk
                offset += len(chunk)
    except RequestFailed:
        raise
    except Exception as error:
        raise explain(error, url) from None


def explain(error: Any, url: str) -> RequestFailed:
    """Goes by attributes, because the types differ with the HTTP library under each version of huggingface_hub."""
    with suppress(AttributeError, RuntimeError):
        url = str(error.request.url)  # where the redirects led
    if (response := getattr(error, "response", None)) is not None:
        status, wait = response.status_code, seconds_until(response.headers.get("Retry-After", ""))
        cause = f"{host(url)} answered {status}" + (f" ({STATUSES[status]})" if status in STATUSES else "")
        cause += f" and asks for a wait of {wait:.0f} s" if wait else ""
        # A 403 may only mean that the address has expired, and each attempt gets a new one.
        return RequestFailed(cause, status, wait, hopeless=status not in BUSY | {403} or wait > LONGEST_WAIT)
    if constants.HF_HUB_OFFLINE:
        return RequestFailed("HF_HUB_OFFLINE is set", hopeless=True)
    if "certificate" in str(error).lower():
        advice = "behind a proxy, name its authority's file in SSL_CERT_FILE and REQUESTS_CA_BUNDLE"
        return RequestFailed(f"the certificate of {host(url)} is not trusted ({advice})", hopeless=True)
    if "timed out" in str(error).lower():
        return RequestFailed(f"{host(url)} did not answer in time")
    return RequestFailed(f"{host(url)} cannot be reached, or broke the connection ({type(error).__name__})")


def host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def seconds_until(retry_after: str) -> float:
    """The Retry-After header holds either a number of seconds or a date."""
    if date := parsedate_tz(retry_after):
        return max(0, mktime_tz(date) - time())
    return float(retry_after) if retry_after.isdecimal() else 0


def can_retry(failure: RequestFailed, attempt: int) -> bool:
    return attempt < len(WAITS) and not failure.hopeless


def back_off(failure: RequestFailed, attempt: int) -> Iterator[None]:
    """Wait before the next attempt. Yields every second, so that the caller can be interrupted."""
    seconds = math.ceil(max(WAITS[attempt], failure.retry_after))
    log.info("%s. Trying again in %d s.", failure, seconds)
    for _ in range(seconds):
        yield
        sleep(1)
