import pytest

from tests.training.fixtures import quick, write_clips, write_narrow_model
from training.config import load_config
from training.recipe import train


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    return write_narrow_model(tmp_path_factory.mktemp("narrow"))


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips") / "my clips 植物")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def settings(narrow, clips, cache, tmp_path):
    """Settings for a quick run into `tmp_path / "out"`."""

    def make(**changes):
        return quick(**{"model": narrow, "data": clips, "out": tmp_path / "out", "cache": cache, **changes})

    return make


@pytest.fixture
def run(settings):
    return lambda overwrite=False, **changes: train(load_config(None, settings(**changes)), overwrite=overwrite)


@pytest.fixture(scope="session")
def unbroken(narrow, clips, cache, tmp_path_factory):
    """The folder of a whole run with the quick settings."""
    return train(load_config(None, quick(narrow, clips, tmp_path_factory.mktemp("unbroken"), cache=cache))).out
