"""The settings of the bundled adapters, and the folder that they ship in."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.recognise import find_adapters

BASE_FILES = "model.json", "checkpoint.safetensors", "motion_module.safetensors"
TIME_LAPSES = 1536
UNWATCHED = {"held_out": 0, "evaluate_every": 0, "preview_every": 0, "tracker": "none"}
# Over the trainer's `mini` preset, which is sized for a CPU. The joint stage follows the schedule under `text`.
RECIPE: dict[str, Any] = {
    **UNWATCHED,
    "preset": "mini",
    "windows": 2,
    "keyframes": 9,
    "joint": ["temporal", "text"],
    "spatial": {"steps": 1080, "batch": 128, "rank": 16, "learning_rate": 4e-3, "warmup": 30},
    "temporal": {"rank": 24},
    "text": {
        "steps": 1800,
        "batch": 20,
        "rank": 16,
        "learning_rate": 2e-3,
        "warmup": 50,
        "ordinary_share": 0.25,
        "untagged_share": 0.15,
    },
}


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
        write_adapter(out / path.name, replace(adapter, layers=layers, base={"model": "mini", "adapters": "none"}))
