from functools import cache

import pytest

from magictime_core.backbones.loading import load_backbone


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Gives the folder of a small random model, by the catalogue's name for the real one."""
    from benchmarks.random_transformers import write_small

    return cache(lambda model, **settings: write_small(tmp_path_factory.mktemp(model), model, **settings))


@pytest.fixture
def small(small_folder):
    return lambda model, **options: load_backbone(str(small_folder(model)), device="cpu", **options)
