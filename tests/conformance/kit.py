"""The cases, their weights and the pass mark, for every route through the model."""

import hashlib
import json
import os
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.conformance import make_weights

FOLDER = Path(os.environ.get("MAGICTIME_CONFORMANCE", Path(__file__).parent))
# Cases with the same adapters run together, since applying them takes longer than a case does.
CASES = sorted(json.loads((FOLDER / "cases.json").read_text())["cases"], key=lambda case: case["adapters"])
KINDS = {"adapter_s": "spatial", "adapter_t": "temporal", "adapter_t_wide": "temporal", "adapter_text": "text"}


@cache
def vectors():
    return load_file(FOLDER / "vectors.safetensors")


@cache
def weights():
    """{name in the manifest: path}. The 4 GB are written once, and kept in the system's folder for temporary files."""
    if (FOLDER / "manifest.json.gz").exists():
        make_weights.MANIFEST = FOLDER / "manifest.json.gz"
    digest = hashlib.sha256(make_weights.MANIFEST.read_bytes()).hexdigest()[:12]
    root, manifest = Path(tempfile.gettempdir(), f"magictime-conformance-{digest}"), make_weights.load_manifest()
    if not (root / "complete").exists():
        for entry in manifest.values():
            make_weights.write(entry, root)
        (root / "complete").touch()
    return {name: root / entry["path"] for name, entry in manifest.items()}


def adapters(case):
    """{kind: path}."""
    return {KINDS[name]: weights()[name] for name in case["adapters"]}


def given(case, name):
    """An input. A list of embeddings comes as one tensor with a row for each clip."""
    key = case["inputs"][name]
    return torch.cat([vectors()[each] for each in key]) if isinstance(key, list) else vectors()[key]


def as_frames(clips):
    """The kit's [clips, channels, frames, height, width] as [clips · frames, channels, height, width]."""
    return clips.transpose(1, 2).flatten(0, 1)


def as_clips(frames, clips=1):
    return frames.unflatten(0, (clips, -1)).transpose(1, 2)


def check(case, **found):
    assert found.keys() >= case["outputs"].keys()
    for name, key in case["outputs"].items():
        stored, ours = vectors()[key], found[name].cpu()
        if name == "embedding" and "rows" in case["settings"]:
            ours = ours[:, slice(*case["settings"]["rows"])]
        if name == "timesteps":
            assert ours.tolist() == stored.tolist()
        else:
            assert ours.shape == stored.shape
            error = ((ours.double() - stored.double()).norm() / stored.double().norm()).item()
            assert error <= case["tolerance"], f"{case['name']}: {name} is off by {error:.1e}"
