"""ComfyUI's entry point. Only the standard library is imported here, because pytest imports this file too."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> Any:
    _register_core()
    return importlib.import_module(".nodes", __name__).comfy_entrypoint()


def _register_core() -> None:
    """Make this clone's `magictime_core` importable by name, whatever the folder is called, leaving sys.path alone."""
    if "magictime_core" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(
        "magictime_core", Path(__file__).parent / "magictime_core/__init__.py"
    )
    assert spec and spec.loader
    sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)
