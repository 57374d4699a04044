"""A pytest plugin: a deprecation warning that our call causes fails the test, in whichever process it is given."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.harness.startup import sitecustomize

LOG = pytest.StashKey[Path]()


def pytest_configure(config):
    folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    config.stash[LOG] = Path(folder.name, "deprecations.txt")
    patch.setenv(sitecustomize.LOG, str(config.stash[LOG]))
    patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)


# pytest resets Python's warnings before it collects, and before each test.
def pytest_collectstart(collector):
    if collector is collector.session:
        sitecustomize.watch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    sitecustomize.watch()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    finally:
        if (log := item.config.stash[LOG]).exists():
            calls = sorted(set(log.read_text(encoding="utf-8").splitlines()))
            log.unlink()
            pytest.fail("\n".join(["Our code makes deprecated calls:", *calls]), pytrace=False)
