"""The files that the nodes offer, and where they are. Light enough to import when ComfyUI starts."""

from functools import partial
from pathlib import Path
from typing import Literal

import comfy.utils
import folder_paths

from ..errors import MagicTimeError
from ..weights import release
from ..weights.kinds import CARD_FILE, AdapterKind

Slot = AdapterKind | Literal["motion_module"]

FOLDER, ANIMATEDIFF_FOLDER, MOTION_LORA_FOLDER = "magictime", "animatediff_models", "animatediff_motion_lora"
AUTO, RELEASE, MINI, NONE = BUILT_IN = "auto", "release", "mini", "none"

for name in FOLDER, ANIMATEDIFF_FOLDER, MOTION_LORA_FOLDER:
    folder_paths.add_model_folder_path(name, str(Path(folder_paths.models_dir, name)))


def folders_for(slot: Slot) -> list[str]:
    return [FOLDER, *{"motion_module": [ANIMATEDIFF_FOLDER], "temporal": [MOTION_LORA_FOLDER]}.get(slot, [])]


def choices(slot: Slot) -> list[str]:
    paths = {Path(name) for folder in folders_for(slot) for name in folder_paths.get_filename_list(folder)}
    weights = [path for path in paths if path.suffix.lower() in folder_paths.supported_pt_extensions]
    return [*BUILT_IN, *sorted(path.as_posix() for path in weights if not path.name.startswith("."))]


def model_choices() -> list[str]:
    """Each model's folder goes by its card, so that no name can be taken for a built-in one."""
    return [path.as_posix() for path in map(Path, folder_paths.get_filename_list(FOLDER)) if path.name == CARD_FILE]


def listed_model(choice: str) -> Path | None:
    """The folder that one of `model_choices` stands for, and None for a built-in name."""
    return found_in([FOLDER], choice).parent if choice.endswith(CARD_FILE) else None


def listed_file(slot: Slot, choice: str) -> Path:
    return found_in(folders_for(slot), choice)


def found_in(folders: list[str], choice: str) -> Path:
    """The host keeps a name from a workflow inside its folder."""
    for folder in folders:
        if path := folder_paths.get_full_path(folder, choice):
            return Path(path)
    raise MagicTimeError(f"There is no {choice} in models/{FOLDER}.")


def fetch(file: release.Published, into: str = FOLDER) -> Path:
    """A published file: the user's own copy, or else a download, with a progress bar that can be interrupted."""
    paths = [folder_paths.get_folder_paths(name) for name in (into, FOLDER, ANIMATEDIFF_FOLDER)]
    search = [Path(path) for some in paths for path in some]
    return release.fetch(file, search[0], search, partial(show_progress, comfy.utils.ProgressBar(1)))


def show_progress(bar: comfy.utils.ProgressBar, name: str, done: int, total: int) -> None:
    bar.update_absolute(done, total)


def stamp(path: Path) -> str:
    """Differs once a file has been replaced, as when training again under the same name."""
    status = path.stat()
    return f"{path} {status.st_mtime_ns} {status.st_size}"
