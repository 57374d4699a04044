"""What a weight file is, judged by its keys, shapes and metadata, and where it belongs."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ..errors import MagicTimeError
from .container import WeightFile, open_weights
from .kinds import ADAPTER_KINDS, AdapterKind, FileKind
from .names import TEXT_ROOTS, UNET_ROOTS, split_release_key

NOUNS: dict[FileKind, str] = {
    "checkpoint": "an SD1.5 checkpoint",
    "motion_module": "a motion module",
    "spatial": "a spatial adapter",
    "temporal": "a temporal adapter",
    "text": "a text adapter",
    "lora": "an ordinary LoRA",
    "training_state": "a trainer's saved state",
}
PLACES: dict[FileKind, str] = {
    "checkpoint": "It belongs in ComfyUI's Load Checkpoint node, or after --checkpoint.",
    "motion_module": "It belongs in the MagicAdapter Loader's motion_module input, or after --motion-module.",
    **{
        kind: f"It belongs in the MagicAdapter Loader's {kind}_adapter input, or in the folder given to --adapters."
        for kind in ADAPTER_KINDS
    },
    "lora": "It belongs in ComfyUI's Load LoRA node.",
    "training_state": "It only resumes training; use the *_adapter.safetensors files in the trainer's output folder.",
    "unsupported": "MagicTime takes SD1.5 checkpoints, AnimateDiff v2 and v3 motion modules, and its three adapters.",
}
SWIFT_FILES = [f"{folder}adapter_model.{suffix}" for folder in ("default/", "") for suffix in ("safetensors", "bin")]
TRAINING_ENTRIES = {"optimizer", "optimiser", "optimizer_states", "optimizer_state_dict", "param_groups"}
UNET = "model.diffusion_model."


@dataclass(frozen=True)
class Identity:
    kind: FileKind
    description: str

    @property
    def place(self) -> str:
        return PLACES[self.kind]


def known(kind: FileKind, detail: str = "") -> Identity:
    return Identity(kind, f"{NOUNS[kind]} ({detail})" if detail else NOUNS[kind])


def unsupported(description: str) -> Identity:
    return Identity("unsupported", description)


def weights_in(path: Path) -> Path:
    """The path itself, or the weight file of an ms-swift folder."""
    return next((path / name for name in SWIFT_FILES if (path / name).is_file()), path)


def open_as(path: Path, kind: FileKind) -> WeightFile:
    """Open a file for one slot. If it is anything else, say what it is and where it belongs."""
    file = open_weights(weights_in(path))
    identity = identify(file)
    if identity.kind != kind:
        raise MagicTimeError(f"{path} is {identity.description}, not {NOUNS[kind]}. {identity.place}")
    return file


def identify(file: WeightFile) -> Identity:
    keys = file.shapes
    if (kind := file.metadata.get("kind")) in NOUNS:
        return known(cast(FileKind, kind), f"this project's format, for {file.metadata.get('backbone', 'sd15')}")
    if TRAINING_ENTRIES.intersection(file.other_entries) or any("exp_avg" in key for key in keys):
        return known("training_state")
    if any(key.startswith(UNET) and "lora" not in key for key in keys):
        return identify_checkpoint(keys)
    if any(mark in key for key in keys for mark in ("lora", "lokr_", "hada_")):
        return identify_lora(keys)
    if any("controlnet_" in key or "zero_convs." in key for key in keys):
        return unsupported("a ControlNet")
    if any(".motion_modules." in key for key in keys):
        return identify_motion_module(keys)
    if "decoder.conv_in.weight" in keys:
        return unsupported("a VAE on its own")
    if "conv_in.weight" in keys:
        return unsupported("a UNet on its own, in diffusers' layout")
    return unsupported(f"a file of unknown weights, such as {min(keys)[:100]}" if keys else "a file without weights")


def identify_checkpoint(shapes: dict[str, tuple[int, ...]]) -> Identity:
    first_layer = shapes.get(f"{UNET}input_blocks.0.0.weight", ())
    if len(first_layer) != 4:
        return unsupported("a checkpoint of another family, such as SD3, FLUX or Wan")
    if any(key.startswith(("conditioner.embedders.", f"{UNET}label_emb.")) for key in shapes):
        return unsupported("an SDXL-family checkpoint")
    text_keys = shapes.get(f"{UNET}input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight", ())
    if text_keys[1:] == (1024,) or any(key.startswith("cond_stage_model.model.") for key in shapes):
        return unsupported("an SD2 checkpoint")
    if first_layer[1] != 4:
        return unsupported("an inpainting checkpoint" if first_layer[1] == 9 else "an image-editing checkpoint")
    if "v_pred" in shapes:
        return unsupported("a v-prediction checkpoint")
    return known("checkpoint")


def identify_lora(shapes: dict[str, tuple[int, ...]]) -> Identity:
    modules = [parts[0] for key in shapes if (parts := split_release_key(key))]
    in_unet = any(module.startswith(UNET_ROOTS) for module in modules)
    in_text = any(module.startswith(TEXT_ROOTS) for module in modules)
    if in_unet == in_text:
        if any(key.startswith("transformer.") for key in shapes):
            return unsupported("a LoRA for a transformer, under diffusers' names")
        return known("lora")
    moves = any(".motion_modules." in module for module in modules)
    kind: AdapterKind = "text" if in_text else "temporal" if moves else "spatial"
    return known(kind, "AnimateDiff's layout" if any(".processor." in key for key in shapes) else "ms-swift's layout")


def identify_motion_module(shapes: dict[str, tuple[int, ...]]) -> Identity:
    def has(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in shapes)

    positions = {shape[1:2] for key, shape in shapes.items() if key.endswith(".pe")}
    if has("down_blocks.2.") and not has("down_blocks.3."):
        return unsupported("an SDXL motion module")
    if not positions:
        return unsupported("an AnimateLCM motion module, or another without frame positions")
    if (24,) in positions and not has("mid_block."):
        return unsupported("an AnimateDiff v1 motion module, which normalises across frames")
    layout = "AnimateDiff" if any(".temporal_transformer." in key for key in shapes) else "diffusers' MotionAdapter,"
    return known("motion_module", f"{layout} {'v2' if has('mid_block.') else 'v3'}")
