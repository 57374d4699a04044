"""From a model's name to its card and its files: `release`, `sd15`, `mini` or a folder."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import MagicTimeError
from ..util.files import check_version, expanded, read_json, write_json
from . import release
from .card import Architecture, ModelCard
from .kinds import ADAPTER_KINDS, CARD_FILE, CHECKPOINT_FILE, MOTION_FILE, AdapterKind
from .recognise import find_adapters, open_as
from .vae import locate_vae, with_sizes_of

if TYPE_CHECKING:
    from .hub import OnProgress

CARD_VERSION = 1
MINI = Path(__file__).parents[1] / "mini"
FIRST_MINI = str(MINI / "first")  # the adapters that mini had in version 0.1, on which users trained theirs
PUBLISHED_MODELS = ("release", "sd15")
BUILT_IN_MODELS = (*PUBLISHED_MODELS, "mini")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    card: ModelCard
    checkpoint: Path
    motion_module: Path
    adapters: dict[AdapterKind, Path]
    vae: Path | None = None  # in place of the checkpoint's


def locate(
    model: str,
    style: str | None = None,
    checkpoint: Path | None = None,
    motion_module: Path | None = None,
    *,
    vae: str | Path | None = None,
    kinds: Collection[AdapterKind] = ADAPTER_KINDS,
    folder: Path | None = None,
    search: Sequence[Path] = (),
    on_progress: OnProgress | None = None,
) -> ModelFiles:
    """A model's files, with its adapters of the given `kinds`. What is not on this machine is downloaded to `folder`.

    `checkpoint`, `motion_module` and `vae` replace the model's own, which are then not downloaded.
    """
    card = card_of(model)
    if style and (model != "release" or checkpoint):
        raise MagicTimeError(
            "A style chooses one of the release's checkpoints, so it goes with no other model or checkpoint."
        )
    # A mistake in these should show before gigabytes are downloaded.
    if checkpoint:
        open_as(checkpoint, "checkpoint")
    if motion_module:
        objective = open_as(motion_module, "motion_module").metadata.get("objective", card.objective)
        if objective != card.objective:
            raise MagicTimeError(f"{motion_module} predicts {objective}, but {model} predicts {card.objective}.")
    vae_file = locate_vae(vae) if vae else None
    if vae_file:
        card = with_vae(model, card, vae_file)
    fetch = partial(release.fetch, folder=folder, search=search, on_progress=on_progress)
    if model in PUBLISHED_MODELS:
        checkpoint = checkpoint or fetch(release.style_checkpoint(style) if model == "release" else release.PLAIN_SD15)
        motion_module = motion_module or fetch(release.MOTION_MODULE)
    else:
        checkpoint = checkpoint or part_of(folder_of(model), CHECKPOINT_FILE)
        motion_module = motion_module or part_of(folder_of(model), MOTION_FILE)
    return ModelFiles(model, card, checkpoint, motion_module, own_adapters(model, kinds, fetch), vae_file)


def with_vae(model: str, card: ModelCard, vae: Path) -> ModelCard:
    architecture = with_sizes_of(vae, card.architecture)
    check_architecture(vae, architecture)
    if architecture != card.architecture:
        log.warning("%s was trained with another kind of VAE, so expect wrong colours and shapes.", Path(model).name)
    return replace(card, architecture=architecture)


def own_adapters(
    model: str,
    kinds: Collection[AdapterKind] = ADAPTER_KINDS,
    fetch: Callable[[release.Published], Path] = release.fetch,
) -> dict[AdapterKind, Path]:
    """The adapters that come with a model, of the given `kinds`. Plain SD1.5 and the transformers have none."""
    if model == "release":
        return {kind: fetch(release.ADAPTERS[kind]) for kind in kinds}
    folder = folder_named(model)
    if not (kinds and folder and ((folder / CARD_FILE).is_file() or model == FIRST_MINI)):
        return {}
    return {kind: path for kind, path in find_adapters(folder).items() if kind in kinds}


def card_of(model: str) -> ModelCard:
    """A model's card. Downloads nothing."""
    return ModelCard() if model in PUBLISHED_MODELS else read_card(folder_of(model))


def folder_named(model: str) -> Path | None:
    """The model's folder, unless its name stands for published files."""
    folder = MINI if model == "mini" else expanded(model)
    return folder if model not in PUBLISHED_MODELS and folder.is_dir() else None


def folder_of(model: str) -> Path:
    if folder := folder_named(model):
        return folder
    if expanded(model).is_file():
        raise MagicTimeError(f"{model} is a file, but a model is a folder. A checkpoint belongs in --checkpoint.")
    raise MagicTimeError(f"There is no model called {model}. Choose release, sd15, mini or a model's folder.")


def part_of(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise MagicTimeError(f"{folder} is not a whole model: it has no {name}. Adapters alone belong in --adapters.")
    return folder / name


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / CARD_FILE, {"format_version": CARD_VERSION, **asdict(card)})


def read_card(folder: Path) -> ModelCard:
    from pydantic import TypeAdapter, ValidationError

    path = part_of(folder, CARD_FILE)
    document = read_json(path)
    if not isinstance(document, dict) or "format_version" not in document:
        raise MagicTimeError(f"{path} is not a model card: it has no format_version.")
    check_version(path, document.pop("format_version"), CARD_VERSION)
    try:
        card = TypeAdapter(ModelCard).validate_python(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise MagicTimeError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from error
    check_settings(path, document, asdict(card))
    check_architecture(path, card.architecture)
    for name in "objective", "latent_scale":  # the weights do not show these, and a wrong one gives noise
        if name not in document:
            raise MagicTimeError(f"{path} must give {name}. The release's is {getattr(card, name)}.")
    return card


def check_settings(path: Path, given: dict[str, Any], parsed: dict[str, Any]) -> None:
    """A misspelt setting would silently take the release's value, and every number in a card is positive."""
    for name in given:
        if name not in parsed:
            raise MagicTimeError(f"{path}: there is no setting called {name}. Choose from {', '.join(parsed)}.")
        value = parsed[name]
        if isinstance(value, dict):
            check_settings(path, given[name], value)
        elif not isinstance(value, str | bool):
            numbers = value if isinstance(value, tuple) else (value,)
            if not numbers or not all(0 < number < math.inf for number in numbers):
                raise MagicTimeError(f"{path}: {name} must be positive, not {given[name]}.")


def check_architecture(path: Path, sizes: Architecture) -> None:
    if any(width % 32 for width in (*sizes.widths, *sizes.vae_widths)):
        raise MagicTimeError(f"{path}: widths must be multiples of 32.")
    if sizes.text_width % sizes.text_heads or any(width % sizes.heads for width in sizes.widths):
        raise MagicTimeError(f"{path}: heads must divide widths, and text_heads must divide text_width.")
