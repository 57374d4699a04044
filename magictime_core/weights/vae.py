"""SD1.5's VAE, from a file of its own, a whole checkpoint, a diffusers folder or the hub."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import MagicTimeError
from ..util.files import expanded, read_json
from .card import Architecture, ModelCard
from .container import WeightFile, open_weights
from .kinds import HUB_NAME, WEIGHT_SUFFIXES
from .recognise import VAE, identify, open_as

if TYPE_CHECKING:
    from torch import Tensor

DIFFUSERS_STEM = "diffusion_pytorch_model"
DIFFUSERS_FILES = [
    f"{folder}{DIFFUSERS_STEM}{suffix}"
    for suffix in (".safetensors", ".fp16.safetensors", ".bin")
    for folder in ("vae/", "")
]
TRAINING_ONLY = ("loss.", "model_ema.")
# Patterns in diffusers' names, old and new, and what single files have there. Applied in this order.
RENAMES = {
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"(down|up)_blocks": r"\1",
    r"(down|up)samplers\.0": r"\1sample",
    "resnets": "block",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_q|query": "q",
    "to_k|key": "k",
    "to_v|value": "v",
    r"to_out\.0|proj_attn": "proj_out",
}


def locate_vae(source: str | Path) -> Path:
    """The weight file that `source` stands for. A hub repository is downloaded on first use."""
    path = expanded(source)
    if path.is_dir():
        path = next((path / name for name in DIFFUSERS_FILES if (path / name).is_file()), path)
    elif not path.exists() and HUB_NAME.fullmatch(path.as_posix()) and path.suffix.lower() not in WEIGHT_SUFFIXES:
        path = download_vae(path.as_posix())
    check_latent_space(path)
    return path


def download_vae(repository: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    problem = "it has no VAE in diffusers' layout"
    for folder in "", "vae":
        try:
            path = hf_hub_download(repository, f"{DIFFUSERS_STEM}.safetensors", subfolder=folder)
            hf_hub_download(repository, "config.json", subfolder=folder)
            return Path(path)
        except LocalEntryNotFoundError:
            problem = "the hub cannot be reached, or refuses it"
        except EntryNotFoundError:
            continue
        except Exception as error:  # the types differ with the HTTP library under each version of huggingface_hub
            problem = str(error).strip().partition("\n")[0] or type(error).__name__
            break
    raise MagicTimeError(f"{repository} is no file or folder, and cannot be downloaded: {problem.rstrip('.')}.")


def check_latent_space(path: Path) -> None:
    """SDXL's VAE has the same shapes as SD1.5's, so only its configuration or its name can give it away."""
    config_file, usual = path.with_name("config.json"), ModelCard().latent_scale
    is_diffusers = path.name.startswith(DIFFUSERS_STEM) and config_file.is_file()
    config = read_json(config_file) if is_diffusers else {}
    scale = config.get("scaling_factor") if isinstance(config, dict) else None
    other_scale = isinstance(scale, float) and not math.isclose(scale, usual, rel_tol=1e-3)
    if other_scale or re.match("sdxl[._-]?vae", path.name.lower()):
        raise MagicTimeError(f"{path} is the VAE of another family, such as SDXL. Set --vae to one made for SD1.5.")


def read_vae(path: Path) -> dict[str, Tensor]:
    """The VAE's tensors as a single-file checkpoint has them, without their prefix: `decoder.conv_in.weight`, ..."""
    file, names = open_vae(path)
    tensors = {names[key]: tensor for key, tensor in file.read(names).items()}
    # Diffusers' attention has linear layers where single files have 1×1 convolutions.
    return {name: tensor[..., None, None] if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


def with_sizes_of(path: Path, architecture: Architecture) -> Architecture:
    """`architecture`, with the widths and depth of this VAE. Reads no values."""
    file, names = open_vae(path)
    shapes = {name: file.shapes[key] for key, name in names.items()}
    widths = tuple(shapes[name][0] for name in numbered("encoder.down.{}.block.0.conv2.weight", shapes))
    if len(widths) != len(architecture.vae_widths):
        raise MagicTimeError(f"{path} has {len(widths)} levels, but the model's VAE {len(architecture.vae_widths)}.")
    blocks = len(numbered("encoder.down.0.block.{}.conv2.weight", shapes))
    return replace(architecture, vae_widths=widths, vae_blocks_per_level=blocks)


def numbered(template: str, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    return [name for index in range(len(shapes)) if shapes.get(name := template.format(index))]


def open_vae(path: Path) -> tuple[WeightFile, dict[str, str]]:
    """The file, and the single-file name for each of its VAE's keys."""
    file = open_weights(path)
    if identify(file).kind == "checkpoint":
        names = {key: key.removeprefix(VAE) for key in file.shapes if key.startswith(VAE)}
    else:
        names = {key: key.removeprefix(VAE) for key in open_as(path, "vae").shapes}
    if not names:
        raise MagicTimeError(f"{path} has no VAE. Choose a checkpoint that includes one, or set --vae.")
    levels = len({name.split(".")[2] for name in names.values() if name.startswith("decoder.up_blocks.")})
    return file, {key: vae_name(name, levels) for key, name in names.items() if not name.startswith(TRAINING_ONLY)}


def vae_name(name: str, levels: int) -> str:
    # Diffusers numbers the decoder's levels in the order in which they run; single files number them the other way.
    name = re.sub(r"up_blocks\.(\d+)", lambda match: f"up_blocks.{levels - 1 - int(match[1])}", name)
    for pattern, replacement in RENAMES.items():
        name = re.sub(rf"\b(?:{pattern})\b", replacement, name)
    return name
