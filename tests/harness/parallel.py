"""A pytest plugin that shares the tests between pytest-xdist's workers: `pytest -n logical`."""

import os
from collections import Counter

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # A worker has one core. It inherits these, and so does every process that it starts.
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def group_of(item):
    """The tests of one group run in one worker, one after another, and so set up their shared fixtures once."""
    if item.get_closest_marker("full_size"):
        return "full-size"
    folder = item.path.parent
    has_own_fixtures = folder != item.config.rootpath / "tests" and (folder / "conftest.py").exists()
    return (folder if has_own_fixtures else item.path).relative_to(item.config.rootpath).as_posix()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Start the longest groups first, so that no worker is left with one at the end."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    yield  # the other plugins mark and deselect
    if hasattr(config, "workerinput"):
        groups, cost = {item: group_of(item) for item in items}, Counter()
        for item, group in groups.items():
            cost[group] += 1000 if group == "full-size" else 20 if item.get_closest_marker("slow") else 1
        items.sort(key=lambda item: (-cost[groups[item]], groups[item]))
