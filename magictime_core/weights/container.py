"""Weight files as named tensors, whatever they hold. Opening a safetensors file does not import torch."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from ..errors import MagicTimeError
from ..util.files import atomic, check_version
from ..util.ownership import BLANK_SEAL, seal

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2  # which added an adapter's progress token; any other file is still written as version 1
MAX_INDEX_BYTES = 16 << 20  # the list of tensors and the metadata, which are read into memory whole

# What .ckpt files hold beside their weights: their trainer's callback, and figures that it logged with numpy.
IGNORED_OBJECTS = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)


class Ignored:
    """Takes the place of a pickled object and drops its contents, so that none of the object's own code runs."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


STAND_INS = [
    type(name, (Ignored,), {"__module__": module})
    for module, _, name in (full_name.rpartition(".") for full_name in IGNORED_OBJECTS)
]


@dataclass(frozen=True)
class WeightFile:
    path: Path
    shapes: dict[str, tuple[int, ...]]
    metadata: dict[str, str] = field(default_factory=dict)  # empty unless this project wrote the file
    other_entries: tuple[str, ...] = ()  # what a pickle holds beside tensors
    pickled: dict[str, Tensor] | None = None  # mapped from disk, so unread until used
    header: dict[str, str] = field(default_factory=dict)  # the metadata that another program wrote

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        if self.pickled is not None:
            tensors = {key: self.pickled[key].detach() for key in keys}
        else:
            import torch

            # Older safetensors follow the default device, which is "meta" while a network is being built.
            with torch.device("cpu"), safe_open(self.path, "pt") as file:
                try:
                    tensors = {key: file.get_tensor(key) for key in keys}
                except SafetensorError as error:
                    raise MagicTimeError(f"{self.path} cannot be read: {error}.") from error
        if key := first_unusable(tensors):
            raise MagicTimeError(f"{self.path} is damaged: {key} is empty, packed, or not finite.")
        return tensors


def open_weights(path: Path) -> WeightFile:
    """Open a safetensors or PyTorch file, going by its first bytes."""
    if not path.is_file():
        raise MagicTimeError(f"{path} is a folder, not a weight file." if path.is_dir() else f"{path} does not exist.")
    with path.open("rb") as stream:
        start = stream.read(256)
    if start.startswith(b"PK\x03\x04"):
        return open_pickle(path)
    if start[4:9] == b"\0\0\0\0{":  # the top half of the header's length, then the header
        check_index(path, int.from_bytes(start[:4], "little"))
        return open_safetensors(path)
    raise MagicTimeError(f"{path} {what_else(start)}")


def what_else(start: bytes) -> str:
    if not start:
        return "is empty. Delete it and download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights that it points to. Run `git lfs pull`, or download the file."
    if b"<html" in start.lower() or b"<!doctype html" in start.lower():
        return "is a web page, not weights. Download it again, from the file's download link."
    if start.startswith(b"\x80"):
        return "is a plain pickle, which could run code. Use a .safetensors copy, or one saved by PyTorch 1.6 or later."
    return "is not a weight file: it is neither safetensors nor a PyTorch archive."


def damaged(path: Path) -> MagicTimeError:
    return MagicTimeError(f"{path} is truncated or damaged. Delete it and download it again.")


def check_index(path: Path, size: int) -> None:
    if size > MAX_INDEX_BYTES:
        raise MagicTimeError(f"{path} lists its tensors in more than {MAX_INDEX_BYTES >> 20} MiB, which is the limit.")


def check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise damaged(path) from error
    indices = [member for member in members if member.filename.endswith("/data.pkl")]
    if not indices:
        raise MagicTimeError(f"{path} is an ordinary zip archive, not weights. Unpack it first.")
    # Tensors are mapped from the disk, so torch would take their compressed bytes for their values.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise MagicTimeError(f"{path} is compressed, unlike the weights that PyTorch saves. Use a .safetensors copy.")
    check_index(path, max(member.file_size for member in indices))


def open_safetensors(path: Path) -> WeightFile:
    try:
        with safe_open(path, "numpy") as file:
            keys = file.keys()
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise damaged(path) from error
    if metadata.get("format") != "magictime":
        return WeightFile(path, shapes, header=metadata)
    check_version(path, metadata.get("format_version"), FORMAT_VERSION)
    return WeightFile(path, shapes, metadata)


@contextmanager
def only_stand_ins() -> Iterator[None]:
    """Let pickles build only our inert classes. torch's list of allowed ones is global, and other packs add to it."""
    from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals

    others = get_safe_globals()
    clear_safe_globals()
    add_safe_globals([*STAND_INS])
    try:
        yield
    finally:
        clear_safe_globals()
        add_safe_globals(others)


def open_pickle(path: Path) -> WeightFile:
    import torch

    if path.suffix.lower() == ".safetensors":
        raise MagicTimeError(f"{path} is a zip archive, not safetensors. If PyTorch saved it, rename it to .ckpt.")
    if torch.__version__ < "2.6":  # CVE-2025-32434; inside ComfyUI, torch is not ours to choose
        raise MagicTimeError(f"{path} could run code in torch {torch.__version__}. Update torch to 2.6 or later.")
    check_archive(path)
    try:
        with only_stand_ins():
            content = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise MagicTimeError(
            f"{path} holds Python objects that could run code, so it was not loaded. Use a .safetensors copy."
        ) from error
    except Exception as error:  # a broken archive raises almost any type, and so does a lack of memory
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise MagicTimeError(f"{path} may be damaged, as PyTorch cannot open it: {cause}") from error
    if isinstance(content, dict):
        content = content.get("state_dict", content)
    entries = {str(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    tensors = {key.removeprefix("module."): value for key, value in entries.items() if torch.is_tensor(value)}
    # A crafted view can claim far more values than the file holds. The factor of 2 leaves room for tied weights.
    if sum(tensor.numel() for tensor in tensors.values()) > 2 * path.stat().st_size:
        raise damaged(path)
    others = tuple(key for key, value in entries.items() if not torch.is_tensor(value))
    return WeightFile(path, {key: tuple(value.shape) for key, value in tensors.items()}, {}, others, tensors)


def first_unusable(tensors: Mapping[str, Tensor]) -> str | None:
    """The first key with no plain values, or with a NaN or an infinity, which would end as black frames."""
    return next((key for key, tensor in tensors.items() if not is_finite(tensor)), None)


def is_finite(tensor: Tensor) -> bool:
    try:
        # Any NaN or infinity reaches the extremes, and finding those needs no copy. Float8 has no such operation.
        extremes = (tensor.half() if tensor.element_size() == 1 else tensor).aminmax()
        return all(value.isfinite() for value in extremes)
    except RuntimeError:  # nor have tensors that are empty, complex, sparse or quantised
        return False


def write_weights(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file that is marked and sealed as this project's."""
    from safetensors.torch import save

    # Copies, because safetensors refuses tensors that share memory.
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    if key := first_unusable(copies):
        raise MagicTimeError(f"{path} was not written: {key} holds values that are not finite.")
    header = {"format": "magictime", "format_version": "1", **metadata, "seal": BLANK_SEAL}
    with atomic(path) as scratch:
        scratch.write_bytes(save(copies, header))
        seal(scratch)
