"""Which video transformer a name, a hub repository or a folder stands for."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from .repository import Repository

if TYPE_CHECKING:
    import torch

    from .base import Backbone

REPOSITORIES = {
    "open-sora-plan": "LanguageBind/Open-Sora-Plan-v1.0.0",
    "cogvideox-2b": "zai-org/CogVideoX-2b",
    "cogvideox-5b": "zai-org/CogVideoX-5b",
    "wan2.1-1.3b": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "wan2.1-14b": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    "wan2.1-i2v-14b": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
    "wan2.1-flf2v-14b": "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers",
    "wan2.2-5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "wan2.2-a14b": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    "wan2.2-i2v-a14b": "Wan-AI/Wan2.2-I2V-A14B-Diffusers",
}
OPEN_SORA_VERSIONS = ("65x512x512", "65x256x256", "17x256x256")  # its repository has these folders, and no index
HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")


def open_transformer(model: str, device: "torch.device", dtype: "torch.dtype", split: float = 0.5) -> "Backbone | None":
    """The backbone that `model` names, or None if it is no video transformer. Reads configurations, not weights.

    `split` is the share of the layers, from the first, that adapter T takes where space and time share their layers.
    """
    repository = Repository(REPOSITORIES.get(model.lower(), model))
    if version := open_sora_version(repository):
        from .open_sora import OpenSoraPlan

        return OpenSoraPlan(repository, device, dtype, version)
    match pipeline_name(repository):
        case "CogVideoXPipeline":
            from .cogvideox import CogVideoX

            return CogVideoX(repository, device, dtype, split)
        case "WanPipeline":
            from .wan import Wan

            return Wan(repository, device, dtype, split)
        case "WanImageToVideoPipeline":
            from .wan_image import WanImageToVideo

            return WanImageToVideo(repository, device, dtype, split)
    return None


def is_transformer(model: str) -> bool:
    """Whether `model` looks like a video transformer, without asking the hub."""
    repository = Repository(model)
    on_disk = repository.has_on_disk("transformer") or open_sora_version(repository) is not None
    return model.lower() in REPOSITORIES or names_hub_repository(model) or on_disk


def names_hub_repository(model: str) -> bool:
    return bool(HUB_NAME.fullmatch(model)) and not Path(model).exists()


def open_sora_version(repository: Repository) -> str | None:
    if repository.name == REPOSITORIES["open-sora-plan"]:
        return OPEN_SORA_VERSIONS[0]
    return next((version for version in OPEN_SORA_VERSIONS if repository.has_on_disk(version)), None)


def pipeline_name(repository: Repository) -> str | None:
    if names_hub_repository(repository.name) or repository.has_on_disk("model_index.json"):
        return repository.config("model_index.json").get("_class_name")
    return None
