"""What tensors cannot tell: an adapter's scale, and whether a motion module already contains adapter T.

Both are settled from metadata, then from a known file name. Otherwise the answer is None and the user has to say.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import MagicTimeError
from ..util.files import read_json
from .container import WeightFile

# The suffix is part of the name: a conversion of adapter S to safetensors may or may not have the 4 multiplied in.
KNOWN_SCALES = {"magic_adapter_s.ckpt": 4.0, "v3_sd15_adapter.ckpt": 1.0}
KNOWN_TO_CONTAIN_TEMPORAL = {
    "v3_sd15_mm_magictime_fp16.safetensors": True,
    "motion_module.ckpt": False,
    **{
        stem + suffix: False
        for stem in ("v3_sd15_mm", "mm_sd_v15_v2")
        for suffix in (".ckpt", ".safetensors", ".fp16.safetensors")
    },
}
DISTILLED_MODULES = re.compile(r"animatediff lightning|animate ?lcm|sd15 t2v beta")  # made without adapter T
TITLE_ENTRIES = ("modelspec.title", "ss_output_name")
# File names that say nothing, so that their folder has to.
GENERIC_NAME = re.compile(r"pytorch_lora_weights|diffusion_pytorch_model.*|adapter_model|(high|low)_noise_model")
MAX_TITLE = 200


def title_of(file: WeightFile) -> str:
    """What a file calls itself, by its name and in its metadata: lower-case words, with | between the names."""
    path = file.path.absolute()
    names = [Path(published_name(path)).stem, *(file.header.get(entry, "") for entry in TITLE_ENTRIES)]
    if GENERIC_NAME.fullmatch(names[0]):
        # The hub's cache has models--OWNER--NAME/snapshots/COMMIT/.
        names += [path.parent.name, *(part for part in path.parts if part.startswith("models--"))]
    return " | ".join(" ".join(re.findall("[a-z0-9]+", name[:MAX_TITLE].lower())) for name in names if name)


def published_name(path: Path) -> str:
    """A file's name without the " (1)" that a browser gives a second download."""
    return re.sub(r" ?\(\d+\)$", "", path.stem).lower() + path.suffix.lower()


def contains_temporal(file: WeightFile) -> bool | None:
    if file.metadata:
        return {"true": True, "false": False}.get(file.metadata.get("contains_temporal", ""))
    title = title_of(file)
    if DISTILLED_MODULES.search(title) and not re.search("magic|merge", title):
        return False
    return KNOWN_TO_CONTAIN_TEMPORAL.get(published_name(file.path))


def trained_on(file: WeightFile) -> dict[str, Any]:
    """The backbone, tags and base that one of our own adapters records."""
    try:
        base = {key: str(value) for key, value in json.loads(file.metadata["base"]).items()}
        return {"backbone": file.metadata["backbone"], "tags": file.metadata["tags"], "base": base}
    except (AttributeError, KeyError, RecursionError, ValueError) as error:
        raise MagicTimeError(f"{file.path} is damaged: its metadata lacks backbone, tags or base.") from error


def stated_scales(path: Path, ranks: Mapping[str, int]) -> dict[str, float] | None:
    """The scale of each layer of an adapter in one of the authors' layouts, given each layer's rank."""
    config = path.with_name("adapter_config.json")
    # A renamed file may lie beside another adapter's configuration.
    if path.stem.lower() == "adapter_model" and config.is_file():
        return scales_from(config, read_json(config), ranks)
    scale = KNOWN_SCALES.get(published_name(path))
    return None if scale is None else dict.fromkeys(ranks, scale)


def scales_from(path: Path, config: Any, ranks: Mapping[str, int]) -> dict[str, float]:
    """Each module's scale, by the peft configuration that `path` holds."""
    scales = {}
    try:
        rank_of = setting(path, config, "r", "rank_pattern")
        alpha_of = setting(path, config, "lora_alpha", "alpha_pattern")
        for module, rank in ranks.items():
            if (stated := rank_of(module)) != rank:
                raise MagicTimeError(f"{path} is another adapter's: it gives {module} rank {stated:g}, not {rank}.")
            scales[module] = alpha_of(module) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise MagicTimeError(f"{path} is not a LoRA configuration with a positive r and lora_alpha.") from error
    return scales


def setting(path: Path, config: dict[str, Any], name: str, overrides: str) -> Callable[[str], float]:
    """Each module's value. As in peft, the first pattern that matches the end of its name overrides the general one.

    peft runs the patterns as regular expressions, which can take for ever. The ones that it writes are plain names.
    """
    endings: dict[str, tuple[int, Any]] = {}
    for order, (pattern, value) in enumerate((config.get(overrides) or {}).items()):
        if not re.fullmatch(r"\^?[\w.]+", ending := pattern.replace("\\.", ".").removesuffix("$")):
            raise MagicTimeError(
                f"{path}: {overrides} must list layers by name, not by patterns such as {pattern[:60]}."
            )
        endings.setdefault(ending, (order, value))

    def value_of(module: str) -> float:
        parts = module.split(".")
        spellings = [f"^{module}", *(".".join(parts[start:]) for start in range(len(parts)))]
        matches = [endings[each] for each in spellings if each in endings]
        value = float(min(matches)[1] if matches else config[name])
        if not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}")
        return value

    return value_of
