"""Limits that the kernel enforces on this process for the length of a `with` block."""

import sys
from contextlib import contextmanager, nullcontext

import psutil
import pytest


@contextmanager
def limited(name, value):
    resource = pytest.importorskip("resource")
    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def memory_cap(megabytes=200):
    """Allocating more than this, on top of what is in use, fails. Import heavy libraries first.

    Only Linux enforces such a cap; elsewhere the block runs without one.
    """
    if sys.platform != "linux":
        return nullcontext()
    return limited("RLIMIT_DATA", psutil.Process().memory_info().data + megabytes * 2**20)


@contextmanager
def full_beyond(size):
    """Writes fail part-way, in the kernel, as on a full disk."""
    # A module first imported on the full disk would leave a truncated .pyc behind, and never import again.
    with pytest.MonkeyPatch.context() as patch, limited("RLIMIT_FSIZE", size):
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        yield


def sparse_file(path, size, start=b""):
    """A file of this many bytes that takes no room: `start`, then zeros."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path
