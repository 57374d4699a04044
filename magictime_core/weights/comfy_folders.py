"""Where ComfyUI keeps the files that belong with a video transformer, and which of them are meant."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import MagicTimeError
from ..util.files import expanded
from .kinds import WEIGHT_SUFFIXES
from .release import model_folders


class Component(NamedTuple):
    noun: str
    folders: tuple[str, ...]
    usual: str  # a pattern for ComfyUI's own name, which settles a choice between files
    advice: str


MODEL_FOLDERS = "diffusion_models", "unet", "checkpoints"
COMPONENTS = {
    "text_encoder": Component(
        "text encoder (umt5_xxl, as safetensors)", ("text_encoders", "clip"), "", "Name one with --text-encoder."
    ),
    "vae": Component(
        "VAE (wan_2.1_vae, or wan2.2_vae for the 5B)", ("vae",), r"wan_?2\.\d_vae", "Name one with --vae."
    ),
    "image_encoder": Component(
        "CLIP vision model", ("clip_vision",), "clip_vision_h", "Put one there as clip_vision_h.safetensors."
    ),
}
LOOKALIKES = re.compile("qwen|wan.?alpha", re.IGNORECASE)  # their VAEs have the layers of Wan's, with other weights
EXPERT = re.compile(r"(high|low)(?=.?noise)|(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)
OF_TWO_EXPERTS = re.compile(r"noise|wan.?2.?2|a14b", re.IGNORECASE)


def file_named(model: str) -> Path | None:
    """The model's file, if its name stands for one. It need not exist."""
    path = expanded(model)
    return path if path.suffix.lower() in (*WEIGHT_SUFFIXES, ".gguf") and not path.is_dir() else None


def comfy_roots(folders: Iterable[Path]) -> list[Path]:
    """The `models` folders of any ComfyUI that these folders lie in, or hold."""
    around = (place for folder in folders for place in (folder.absolute(), *folder.absolute().parents))
    roots = (place / below for place in around for below in ("", "models", "ComfyUI/models"))
    is_dir = os.path.isdir  # Path's raises for a folder that is someone else's
    return [root for root in dict.fromkeys(roots) if any(is_dir(root / name) for name in MODEL_FOLDERS[:2])]


def find_component(model: Path, part: str, fits: Callable[[Path], bool]) -> Path:
    """The one file that `fits`: around the model or, failing that, in MAGICTIME_MODELS."""
    wanted, searched = COMPONENTS[part], []
    for homes in [model.absolute().parent], model_folders()[:-1]:  # the last is our own cache
        nested = [root / name for root in (*homes, *comfy_roots(homes)) for name in wanted.folders]
        files = [file for home in homes for file in home.glob("[!.]*.safetensors")]
        files += [file for folder in nested for file in folder.rglob("[!.]*.safetensors")]
        distinct = {file.resolve(): file for file in sorted(files) if not LOOKALIKES.search(file.name)}
        found = list(filter(fits, distinct.values()))
        found = [file for file in found if re.fullmatch(wanted.usual, file.stem)] or found
        if len(found) > 1:
            raise MagicTimeError(f"{found[0]} and {found[1]} could each be the {wanted.noun}. {wanted.advice}")
        if found:
            return found[0]
        searched += [str(root / wanted.folders[0]) for root in comfy_roots(homes)]
    places = ", ".join(["beside it", *dict.fromkeys(searched)])
    raise MagicTimeError(
        f"{model.name} needs a {wanted.noun}. None that fits is {places} or in MAGICTIME_MODELS. {wanted.advice}"
    )


def find_experts(model: Path, required: bool) -> list[Path]:
    """Wan 2.2's two files, high noise first, or the model alone. Only their names tell them apart."""

    def plain(path: Path) -> str:
        return re.sub(r"[\W_]", "", EXPERT.sub("expert", path.name).lower())

    def expert(path: Path) -> str:
        return match[0].lower() if (match := EXPERT.search(path.name)) else ""

    own, folder = expert(model), model.absolute().parent
    other = "low" if own == "high" else "high"
    files = [*folder.iterdir(), *(folder.parent.glob("*/*") if EXPERT.search(folder.name) else ())] if own else []
    if twin := next((file for file in files if expert(file) == other and plain(file) == plain(model)), None):
        return [model, twin] if own == "high" else [twin, model]
    if required or (own and OF_TWO_EXPERTS.search(model.name)):
        raise MagicTimeError(
            f"{model} is one of Wan 2.2's two experts, and the other was not found. "
            "Keep both in one folder, under names that differ only in high and low."
        )
    return [model]
