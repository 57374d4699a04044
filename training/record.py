"""`training.json`: what each stage was trained with, and how far it got. It gets shared, so it holds no paths."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import atomic, check_version, read_json, write_json
from magictime_core.util.hashing import digest
from magictime_core.util.lists import first_few
from magictime_core.util.ownership import BLANK_SEAL, is_sealed, seal
from magictime_core.weights.bases import public_name
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind

from . import cache
from .footage import Clip
from .history import PREVIEWS, STEPS, History

FORMAT = 2
RECORD, CARD, PAGE = "training.json", "README.md", "progress.html"
CHECKPOINTS, LOGS = "checkpoints", "logs"
FOLDERS = CHECKPOINTS, PREVIEWS, STEPS, LOGS
EVENT_FILES = f"{LOGS}/events.out.tfevents.*"  # TensorBoard's
SOURCES = "model", "checkpoint", "vae", "text_encoder", "start_from"  # each has a name, and on disk a hash
SHARED = "style", *SOURCES, *(f"{key}_hash" for key in SOURCES)  # by all the adapters in a folder
ADJUSTABLE = "steps", "learning_rate"  # these may change between one sitting of a stage and the next
# Version 1's defaults, where they have changed.
VERSION_1_SETTINGS = {"frame_choice": "dynamic", "clean": False, "vae": None, "text_encoder": None}
VERSION_1_SETTINGS |= {"mirror": False, "held_out": 0.05, "recipe": "paper"}
CLIP_DIGITS = 8


def adapter_path(out: Path, kind: AdapterKind) -> Path:
    return out / f"{kind}_adapter.safetensors"


@dataclass
class Record:
    out: Path
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)  # hashes of the names of our event files, which name the computer
    version_1: bool = False  # whether the run began in that format: it goes on with the defaults of that time
    edited: bool = False  # by the user; such a record is brought up to date, but never discarded
    extras: dict[Any, Any] = field(default_factory=dict)  # what the user added
    history: History = field(default_factory=History)

    @classmethod
    def read(cls, out: Path) -> "Record":
        path = out / RECORD
        match read_json(path):
            case {"format_version": 1, "stages": dict(stages), **extras} if all(map(is_stage, stages.values())):
                logs = [digest(file.name) for file in out.glob(EVENT_FILES)]
                return cls(
                    out, {name: migrated(each) for name, each in stages.items()}, logs, True, bool(extras), extras
                )
            case {
                "format_version": 2,
                "stages": dict(stages),
                "logs": list(logs),
                "version_1": bool(version_1),
                **extras,
            } if all(map(is_stage, stages.values())):
                extras.pop("seal", None)
                with suppress(ValidationError):
                    history = History.model_validate(extras.pop("history", {}))
                    return cls(out, stages, logs, version_1, not is_sealed(path), extras, history)
            case {"format_version": version}:
                check_version(path, version, FORMAT)
        raise MagicTimeError(f"{path} is not MagicTime's record of training. Choose another --out.")

    def save(self) -> None:
        document = {"format_version": FORMAT, "stages": self.stages, "logs": self.logs, "version_1": self.version_1}
        document["history"] = self.history.model_dump(mode="json")
        with atomic(self.out / RECORD) as scratch:
            write_json(scratch, document | self.extras | ({} if self.edited else {"seal": BLANK_SEAL}))
            if not self.edited:
                seal(scratch)

    def checkpoint(self, name: str) -> Path:
        return self.out / CHECKPOINTS / f"{name}.safetensors"

    def finished(self) -> dict[str, dict[str, Any]]:
        return {name: stage for name, stage in self.stages.items() if "result" in stage}

    def steps_done(self, name: str) -> int:
        """The steps behind a stage's adapter files. While it is being extended, those are still the earlier ones."""
        return self.stages[name]["settings"]["steps"] if name in self.finished() else 0

    def trained(self) -> list[AdapterKind]:
        return [kind for kind in ADAPTER_KINDS if any(kind in name.split("+") for name in self.finished())]

    def check(self, name: str, kinds: Sequence[AdapterKind], settings: dict[str, Any], clips: Sequence[Clip]) -> None:
        """Refuse to pass off earlier work as the result of other settings."""
        finished = name in self.finished()
        begun = finished or (name in self.stages and self.checkpoint(name).exists())
        earlier = self.stages[name] if begun else next(iter(self.finished().values()), {"settings": settings})
        before = settings | VERSION_1_SETTINGS | earlier["settings"]  # what version 1 did not record cannot be compared
        goes_on = settings["steps"] > self.steps_done(name)
        fixed = [key for key in settings if not goes_on or key not in ADJUSTABLE] if begun else SHARED
        changed = [key for key in fixed if before[key] != settings[key]]
        changes = list(dict.fromkeys(describe_change(key, before, settings, clips) for key in changed))
        if not finished:
            changes += [
                f"joint, since the {kind} adapter is trained already" for kind in kinds if kind in self.trained()
            ]
        if changes:
            further = (
                f" To train it further, change nothing but to raise its steps above {self.steps_done(name)}, "
                f"or use --start-from {self.out} with another --out."
            )
            raise MagicTimeError(
                f"{self.out} holds a run with other settings for the {name} stage: {'; '.join(changes)}. "
                f"Choose another --out, or pass --overwrite to start again.{further * finished}"
            )


def is_stage(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("settings"), dict)


def migrated(stage: dict[str, Any]) -> dict[str, Any]:
    """Version 1 gave files and folders by their absolute paths."""
    names = {key: public_name(str(path)) for key in SOURCES if (path := stage["settings"].get(key))}
    return stage | {"settings": stage["settings"] | names}


def facts_of(clip: Clip) -> tuple[Any, ...]:
    weight = [clip.weight] * (clip.weight != 1)  # version 1 had none
    return clip.name, clip.caption, clip.title, clip.frames, clip.size, clip.timelapse, clip.cuts, *weight


def footage_settings(clips: Sequence[Clip]) -> dict[str, str]:
    """A hash for each clip tells which one changed. Version 1 had only the other, of them all."""
    return {"footage": cache.digest(list(map(facts_of, clips))), "clips": " ".join(map(clip_hash, clips))}


def clip_hash(clip: Clip) -> str:
    return digest(*facts_of(clip), clip.selection)[:CLIP_DIGITS]


def describe_change(key: str, before: Mapping[str, Any], now: Mapping[str, Any], clips: Sequence[Clip]) -> str:
    if key in ("footage", "clips"):
        known = set(str(before["clips"]).split())
        names = [clip.name for clip in clips if clip_hash(clip) not in known]
        if not names:
            return "the clips, their order or their captions"
        return f"the weight, caption, range, crop or pictures of {first_few(names)} are new"
    source = key.removesuffix("_hash")
    if source != key and before[source] == now[source]:
        return f"{source} {now[source]} has other weights than it had"
    old, new = ("not set" if each[source] is None else each[source] for each in (before, now))
    return f"{source} was {old}, and is {new}"
