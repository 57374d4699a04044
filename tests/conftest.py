"""The real things that tests run against. Each is started once, on first use, and shared by the whole run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.comfyui import NEWEST, OLDEST, ROOT, Host, serve, unavailable
from tests.harness.vae import real_vae as real_vae

pytest_plugins = ["tests.harness.deprecations", "tests.harness.parallel"]

COMFYUI_FIXTURES = {"comfyui", "oldest_comfyui", "host"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if COMFYUI_FIXTURES & set(item.fixturenames):
            item.add_marker("comfyui")
        if (COMFYUI_FIXTURES | {"browser"}) & set(item.fixturenames):
            item.add_marker("slow")


def own_cache(tmp_path_factory):
    """The cache remembers where weights lie, which must reach neither the user's own nor another test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder := str(tmp_path_factory.mktemp("cache")))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
        yield


cache_of_the_run = pytest.fixture(own_cache, scope="session", autouse=True, name="cache_of_the_run")
cache_of_the_test = pytest.fixture(own_cache, autouse=True, name="cache_of_the_test")


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory):
    """A running ComfyUI server with this pack installed."""
    with serve(NEWEST, tmp_path_factory.mktemp("comfyui")) as server:
        yield server


@pytest.fixture(scope="session")
def oldest_comfyui(tmp_path_factory):
    with serve(OLDEST, tmp_path_factory.mktemp("oldest-comfyui")) as server:
        yield server


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """ComfyUI inside the test process, for tests that look at tensors and patchers."""
    return Host(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="module")
def browser():
    """Lasts for one module only: while Playwright runs, nothing else in this thread can use asyncio.run."""
    from playwright.sync_api import Error, sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    where = (
        {"executable_path": program} if program else {"channel": "chrome"}
    )  # which is on no PATH on Windows or macOS
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        try:
            launched = playwright.chromium.launch(args=flags, **where)
        except Error as error:
            unavailable(f"Neither Chromium nor Chrome starts: {error.message}")
        yield launched


@pytest.fixture
def page(browser):
    """A page in a fresh browser profile."""
    with browser.new_context(viewport={"width": 1600, "height": 1000}) as context:
        context.set_default_timeout(120_000)
        yield context.new_page()


@pytest.fixture(scope="session")
def magictime():
    """Runs the command in its own process. With `ok=False` it must fail, and without a traceback."""

    def run(*arguments, ok=True, cwd=ROOT, **options):
        start = f"import sys; sys.path[0] = {str(ROOT)!r}; from magictime_core.cli import main; main()"
        command = [sys.executable, "-X", "utf8", "-c", start, *map(str, arguments)]
        result = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", **options)
        assert (result.returncode == 0) == ok and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def real():
    """A folder of real photographs and clips, which are not ours to distribute."""
    if not (folder := os.environ.get("MAGICTIME_REAL")):
        pytest.skip("MAGICTIME_REAL names no folder of real material.")
    return Path(folder)


@pytest.fixture
def first_mini(tmp_path_factory, monkeypatch):
    """`mini` with the first release's adapters, for this process."""
    from magictime_core.weights import models

    folder = shutil.copytree(models.MINI, tmp_path_factory.mktemp("first") / "mini")
    shutil.copytree(models.FIRST_MINI, folder, dirs_exist_ok=True)
    monkeypatch.setattr(models, "MINI", folder)
