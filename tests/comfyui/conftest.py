import logging

import pytest

from tests.harness.workflows import Mini


@pytest.fixture(scope="session")
def mini(host):
    return Mini(host)


@pytest.fixture
def notices(caplog):
    """Call it for what the pack has logged since the last call. The tuned path logs nothing."""
    caplog.set_level(logging.INFO, "magictime_core")

    def taken():
        lines = [record.getMessage() for record in caplog.records if record.name.startswith("magictime_core.comfyui")]
        caplog.clear()
        return lines

    return taken
