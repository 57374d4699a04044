"""The folder that mini ships in."""

import shutil
from dataclasses import replace
from pathlib import Path

from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.recognise import find_adapters

BASE_FILES = "model.json", "checkpoint.safetensors", "motion_module.safetensors"
UNWATCHED = {"held_out": 0, "evaluate_every": 0, "preview_every": 0, "keep_steps": 0, "tracker": "none"}


def bundle(base: Path, adapters: Path, out: Path) -> None:
    """Put a base and its adapters into one folder, in half precision."""
    out.mkdir(parents=True, exist_ok=True)
    for name in BASE_FILES:
        shutil.copyfile(base / name, out / name)
    for kind, path in find_adapters(adapters).items():
        adapter = read_adapter(path, kind)
        layers = {
            name: replace(pair, down=pair.down.half(), up=pair.up.half()) for name, pair in adapter.layers.items()
        }
        token = adapter.progress.half() if kind == "temporal" and adapter.progress is not None else None  # T's counts
        trained_on = {"model": "mini", "adapters": "none"}
        write_adapter(out / path.name, replace(adapter, layers=layers, base=trained_on, progress=token))
