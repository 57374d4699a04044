"""The output folder. Training replaces or deletes only files that it wrote, and that nobody has edited since."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import clear_abandoned
from magictime_core.util.hashing import digest
from magictime_core.util.ownership import LABEL, is_sealed, not_ours
from magictime_core.video.write import read_settings
from magictime_core.weights.bases import base_of
from magictime_core.weights.container import open_weights, write_weights
from magictime_core.weights.kinds import ADAPTER_KINDS

from .model_card import seal_version_1_card
from .record import CARD, CHECKPOINTS, EVENT_FILES, FOLDERS, PREVIEWS, RECORD, Record, adapter_path


def is_our_weight_file(path: Path, kind: str) -> bool:
    """Version 1 put no seal into its files, so those are known by their metadata alone."""
    with suppress(MagicTimeError):
        metadata = open_weights(path).metadata
        return metadata.get("kind") == kind and (is_sealed(path) or LABEL not in str(metadata))
    return False


def is_our_checkpoint(path: Path) -> bool:
    return is_our_weight_file(path, "training state")


def is_our_preview(path: Path) -> bool:
    with suppress(MagicTimeError, OSError):
        return is_sealed(path) or (LABEL.encode() not in path.read_bytes() and read_settings(path) is not None)
    return False


def check_folder(out: Path, overwrite: bool) -> Record:
    """The record of the run in `out`, or an empty one. Refuses a folder where a file of the user would go."""
    if not (out / RECORD).exists():
        names = [*(out / name for name in (*FOLDERS, CARD)), *(adapter_path(out, kind) for kind in ADAPTER_KINDS)]
        if taken := next(filter(Path.exists, names), None):
            raise MagicTimeError(f"{taken} exists, and is not from an earlier run. Choose another --out.")
        return Record(out)
    record = Record.read(out)
    if overwrite and record.edited:
        raise not_ours(out / RECORD)
    for kind in ADAPTER_KINDS:
        path = adapter_path(out, kind)
        if (overwrite or kind not in record.trained()) and path.exists() and not is_our_weight_file(path, kind):
            raise not_ours(path)
    for path in map(record.checkpoint, (*record.stages, *ADAPTER_KINDS)):
        if path.exists() and not is_our_checkpoint(path):
            raise not_ours(path)
    return record


def discard_run(record: Record) -> None:
    """Remove a checked folder's run, but not its cache. The record is emptied before what it vouches for goes."""
    out = record.out
    Record(out, logs=record.logs).save()
    files = [
        *(adapter_path(out, kind) for kind in ADAPTER_KINDS),
        *filter(is_sealed, [out / CARD]),
        *filter(is_our_checkpoint, map(record.checkpoint, (*record.stages, *ADAPTER_KINDS))),
        *(path for path in (out / PREVIEWS).glob("*-[0-9]*-[0-9]*.gif") if is_our_preview(path)),
        *(path for path in out.glob(EVENT_FILES) if digest(path.name) in record.logs),
    ]
    for file in files:
        file.unlink(missing_ok=True)


def remove_paths(out: Path, base: Mapping[str, str]) -> None:
    """Version 1 put absolute paths into its adapters' `base`. Only that entry is written anew."""
    for kind in ADAPTER_KINDS:
        path = adapter_path(out, kind)
        if is_our_weight_file(path, kind) and any(PureWindowsPath(value).root for value in base_of(path).values()):
            file = open_weights(path)
            tensors = {key: tensor.clone() for key, tensor in file.read(file.shapes).items()}  # or Windows holds it
            write_weights(path, tensors, file.metadata | {"base": json.dumps(base)})


def claim(out: Path, overwrite: bool, captions: list[str]) -> None:
    """Make a locked folder ready for this run."""
    record = check_folder(out, overwrite)
    if record.version_1:
        seal_version_1_card(record, captions)
    if overwrite:
        discard_run(record)
    elif not (out / RECORD).exists():
        record.save()
    for name in "", CHECKPOINTS, PREVIEWS:
        clear_abandoned(out / name)
