"""A real SD1.5 VAE, by Stability AI (MIT licence, 335 MB). The hub's cache keeps it between runs."""

import pytest

REPOSITORY = "stabilityai/sd-vae-ft-mse"


@pytest.fixture(scope="session")
def real_vae():
    """Its weight file, in diffusers' layout and beside its config.json."""
    from magictime_core.errors import MagicTimeError
    from magictime_core.weights.vae import locate_vae

    try:
        return locate_vae(REPOSITORY)
    except MagicTimeError as error:
        pytest.skip(str(error))
