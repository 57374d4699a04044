"""The output folder, and `training.json`: what each stage was trained with, and how far it got."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from magictime_core.errors import MagicTimeError
from magictime_core.files import check_version, read_json, write_json
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind

FORMAT = 1
MAX_RECORD_BYTES = 1 << 26
RECORD, CARD = "training.json", "README.md"
FOLDERS = CHECKPOINTS, PREVIEWS, LOGS = "checkpoints", "previews", "logs"
SHARED = "model", "style", "checkpoint", "start_from"  # by all the adapters in a folder
ADJUSTABLE = "steps", "learning_rate"  # these may change between one sitting of a stage and the next


def adapter_path(out: Path, kind: AdapterKind) -> Path:
    return out / f"{kind}_adapter.safetensors"


def result_files(out: Path) -> list[Path]:
    return [*(adapter_path(out, kind) for kind in ADAPTER_KINDS), out / CARD]


def check_folder(out: Path, overwrite: bool) -> None:
    """Make sure that training can replace nothing but its own work."""
    folders = [out / name for name in FOLDERS]
    taken = next(filter(Path.exists, folders if overwrite else folders + result_files(out)), None)
    if taken and not (out / RECORD).exists():
        hint = "." if taken in folders else ", or pass --overwrite."
        raise MagicTimeError(f"{taken} exists, and is not from an earlier run. Choose another --out{hint}")


def claim(out: Path, overwrite: bool) -> None:
    """Make a checked and locked folder ready. The record is emptied before what it vouches for is removed."""
    if overwrite or not (out / RECORD).exists():
        Record(out, {}).save()
    if overwrite:
        for folder in filter(Path.exists, (out / name for name in FOLDERS)):
            shutil.rmtree(folder)
        for file in result_files(out):
            file.unlink(missing_ok=True)
    for leftover in (path for name in ("", CHECKPOINTS, PREVIEWS) for path in (out / name).glob(".partial-*")):
        leftover.unlink()  # a killed run's


class Record:
    def __init__(self, out: Path, stages: dict[str, dict[str, Any]]) -> None:
        self.out, self.stages = out, stages

    @classmethod
    def read(cls, out: Path) -> "Record":
        document = read_json(out / RECORD, MAX_RECORD_BYTES)
        match document:
            case {"format_version": version, "stages": dict(stages)} if all(map(is_stage, stages.values())):
                check_version(out / RECORD, version, FORMAT)
                return cls(out, stages)
            case {"format_version": version}:
                check_version(out / RECORD, version, FORMAT)
        raise MagicTimeError(f"{out / RECORD} is not a record of training. Choose another --out, or pass --overwrite.")

    def save(self) -> None:
        write_json(self.out / RECORD, {"format_version": FORMAT, "stages": self.stages})

    def checkpoint(self, name: str) -> Path:
        return self.out / CHECKPOINTS / f"{name}.safetensors"

    def finished(self) -> dict[str, dict[str, Any]]:
        return {name: stage for name, stage in self.stages.items() if "result" in stage}

    def trained(self) -> list[AdapterKind]:
        return [kind for kind in ADAPTER_KINDS if any(kind in name.split("+") for name in self.finished())]

    def check(self, name: str, kinds: Sequence[AdapterKind], settings: dict[str, Any]) -> None:
        """Refuse to pass off earlier work as the result of other settings."""
        finished = name in self.finished()
        begun = finished or (name in self.stages and self.checkpoint(name).exists())
        earlier = self.stages[name] if begun else next(iter(self.finished().values()), {"settings": settings})
        fixed = [key for key in settings if finished or key not in ADJUSTABLE] if begun else SHARED
        changes = [
            "the clips or their captions" if key == "footage" else f"{key} was {before}, and is {settings[key]}"
            for key in fixed
            if (before := earlier["settings"].get(key)) != settings[key]
        ]
        if not finished:
            changes += [
                f"joint, since the {kind} adapter is trained already" for kind in kinds if kind in self.trained()
            ]
        if changes:
            further = f" To train it further, use --start-from {self.out} with another --out." if finished else ""
            raise MagicTimeError(
                f"{self.out} holds a run with other settings for the {name} stage: {'; '.join(changes)}. "
                f"Choose another --out, or pass --overwrite to start again.{further}"
            )


def is_stage(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("settings"), dict)
