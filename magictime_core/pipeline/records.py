"""A clip's record: every option that made it, with files by name and hash. Clips get shared, so it holds no path."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..backbones.catalogue import TRANSFORMERS
from ..diffusion.prompts import TAGS, escaped
from ..errors import MagicTimeError
from ..util.hashing import sha256
from ..video.clips import Clip
from ..video.write import read_settings
from ..weights.bases import find_named, public_name
from ..weights.kinds import HUB_NAME
from ..weights.models import BUILT_IN_MODELS
from ..weights.sources import Source, parse_source
from .options import OPTIONS, PICTURES, ModelChoice, Request, flag
from .prompt_lists import parsed

log = logging.getLogger(__name__)

IN_MEMORY = "(in memory)"
CIRCUMSTANCES = "version", "device", "precision"  # they change a clip by rounding alone, if at all
DECIDE_DEFAULTS = {"model", "motion_module", "lora", "preset", "seconds", "cfg"}
FILES = "model", "checkpoint", "motion_module", "vae", "text_encoder", *PICTURES


def describe(choice: ModelChoice, asked: Request, request: Request, hashes: Mapping[str, str]) -> dict[str, Any]:
    """`request` is what was `asked`, with the defaults filled in."""
    defaults = [name for name, value in vars(asked).items() if value is None and getattr(request, name) is not None]
    record = {
        name: recorded(name, value) for name, value in (vars(request) | vars(choice)).items() if value is not None
    }
    pictures = {name: picture_hash(value) for name in PICTURES if (value := getattr(request, name)) is not None}
    used = {name: value for name, value in record.items() if value != []}
    return used | {"defaults": defaults, "hashes": {**hashes, **pictures}, "version": __version__}


def recorded(name: str, value: Any) -> Any:
    if isinstance(value, Source):
        return public_name(value.path) + ("" if value.strength == 1 else f"@{value.strength}")
    if name in FILES:
        return public_name(value) if isinstance(value, str | Path) else IN_MEMORY
    return [recorded(name, each) for each in value] if isinstance(value, tuple) else value


def picture_hash(picture: Any) -> str:
    if isinstance(picture, Path):
        return sha256(*Clip(picture).files() if picture.is_dir() else [picture])[:16]
    return hashlib.sha256(np.asarray(picture).tobytes()).hexdigest()[:16]


def read_record(clip: Path) -> dict[str, Any]:
    record = read_settings(clip)
    if not record or not isinstance(record.get("prompt"), str):
        raise MagicTimeError(f"{clip} has no record of being generated. Editing or converting a clip can remove it.")
    return record if "version" in record else upgraded(record)


def upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no hashes, kept the tags in the prompt, and read brackets as plain text."""
    record = {name: value for name, value in old.items() if name in OPTIONS}
    tagged = old["prompt"].startswith(f"{TAGS}, ")
    record |= {"prompt": old["prompt"].removeprefix(f"{TAGS}, "), "tags": "on" if tagged else "off"}
    if not old.get("official"):
        record |= {name: escaped(str(record[name])) for name in ("prompt", "negative") if name in record}
        record |= {"then": [escaped(str(text)) for text in record["then"]]} if "then" in record else {}
    if "width" in old and "height" in old:
        record["size"] = f"{old['width']}x{old['height']}"
    return record | ({"adapters": [old["adapters"]]} if "adapters" in old else {})


def options_of(clip: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make a clip again, but for those `given`. Its files are looked for by name."""
    record = read_record(clip)
    if "first_seed" in record and "best_of" not in given:  # the winner is known, so there is no need to search again
        record["best_of"] = 1
    # A draft that is made again in full, say, takes the model's solver, unless the user had chosen one.
    anew = [name for name in OPTIONS if DECIDE_DEFAULTS & {*given} and name in (record.get("defaults") or ())]
    options: dict[str, Any] = {"prompt": record["prompt"]}
    skipped = {*given, *anew, *CIRCUMSTANCES}
    for name in (name for name in OPTIONS if name in record and name not in skipped):  # the model comes first
        options[name] = value = parsed(name, record[name], f"{clip}'s record")
        if name in ("adapters", "lora"):
            options[name] = [
                Source(found(clip, name, str(each.path)), each.strength) for each in map(parse_source, value)
            ]
        elif name in FILES and not is_published(name, str(value)):
            expected = record["hashes"].get(name) if isinstance(record.get("hashes"), dict) else None
            options[name] = found(clip, name, str(value), expected, given.get("model") or options.get("model"))
    return options


def is_published(option: str, name: str) -> bool:
    built_in = name.lower() in (*BUILT_IN_MODELS, *TRANSFORMERS)
    return option in ("model", "vae", "text_encoder") and (built_in or bool(HUB_NAME.fullmatch(name)))


def found(clip: Path, option: str, name: str, expected: str | None = None, model: str | Path | None = None) -> Path:
    """Failing a file with the `expected` hash, any of its name will do: what differs is reported later."""
    near = [clip.parent, clip.absolute().parent.parent, *([Path(model).parent] if model else [])]
    for wanted in [expected, ""] if expected and option not in PICTURES else [""]:
        if path := find_named(Path(name).name, wanted, near):
            return path
    raise MagicTimeError(f"{clip} was made with {name}, which is not beside it or here. Give it as {flag(option)}.")


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each option that differs between what two records asked for, a few words on how."""
    old, new = ({**record, "seed": record.get("first_seed", record.get("seed"))} for record in (old, new))
    # Version 1 left some options out, and recorded the effect of the tags and the winning seed in place of the request.
    unknown = {"tags", "fps", "solver", "shift", "high_noise_cfg", "restyle_strength", "best_of"} - old.keys()
    unknown |= {"tags", *CIRCUMSTANCES} | ({"seed"} if new.get("best_of", 1) > 1 and "then" not in new else set())
    names = ["prompt", *(each.name for each in fields(Request)[1:] + fields(ModelChoice)), "version"]
    names = [name for name in names if "version" in old or name not in unknown]
    changed = {
        name: f"{name} was {old.get(name, 'not set')!s:.60}, and is now {new.get(name, 'not set')!s:.60}"
        for name in names
        if old.get(name) != new.get(name)
    }
    before, now = (record["hashes"] if isinstance(record.get("hashes"), dict) else None for record in (old, new))
    files = [] if before is None or now is None else [n for n in {**before, **now} if before.get(n) != now.get(n)]
    return {name: f"the {name.replace('_', ' ')} has other contents" for name in files} | changed


def report_differences(clip: Path, record: Mapping[str, Any], given: Collection[str]) -> None:
    """Name what keeps a clip that was made again from being the same, other than the options that were changed."""
    old = read_record(clip)
    if "version" not in old:
        log.warning(f"{clip} is from MagicTime 0.1, which kept no hashes, so its files cannot be checked.")
    if old.pop("first_seed", None) is not None:
        old["best_of"] = 1
    for name, difference in differences(old, record).items():
        if name not in given or (name in FILES and old.get(name) == record.get(name)):
            log.warning(f"Unlike in {clip}, {difference}.")
