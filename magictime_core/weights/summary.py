"""What `magictime inspect` reports. A safetensors file is summarised from its header alone."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .checkpoint import PREFIXES
from .container import WeightFile
from .few_step import expert_of, few_step_sampling
from .kinds import ADAPTER_KINDS, TABLE_FRAMES, TOKEN_KEY
from .models import read_card
from .names import Role, split_lora_key, split_own_key, split_release_key
from .provenance import contains_temporal, stated_scales, trained_on
from .quantised import SCALES, open_quantised
from .recognise import identify, lora_family, weights_in


def summarise(path: Path, check: bool = False) -> dict[str, Any]:
    """Facts about a weight file, or a folder of them. None stands for what cannot be told."""
    files = sorted(path.glob("[!.]*.safetensors"))
    if (path / "model.json").is_file():
        what = {"kind": "model", "description": "a model's folder", "place": "It belongs after --model."}
        return {"path": str(path), **what, "card": asdict(read_card(path)), "files": describe_each(files, check)}
    if (path / "config.json").is_file() and len(files) == 1:  # one of diffusers' networks
        path = files[0]
    elif files and weights_in(path) == path:
        what = {"kind": "folder", "description": "a folder of weights", "place": "Adapters go after --adapters."}
        return {"path": str(path), **what, "files": describe_each(files, check)}
    file = open_quantised(weights_in(path))
    identity = identify(file)
    if check:
        for key in file.shapes:
            if not key.endswith("scaled_fp8"):  # an empty mark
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
    elif identity.kind == "lora":
        summary |= lora_facts(file) | sampling_facts(file)
    elif identity.kind == "motion_module":
        summary |= motion_facts(file) | sampling_facts(file)
    elif identity.kind in ("transformer", "text_encoder") and any(key.endswith(SCALES) for key in file.shapes):
        summary["scaled"] = True
    elif identity.kind == "checkpoint":
        summary["parts"] = [part for part in PREFIXES if any(key.startswith(PREFIXES[part]) for key in file.shapes)]
    return summary


def describe_each(files: list[Path], check: bool) -> dict[str, str]:
    return {file.name: summarise(file, check)["description"] for file in files}


def ranks_of(file: WeightFile, split: Callable[[str], tuple[str, Role] | None]) -> dict[str, int]:
    places = [(split(key), shape) for key, shape in file.shapes.items()]
    return {place[0]: shape[0] for place, shape in places if place and place[1] == "down" and shape}


def lora_facts(file: WeightFile) -> dict[str, Any]:
    ranks, backbone = ranks_of(file, split_lora_key), lora_family(file.shapes)
    facts = {"layers": len(ranks), "ranks": sorted(set(ranks.values()))}
    return facts | ({"expert": expert_of(file.path) or "both"} if backbone == "wan" else {})


def sampling_facts(file: WeightFile) -> dict[str, Any]:
    recipe = few_step_sampling([file.path])
    return {"sampling": {key: value for key, value in asdict(recipe).items() if value is not None}} if recipe else {}


def adapter_facts(file: WeightFile) -> dict[str, Any]:
    ranks = ranks_of(file, split_own_key if file.metadata else split_release_key)
    facts = {"layers": len(ranks), "ranks": sorted(set(ranks.values()))}
    if file.metadata:
        facts["progress"] = TOKEN_KEY in file.shapes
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
        "max_frames": min(lengths, default=TABLE_FRAMES),
        "objective": file.metadata.get("objective", "noise"),
        "contains_temporal": contains_temporal(file),
    }
