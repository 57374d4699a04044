"""A clip's record: every option that made it, with files by name and hash. Clips get shared, so it holds no path."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..backbones.catalogue import TRANSFORMERS
from ..diffusion.prompts import TAGS, escaped
from ..errors import MagicTimeError
from ..util.hashing import digest, sha256
from ..video.clips import Clip
from ..video.write import read_settings
from ..weights.bases import places, public_name
from ..weights.fingerprint import fingerprint, remember, weights_of
from ..weights.kinds import HUB_NAME
from ..weights.models import BUILT_IN_MODELS, FIRST_MINI
from ..weights.sources import Source, parse_source
from .options import FLOW, NAME_OR_PATH, OPTIONS, PICTURES, Keyframe, ModelChoice, Request, flag, parse_keyframe, parsed

log = logging.getLogger(__name__)

IN_MEMORY = "(in memory)"
CIRCUMSTANCES = "version", "device", "precision"  # they change a clip by rounding alone, if at all
FILES = "model", "infill", "checkpoint", "motion_module", "vae", "text_encoder", *PICTURES
SOURCES = "adapters", "lora"
DECIDE_DEFAULTS = {"model", "motion_module", "lora", "preset", "seconds", "cfg", "infill", "keep", "upscale"}
# What a record holds beside options: the ones that took the model's value, the start of a search for the best seed,
# and whether the prompt got the tags.
FACTS = {"prompt": str, "version": str, "hashes": dict, "defaults": list, "first_seed": int, "tagged": bool}


def describe(choice: ModelChoice, asked: Request, request: Request, hashes: Mapping[str, str]) -> dict[str, Any]:
    """`request` is what was `asked`, with the defaults filled in."""
    values = {name: value for name, value in (vars(request) | vars(choice)).items() if value is not None}
    record = {name: entry for name, value in values.items() if (entry := recorded(name, value)) != []}
    defaults = [name for name, value in vars(asked).items() if value is None and name in values]
    pictures = {name: picture_hash(values[name]) for name in PICTURES if name in values}
    if request.keyframe:
        pictures["keyframe"] = " ".join(picture_hash(each.picture) for each in request.keyframe)
    return record | {"defaults": defaults, "hashes": {**hashes, **pictures}, "version": __version__}


def recorded(name: str, value: Any) -> Any:
    if isinstance(value, Source):
        return public_name(value.path) + ("" if value.strength == 1 else f"@{value.strength}")
    if isinstance(value, Keyframe):
        return recorded("start_image", value.picture) + (
            "" if value.moment is None else f"@{100 * value.moment:.10f}".rstrip("0").rstrip(".") + "%"
        )
    if name in FILES:
        return public_name(value) if isinstance(value, str | Path) else IN_MEMORY
    return [recorded(name, each) for each in value] if isinstance(value, tuple) else value


def picture_hash(picture: Any) -> str:
    """Of a file, a folder of photos, a picture in memory, or a list of pictures."""
    if isinstance(picture, str | Path) and Path(picture).is_file():
        remember(picture)
        return fingerprint(Path(picture))
    if isinstance(picture, Path):
        return sha256(*Clip(picture).files())[:16]
    if isinstance(picture, list | tuple):
        return digest(*map(picture_hash, picture))[:16]
    return hashlib.sha256(np.asarray(picture).tobytes()).hexdigest()[:16]


def read_record(clip: Path) -> dict[str, Any]:
    """Anyone may have written it, so every entry is checked."""
    record = read_settings(clip)
    if not record or "prompt" not in record:
        raise MagicTimeError(f"{clip} has no record of being generated. Editing or converting a clip can remove it.")
    is_old = "version" not in record
    record = renamed(record) if is_old else {"hashes": {}, "defaults": []} | record
    for name, value in record.items():
        if name in OPTIONS:
            parsed(name, value, f"{clip}'s record")
        elif not isinstance(value, FACTS.get(name, ())):
            raise MagicTimeError(f"{clip}'s record has a {name!r:.40} that this release cannot read. Update MagicTime.")
    return upgraded(record) if is_old else record


def renamed(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1's entries under today's names."""
    record = {name: value for name, value in old.items() if name in OPTIONS or name == "prompt"}
    record |= {"size": f"{old['width']}x{old['height']}"} if "width" in old and "height" in old else {}
    return record | ({"adapters": [old["adapters"]]} if "adapters" in old else {})


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept the tags in the prompt, and read brackets as plain text."""
    tagged, plain = old["prompt"].startswith(f"{TAGS}, "), str if old.get("official") else escaped
    texts = {"prompt": plain(old["prompt"].removeprefix(f"{TAGS}, "))}
    texts |= {"negative": plain(old["negative"])} if "negative" in old else {}
    chapters = {"then": list(map(plain, old["then"]))} if "then" in old else {}
    return unspoken(old) | old | texts | chapters | {"tags": "on" if tagged else "off", "tagged": tagged}


def unspoken(old: Mapping[str, Any]) -> dict[str, Any]:
    """What version 1 did without recording it, and what takes an option now."""
    record: dict[str, Any] = {"clean": False} if "start_image" in old and "end_image" in old else {}
    if old.get("model") in BUILT_IN_MODELS and old.get("preset") != "draft":
        record |= {"solver": "ddim", "defaults": ["solver"]}
    if old.get("model") == "mini" and "adapters" not in old:
        record |= {"adapters": [public_name(FIRST_MINI)], "hashes": {"adapters": fingerprint(Path(FIRST_MINI))}}
    return record


def options_of(clip: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make a clip again, but for those `given`. Its files are looked for by name and hash."""
    record = read_record(clip)
    if "first_seed" in record and "best_of" not in given:  # the winner is known, so there is no need to search again
        record["best_of"] = 1
    # A default is left to the model, so that a draft made again in full, say, takes the model's solver. Only another
    # release's defaults must be spelt out.
    free = record.get("version") == __version__ or DECIDE_DEFAULTS & {*given}
    skipped = [*given, *CIRCUMSTANCES, *(record.get("defaults", ()) if free else ())]
    skipped += ["adapters"] * ("model" in given and is_first_mini(record.get("hashes", {}).get("adapters")))
    options: dict[str, Any] = {"prompt": record["prompt"]}
    if "version" not in record and not {"size", "model"} & {*given}:
        options["upscale"] = 1  # version 1 generated every size as it was asked for
    for name in (name for name in OPTIONS if name in record and name not in skipped):  # the model comes first
        options[name] = value = parsed(name, record[name], f"{clip}'s record")
        hashes, model = str(record.get("hashes", {}).get(name, "")), given.get("model") or options.get("model")
        if name in SOURCES:
            pairs = zip(map(parse_source, value), chain(hashes.split(), repeat("")))
            options[name] = [
                Source(found(clip, name, str(each.path), own, model), each.strength) for each, own in pairs
            ]
        elif name == "keyframe":
            keyframes = zip(map(parse_keyframe, value), chain(hashes.split(), repeat("")))
            options[name] = [(found(clip, name, str(each.picture), own, model), each.moment) for each, own in keyframes]
        elif name in FILES and not is_published(name, str(value)):
            options[name] = found(clip, name, str(value), hashes, model)
        elif name in FILES:
            log.info(f"Using {value} as {flag(name)}.")
    return options


def is_first_mini(hashed: object) -> bool:
    return hashed == fingerprint(Path(FIRST_MINI))


def is_published(option: str, name: str) -> bool:
    built_in = name.lower() in (*BUILT_IN_MODELS, *TRANSFORMERS, FLOW)
    return option in NAME_OR_PATH and (built_in or bool(HUB_NAME.fullmatch(name)))


def found(clip: Path, option: str, name: str, expected: str, model: str | Path | None) -> Path:
    """Failing a file with the `expected` hash, any of its name will do: what differs is reported."""
    near = [clip.parent, clip.absolute().parent.parent, *([Path(model).parent] if model else [])]
    named = [Path(FIRST_MINI)] if is_first_mini(expected) else places(Path(name).name, near)
    # A folder of clips is often named after the adapters that made them, and a restyled clip after its source.
    paths = [path for path in named if path.exists() and not path.samefile(clip)]
    paths = [path for path in paths if option in PICTURES or path.is_file() or weights_of(path)]
    if not paths:
        raise MagicTimeError(f"{clip} was made with {name}, which is not beside it or here. Give it as {flag(option)}.")
    path = next((path for path in paths if expected and fingerprint(path) == expected), paths[0]).absolute()
    log.info(f"Using {path} as {flag(option)}.")
    return path


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each option or file that differs between what two records asked for, a few words on how."""
    old, new = ({**record, "seed": record.get("first_seed", record.get("seed"))} for record in (old, new))
    if "version" in old:
        # Each adapter has a hash of its own too, which says more than its folder's.
        names = {**old["hashes"], **new["hashes"]}.keys() - {"adapters"}
        changed = sorted(name for name in names if old["hashes"].get(name) != new["hashes"].get(name))
        files = {name: f"the {name.replace('_', ' ')} has other contents" for name in changed}
    else:
        old, files = completed(old, new), {}
        if "adapters" in old and "hashes" not in old:
            files["adapters"] = "version 0.1 kept no hashes, so the adapters may have been trained again"
    options = {
        name: f"{name} was {old.get(name, 'not set')!s:.60}, and is now {new.get(name, 'not set')!s:.60}"
        for name in ("prompt", "tagged", *OPTIONS, "version")
        if old.get(name) != new.get(name)
    }
    if old.get("version") == "0.1" and "hashes" in old and new["model"] == "mini" and "adapters" not in new:
        options["adapters"] = f'mini has new adapters, and those of version 0.1 are --adapters "{FIRST_MINI}"'
    return files | options


def completed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 left out what was a default or had no option, and after a search recorded the winning seed alone."""
    same = {
        name: new[name]
        for name in (*new["defaults"], "shift", "high_noise_cfg", "upscale", "precision", "device")
        if name in new
    }
    searched = "then" not in old and isinstance(old["seed"], int) and 0 <= old["seed"] - new["seed"] < new["best_of"]
    search = {name: new[name] for name in ("seed", "best_of")} if searched else {}
    return {"best_of": 1, **same, **old, **search, "tags": new["tags"], "version": "0.1"}


def report_differences(clip: Path, record: Mapping[str, Any], given: Collection[str]) -> None:
    """Name what keeps a clip that is made again from being the same, other than the options that were changed."""
    old = read_record(clip)
    if "version" not in old and "shift" in record and "shift" not in given:
        log.warning(f"{clip} is from version 0.1, which took --shift from the model's scheduler_config.json.")
    if "version" not in old and "seconds" in old:
        log.warning(f"{clip} is from version 0.1, in which --seconds did not even out the pace.")
    if old.pop("first_seed", None) is not None:
        old["best_of"] = 1
    followers = old.get("defaults", ()) if DECIDE_DEFAULTS & {*given} else ()
    for name, difference in differences(old, record).items():
        if name not in (*given, *followers, "tagged") or (name in FILES and old.get(name) == record.get(name)):
            log.warning(f"Unlike in {clip}, {difference}.")
