"""The base that adapters were trained on. Adapters get shared, so they give it by name and hash, never by path."""

import glob
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from ..errors import MagicTimeError
from ..util.files import expanded
from .comfy_folders import COMPONENTS, MODEL_FOLDERS, comfy_roots, file_named
from .container import open_weights
from .fingerprint import fingerprint, remember, remembered
from .kinds import HUB_NAME
from .models import BUILT_IN_MODELS, FIRST_MINI, folder_named
from .provenance import trained_on
from .quantised import open_quantised
from .recognise import identify, weights_in
from .release import model_folders
from .sources import Source, adapters_in

WITH_ADAPTERS = ("release", "mini")  # the built-in models that have adapters of their own

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    model: str
    style: str | None = None
    checkpoint: Path | None = None
    vae: str | Path | None = None
    text_encoder: str | Path | None = None


def public_name(source: str | Path) -> str:
    """A built-in model or a hub repository as it is; of a file or folder, only the last part."""
    name, path = str(source), expanded(source)
    if name in BUILT_IN_MODELS or (HUB_NAME.fullmatch(name) and not path.exists()):
        return name
    return PureWindowsPath(path.resolve() if path.is_dir() else name).name  # it splits at either kind of slash


def describe_base(
    model: str,
    style: str | None = None,
    checkpoint: Path | None = None,
    start_from: str | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    first_mini: bool = False,
) -> dict[str, str]:
    """The `base` of the adapters that a run trains. docs/weights.md explains each entry."""
    folder, start_folder = folder_named(model), folder_named(start_from) if start_from else None
    on_own = start_from == model or bool(folder and start_folder and folder.samefile(start_folder))
    remember(model, checkpoint, vae, text_encoder)
    base = {
        "model": public_name(model),
        "model_hash": fingerprint(own) if (own := folder or file_named(model)) and model != "mini" else None,
        "style": style,
        "checkpoint": public_name(checkpoint) if checkpoint else None,
        "checkpoint_hash": fingerprint(checkpoint) if checkpoint else None,
        "adapters": "keep" if on_own else "none",
        "contains": first_start(start_from) if start_from and not on_own else None,
    }
    if start_from == "mini" and not first_mini:
        base["mini_adapters"] = "2"
    elif start_from and base["contains"] == "mini" != start_from:
        base["mini_adapters"] = base_of(min(adapters_in(expanded(start_from)).values())).get("mini_adapters")
    for part, source in ("vae", vae), ("text_encoder", text_encoder):
        base[part] = public_name(source) if source else None
        base[f"{part}_hash"] = fingerprint(path) if source and (path := expanded(source)).exists() else None
    return {key: value for key, value in base.items() if value}


def first_start(start_from: str) -> str | None:
    """The built-in model whose adapters `start_from` continues, directly or through earlier runs."""
    if start_from in WITH_ADAPTERS:
        return start_from
    base = base_of(min(adapters_in(expanded(start_from)).values()))
    start = base.get("model") if base.get("adapters") == "keep" else base.get("contains")
    return start if start in WITH_ADAPTERS else None


def owner_in(base: Mapping[str, str], model: str) -> str:
    """Whose adapters a file with this `base` means, where it says that it was trained on those of `model`."""
    on_mini = base.get("contains") == "mini" or base.get("adapters") == "keep"
    return FIRST_MINI if model == "mini" and on_mini and "mini_adapters" not in base else model


def base_of(adapter: Path) -> dict[str, str]:
    """Only our own files state a base."""
    file = open_weights(weights_in(adapter))
    return trained_on(file)["base"] if file.metadata else {}


def is_base(model: str, base: Mapping[str, str]) -> bool:
    """Whether `model` is the one that `base` describes, perhaps moved or renamed."""
    folder, named = folder_named(model) or file_named(model), folder_named(base["model"])
    expected = base.get("model_hash") or (named and fingerprint(named))
    if not expected:
        return public_name(model) == public_name(base["model"])
    return folder is not None and fingerprint(folder) == expected


def model_and_checkpoint(model: str | None, checkpoint: Path | None) -> tuple[str | None, Path | None]:
    """An SD1.5 checkpoint that was given as the model is the checkpoint."""
    if not (model and (file := file_named(model))) or identify(open_quantised(file)).kind != "checkpoint":
        return model, checkpoint
    if checkpoint:
        raise MagicTimeError(f"{model} and {checkpoint} are both checkpoints. Give only one, as --checkpoint.")
    return None, file


def resolve_base(
    sources: Sequence[Source],
    model: str | None = None,
    style: str | None = None,
    checkpoint: Path | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
) -> Base:
    """Fill in what the user left open from what their adapters were trained on. With neither, it is the release."""
    model, checkpoint = model_and_checkpoint(model, checkpoint)
    if model:
        return Base(model, style, checkpoint, vae, text_encoder)
    files = [file for source in sources for file in adapters_in(source.path).values()]
    stated = {file: base for file in files if "model" in (base := base_of(file))}
    folders = [file.parent.resolve() for file in stated]
    near = [*folders, *(folder.parent for folder in folders)]
    found = {located(file, base, near, style, checkpoint): file for file, base in stated.items()}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise MagicTimeError(f"{first} and {second} were trained on different models. Set --model to the one to use.")
    chosen = next(iter(found), Base("release", style, checkpoint))
    near += [file.parent] if (file := file_named(chosen.model)) else []
    return replace(
        chosen,
        vae=vae or own_part("vae", "VAE", stated.values(), near),
        text_encoder=text_encoder or own_part("text_encoder", "text encoder", stated.values(), near),
    )


def own_part(part: str, noun: str, bases: Iterable[Mapping[str, str]], near: Sequence[Path]) -> str | Path | None:
    """A model's VAEs and text encoders can stand in for each other, so a missing one costs only some detail."""
    base = next((base for base in bases if part in base), {})
    if f"{part}_hash" not in base:
        return base.get(part)  # a hub repository
    if not (path := find_named(base[part], base[f"{part}_hash"], near)):
        flag = part.replace("_", "-")
        log.warning(
            f"The adapters were trained with the {noun} {base[part]}, which is not here. Set --{flag} to use it."
        )
    return path


def located(
    adapter: Path, base: Mapping[str, str], near: Sequence[Path], style: str | None, checkpoint: Path | None
) -> Base:
    def find(part: str, flags: str) -> Path:
        name = base[part]
        # Earlier releases stored an absolute path, and no hash.
        if Path(name).is_absolute() and Path(name).exists():
            return Path(name)
        if path := find_named(name, base.get(f"{part}_hash", ""), near):
            return path
        raise MagicTimeError(
            f"{adapter} was trained on the {part} {public_name(name)}. No copy with the same weights is beside the "
            f"adapters, in the working folder or in MAGICTIME_MODELS. Put it there, or set {flags}."
        )

    model = base["model"]
    if "model_hash" in base or PureWindowsPath(model).root:
        model = str(find("model", f"--model to its {'file' if file_named(model) else 'folder'}"))
    if style or checkpoint:
        # The release and plain SD1.5 differ in checkpoint alone, and only the release has styles.
        return Base("release" if style and model == "sd15" else model, style, checkpoint)
    own_checkpoint = find("checkpoint", "--checkpoint to the file") if base.get("checkpoint") else None
    return Base(model, base.get("style") or None, own_checkpoint)


def find_named(name: str, expected: str, near: Sequence[Path] = ()) -> Path | None:
    """A file or folder of this name whose fingerprint is `expected`, or any of that name if `expected` is empty."""
    for path in places(PureWindowsPath(name).name, near):
        if path.exists() and (not expected or fingerprint(path) == expected):
            return path.absolute()
    return None


def places(name: str, near: Sequence[Path]) -> Iterator[Path]:
    for folder in *near, Path.cwd(), *model_folders():
        yield from [folder / name, folder] if folder.name == name else [folder / name]
    for folder in model_folders():  # people sort models into subfolders
        yield from sorted(folder.glob(f"*/{glob.escape(name)}"))
    for root in comfy_roots([*near, Path.cwd(), *model_folders()[:-1]]) if file_named(name) else ():
        for kind in *MODEL_FOLDERS, *(folder for part in COMPONENTS.values() for folder in part.folders):
            yield from sorted((root / kind).rglob(glob.escape(name)))
    yield from remembered(name)
