"""What `magictime inspect` reports. A safetensors file is summarised from its header alone."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .checkpoint import PREFIXES
from .container import WeightFile, open_weights
from .kinds import ADAPTER_KINDS
from .models import read_card
from .names import split_own_key, split_release_key
from .provenance import contains_temporal, stated_scales, trained_on
from .recognise import identify, weights_in


def summarise(path: Path, check: bool = False) -> dict[str, Any]:
    """Facts about a weight file, or a folder of them. None stands for what cannot be told."""
    files = sorted(path.glob("[!.]*.safetensors"))
    if (path / "model.json").is_file():
        what = {"kind": "model", "description": "a model's folder", "place": "It belongs after --model."}
        return {"path": str(path), **what, "card": asdict(read_card(path)), "files": describe_each(files, check)}
    if files and weights_in(path) == path:
        what = {"kind": "folder", "description": "a folder of weights", "place": "Adapters go after --adapters."}
        return {"path": str(path), **what, "files": describe_each(files, check)}
    file = open_weights(weights_in(path))
    identity = identify(file)
    if check:
        for key in file.shapes:
            file.read([key])
    summary = {
        "path": str(file.path),
        **asdict(identity),
        "place": identity.place,
        "tensors": len(file.shapes),
        "parameters": sum(map(math.prod, file.shapes.values())),
    }
    if identity.kind in ADAPTER_KINDS:
        summary |= adapter_facts(file)
    elif identity.kind == "motion_module":
        summary |= motion_facts(file)
    elif identity.kind == "checkpoint":
        summary["parts"] = [part for part in PREFIXES if any(key.startswith(PREFIXES[part]) for key in file.shapes)]
    return summary


def describe_each(files: list[Path], check: bool) -> dict[str, str]:
    return {file.name: summarise(file, check)["description"] for file in files}


def adapter_facts(file: WeightFile) -> dict[str, Any]:
    split = split_own_key if file.metadata else split_release_key
    places = [(split(key), shape) for key, shape in file.shapes.items()]
    ranks = {place[0]: shape[0] for place, shape in places if place and place[1] == "down" and shape}
    facts = {"layers": len(ranks), "ranks": sorted(set(ranks.values()))}
    if file.metadata:
        return {**facts, **trained_on(file), "scale": number_or_text(file.metadata.get("scale", "per layer"))}
    scales = set((stated_scales(file.path, ranks) or {}).values())
    return {**facts, "backbone": "sd15", "scale": "per layer" if len(scales) > 1 else max(scales, default=None)}


def number_or_text(text: str) -> float | str:
    try:
        return float(text) if math.isfinite(float(text)) else text
    except ValueError:
        return text


def motion_facts(file: WeightFile) -> dict[str, Any]:
    lengths = [shape[1] for key, shape in file.shapes.items() if key.endswith(".pe") and len(shape) == 3]
    return {
        "max_frames": min(lengths, default=None),
        "objective": file.metadata.get("objective", "noise"),
        "contains_temporal": contains_temporal(file),
    }
