"""The output folder. Training replaces or deletes only files that it wrote, and that nobody has edited since."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path, PureWindowsPath

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import atomic, clear_abandoned
from magictime_core.util.hashing import digest
from magictime_core.util.ownership import LABEL, is_sealed, not_ours
from magictime_core.video.write import read_settings
from magictime_core.weights.adapter import Adapter
from magictime_core.weights.adapter_files import write_adapter
from magictime_core.weights.bases import base_of
from magictime_core.weights.comfy_folders import file_named
from magictime_core.weights.container import open_weights, write_weights
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind
from magictime_core.weights.models import folder_named

from .checkpoints import saved_step
from .history import PREVIEWS, STEPS, Snapshot
from .model_card import seal_version_1_card
from .record import CARD, CHECKPOINTS, EVENT_FILES, FOLDERS, PAGE, RECORD, Record, adapter_path

# A preview that the user has renamed, or a clip that they generated into its folder, is not the run's to delete.
PREVIEW_NAME = re.compile(rf"(\+?({'|'.join(ADAPTER_KINDS)}))+-\d{{6,}}-\d+\.gif")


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


def check_start(start_from: str | None, out: Path) -> None:
    """The adapters to start from are an input, whether a folder or a single file names them."""
    if not start_from or not (start := folder_named(start_from) or file_named(start_from)) or not out.exists():
        return
    folder = start.resolve().parent if start.is_file() else start.resolve()
    if folder.samefile(out):
        raise MagicTimeError(f"{out} is the folder to start from. Choose another --out, so that it is kept.")
    if folder.is_relative_to((out / STEPS).resolve()):
        raise MagicTimeError(f"{start} is a step of the run in {out}. Choose another --out, so that it is kept.")


def discard_run(record: Record) -> None:
    """Remove a checked folder's run, but not its cache. The record is emptied before what it vouches for goes."""
    out = record.out
    Record(out, logs=record.logs).save()
    files = [
        *(adapter_path(out, kind) for kind in ADAPTER_KINDS),
        *filter(is_sealed, [out / CARD, out / PAGE]),
        *filter(is_our_checkpoint, map(record.checkpoint, (*record.stages, *ADAPTER_KINDS))),
        *(
            path
            for path in (out / PREVIEWS).glob("*.gif")
            if PREVIEW_NAME.fullmatch(path.name) and is_our_preview(path)
        ),
        *(path for path in out.glob(EVENT_FILES) if digest(path.name) in record.logs),
    ]
    for file in files:
        file.unlink(missing_ok=True)
    for snapshot in record.history.snapshots:
        remove_kept(out / snapshot.folder)


def keep_adapters(folder: Path, adapters: Iterable[Adapter]) -> None:
    """A new folder appears whole or not at all. It holds copies: editing a linked file would change its twins."""
    remove_kept(folder)
    if folder.is_symlink() or folder.is_file() or any(folder.glob("[!.]*")):
        raise not_ours(folder)
    with nullcontext(folder) if folder.exists() else atomic(folder) as scratch:  # Finder leaves a hidden file in it
        for adapter in adapters:
            write_adapter(adapter_path(scratch, adapter.kind), adapter)


def remove_kept(folder: Path) -> None:
    """A folder in which the user has changed or added anything stays whole."""
    ours = {adapter_path(folder, kind) for kind in ADAPTER_KINDS}
    files = list(folder.glob("[!.]*"))
    if not folder.is_symlink() and all(file in ours and is_sealed(file) for file in files):
        with suppress(OSError):  # it is gone, or is open in another program
            for file in files:
                file.unlink()
            folder.rmdir()


def remove_snapshot(out: Path, snapshot: Snapshot) -> None:
    remove_kept(out / snapshot.folder)
    for path in filter(is_sealed, [out / snapshot.preview_file(each.number) for each in snapshot.previews]):
        path.unlink()


def drop_spent_checkpoints(record: Record) -> None:
    """One that has come further than its stage's adapters belongs to an extension, which can still be resumed."""
    for name in record.finished():
        if saved_step(record.checkpoint(name)) <= record.steps_done(name):
            record.checkpoint(name).unlink(missing_ok=True)


def check_extension(record: Record, kinds: Iterable[AdapterKind]) -> None:
    """Training a finished stage further reads its adapters, and then replaces them."""
    for kind in kinds:
        if not (path := adapter_path(record.out, kind)).exists():
            raise MagicTimeError(f"{path} is gone, so it cannot be trained further. Put it back.")
        if not is_our_weight_file(path, kind):
            raise not_ours(path)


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
    else:
        drop_spent_checkpoints(record)
    for name in "", CHECKPOINTS, PREVIEWS, STEPS:
        clear_abandoned(out / name)
