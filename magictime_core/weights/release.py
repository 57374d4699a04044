"""The published files, and where they are on this machine. Each is downloaded on first use."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ..errors import MagicTimeError
from ..util.files import expanded
from .kinds import AdapterKind

if TYPE_CHECKING:
    from .hub import OnProgress

REPO = "BestWishYsh/MagicTime"


@dataclass(frozen=True)
class Published:
    """A file on the hub. We keep it as `name`; the authors keep it as `folder/name`."""

    folder: str
    name: str
    repo: str = REPO
    beside: tuple[str, ...] = ()  # files of the same directory that must come with it
    twins: tuple[tuple[str, str], ...] = ()  # the same weights elsewhere on the hub, as (repository, name)

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.folder, self.name)


STYLES = {
    "RealisticVision": Published("DreamBooth", "RealisticVisionV60B1_v51VAE.safetensors"),
    "ToonYou": Published("DreamBooth", "ToonYou_beta6.safetensors"),
    "RcnzCartoon": Published("DreamBooth", "RcnzCartoon.safetensors"),
}
DEFAULT_STYLE = "RealisticVision"
PLAIN_SD15 = Published(
    "",
    "v1-5-pruned-emaonly-fp16.safetensors",
    "Comfy-Org/stable-diffusion-v1-5-archive",
    twins=(("stable-diffusion-v1-5/stable-diffusion-v1-5", "v1-5-pruned-emaonly.safetensors"),),
)
MOTION_MODULE = Published(
    "Base_Model/motion_module", "motion_module.ckpt", twins=(("guoyww/animatediff", "v3_sd15_mm.ckpt"),)
)
CONFIG = ("adapter_config.json",)
ADAPTERS: dict[AdapterKind, Published] = {
    "spatial": Published("Magic_Weights/magic_adapter_s", "magic_adapter_s.ckpt"),
    "temporal": Published("Magic_Weights", "magic_adapter_t/default/adapter_model.bin", beside=CONFIG),
    "text": Published("Magic_Weights", "magic_text_encoder/default/adapter_model.bin", beside=CONFIG),
}


def style_checkpoint(style: str | None = None) -> Published:
    for name, file in STYLES.items():
        if name.lower() == (style or DEFAULT_STYLE).lower():
            return file
    raise MagicTimeError(f"There is no style called {style}. Choose from {', '.join(STYLES)}.")


def model_folders() -> list[Path]:
    """The folders in MAGICTIME_MODELS, then our own in the hub's cache. The first takes downloads."""
    from huggingface_hub import constants

    named = os.environ.get("MAGICTIME_MODELS", "").split(os.pathsep)
    return [*(expanded(folder) for folder in named if folder), Path(constants.HF_ASSETS_CACHE, "magictime")]


def fetch(
    file: Published, folder: Path | None = None, search: Sequence[Path] = (), on_progress: OnProgress | None = None
) -> Path:
    """The user's copy of a file if there is one; otherwise a new one, downloaded into `folder`."""
    folder = folder or model_folders()[0]
    if found := find(file, [folder, *search]):
        return found
    from .hub import download

    target = folder / file.name
    for name in *file.beside, target.name:
        download(file.repo, str(file.path.with_name(name)), target.with_name(name), on_progress)
    return target


def find(file: Published, search: Sequence[Path] = ()) -> Path | None:
    """A copy that is already on this machine. Never touches the network."""
    for path in places(file, [*search, *model_folders()]):
        if path.is_file() and all(path.with_name(name).is_file() for name in file.beside):
            return path
    return None


def places(file: Published, folders: Sequence[Path]) -> Iterator[Path]:
    from huggingface_hub import try_to_load_from_cache

    # A folder may be at any depth of the authors' layout, from their checkout down to the file's own directory.
    layout = PurePosixPath("ckpts", file.folder).parts
    # People sort models into subfolders, but a motion_module.ckpt in one of those could be anyone's.
    names = [name for _, name in file.twins] + ([] if file == MOTION_MODULE else [file.name])
    for folder in folders:
        yield from (folder.joinpath(*layout[depth:], file.name) for depth in range(len(layout) + 1))
        for name in names:
            yield from (folder / name, *sorted(folder.glob(f"*/{name}")))
    for repo, name in (file.repo, str(file.path)), *file.twins:
        if isinstance(cached := try_to_load_from_cache(repo, name), str):
            yield Path(cached)
