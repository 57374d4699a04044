"""What a weight file is, judged by its keys, shapes and metadata, and where it belongs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from ..errors import MagicTimeError
from .container import WeightFile, open_weights
from .kinds import ADAPTER_KINDS, WEIGHT_SUFFIXES, AdapterKind, FileKind
from .names import SINGLE_FILE_ROOTS, TEXT_ROOTS, UNET_ROOTS, plain_module, split_lora_key, split_release_key
from .quantised import open_quantised

Kind = Literal[FileKind, "transformer", "text_encoder", "wan_vae", "clip_vision"]

NOUNS: dict[Kind, str] = {
    "transformer": "a video transformer",
    "text_encoder": "a T5 text encoder",
    "wan_vae": "a Wan VAE",
    "clip_vision": "a CLIP vision model",
    "checkpoint": "an SD1.5 checkpoint",
    "motion_module": "a motion module",
    "vae": "an SD1.5 VAE",
    "spatial": "a spatial adapter",
    "temporal": "a temporal adapter",
    "text": "a text adapter",
    "lora": "an ordinary LoRA",
    "training_state": "a trainer's saved state",
}
# Where each kind goes, in ComfyUI and in a command.
SLOTS: dict[Kind, tuple[str, str]] = {
    "transformer": ("ComfyUI's Load Diffusion Model node", "--model"),
    "text_encoder": ("ComfyUI's Load CLIP node", "--text-encoder"),
    "wan_vae": ("ComfyUI's Load VAE node", "--vae"),
    "checkpoint": ("ComfyUI's Load Checkpoint node", "--checkpoint"),
    "motion_module": ("the MagicAdapter Loader's motion_module input", "--motion-module"),
    "vae": ("ComfyUI's Load VAE node", "--vae"),
    **{kind: (f"the MagicAdapter Loader's {kind}_adapter input", "--adapters") for kind in ADAPTER_KINDS},
    "lora": ("ComfyUI's Load LoRA node", "--lora"),
}
WITHOUT_SLOT: dict[Kind, str] = {
    "clip_vision": "It belongs in ComfyUI's models/clip_vision, where Wan 2.1's image-to-video models find it.",
    "training_state": "It only resumes training; use the *_adapter.safetensors files in the trainer's output folder.",
    "unsupported": (
        "MagicTime takes SD1.5 checkpoints and VAEs, AnimateDiff v2 and v3 motion modules, "
        "its three adapters, plain LoRAs, and Wan's models, text encoder and VAEs."
    ),
}
FAMILIES = {"sd15": "SD1.5", "wan": "Wan", "cogvideox": "CogVideoX"}
# Key fragments of LoRA's variants, which need other arithmetic and are refused.
LORA_VARIANTS = {"hada_": "LoHa", "lokr_": "LoKr", "dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "oft_": "OFT"}
# Only SDXL has a second text encoder, or a second block in one of the UNet's attention layers.
SDXL_LORA = re.compile(r"lora_te2_|text_encoder_2\.|[._]\d[._]transformer_blocks[._]1")
SWIFT_FILES = [f"{folder}adapter_model.{suffix}" for folder in ("default/", "") for suffix in ("safetensors", "bin")]
TRAINING_ENTRIES = {"optimizer", "optimiser", "optimizer_states", "optimizer_state_dict", "param_groups"}
UNET, VAE = "model.diffusion_model.", "first_stage_model."
WAN_ROOTS = {"blocks", "head", "img_emb", "patch_embedding", "text_embedding", "time_embedding", "time_projection"}
WAN_CHANNELS = {(16, 16): "text to video", (36, 16): "image to video", (48, 48): "text or image to video"}  # in, out
WHOLE_UNET = "time_embedding.linear_1.weight"  # a key of diffusers' UNet that no motion module has


@dataclass(frozen=True)
class Identity:
    kind: Kind
    description: str

    @property
    def place(self) -> str:
        """For someone who may use either interface."""
        return WITHOUT_SLOT.get(self.kind) or "It belongs in {}, or after {}.".format(*SLOTS[self.kind])

    @property
    def advice(self) -> str:
        """For an error, in which a node replaces the flag with its input."""
        role = f", as the {self.kind} adapter" if self.kind in ADAPTER_KINDS else ""
        return WITHOUT_SLOT.get(self.kind) or f"It belongs in {SLOTS[self.kind][1]}{role}."


def known(kind: Kind, detail: str = "") -> Identity:
    return Identity(kind, f"{NOUNS[kind]} ({detail})" if detail else NOUNS[kind])


def unsupported(description: str) -> Identity:
    return Identity("unsupported", description)


def weights_in(path: Path) -> Path:
    """The path itself, or the weight file of an ms-swift folder."""
    return next((path / name for name in SWIFT_FILES if (path / name).is_file()), path)


def open_as(path: Path, kind: Kind) -> WeightFile:
    """Open a file for one slot. If it is anything else, say what it is and where it belongs."""
    file = open_quantised(weights_in(path))
    identity = identify(file)
    if identity.kind != kind:
        raise MagicTimeError(f"{path} is {identity.description}, not {NOUNS[kind]}. {identity.advice}")
    return file


def find_adapters(folder: Path) -> dict[AdapterKind, Path]:
    """The adapters directly in a folder, by content; there may be none. Other kinds of file are passed over."""
    if not folder.is_dir():
        raise MagicTimeError(f"{folder} is not a folder of adapters.")
    found: dict[AdapterKind, Path] = {}
    for path in candidates(folder):
        try:
            kind = identify(open_weights(path)).kind
        except MagicTimeError:
            # An unreadable file may be a trainer's pickled state, but a damaged adapter must not go unnoticed.
            if path.suffix.lower() == ".safetensors" or "adapter" in path.name.lower():
                raise
            continue
        if kind in ADAPTER_KINDS:
            if kind in found:
                raise MagicTimeError(f"{found[kind]} and {path} are each {NOUNS[kind]}. Keep one in {folder}.")
            found[kind] = path
    return found


def candidates(folder: Path) -> list[Path]:
    """Weight files in a folder, and those that the release wraps in a folder of their own."""
    entries = [weights_in(entry) for entry in folder.iterdir() if not entry.name.startswith(".")]
    entries += folder.glob("magic_adapter_s/magic_adapter_s.ckpt")
    return sorted(path for path in entries if path.is_file() and path.suffix.lower() in WEIGHT_SUFFIXES)


def identify(file: WeightFile) -> Identity:
    keys = file.shapes
    if (kind := file.metadata.get("kind")) in NOUNS:
        return known(cast(FileKind, kind), f"this project's format, for {file.metadata.get('backbone', 'sd15')}")
    if TRAINING_ENTRIES.intersection(file.other_entries) or any("exp_avg" in key for key in keys):
        return known("training_state")
    if variant := next((name for mark, name in LORA_VARIANTS.items() if any(mark in key for key in keys)), None):
        return unsupported(f"a file in the {variant} format, which only ComfyUI's own LoRA loader applies")
    if identity := identify_transformer(transformer_shapes(keys)) or identify_component(keys):
        return identity
    if any(key.startswith(UNET) and not split_lora_key(key) for key in keys):
        return identify_checkpoint(keys)
    if any("lora" in key or key.endswith((".diff", ".diff_b", ".diff_m")) for key in keys):
        return identify_lora(keys)
    if any("controlnet_" in key or "zero_convs." in key for key in keys):
        return unsupported("a ControlNet")
    if any(".motion_modules." in key for key in keys):
        return identify_motion_module(keys)
    if first_layer := keys.get("decoder.conv_in.weight") or keys.get(f"{VAE}decoder.conv_in.weight"):
        return known("vae") if first_layer[1:] == (4, 3, 3) else unsupported("the VAE of another family, such as FLUX")
    if "conv_in.weight" in keys:
        return unsupported("a UNet on its own, in diffusers' layout")
    return unsupported(f"a file of unknown weights, such as {min(keys)[:100]}" if keys else "a file without weights")


def transformer_prefix(shapes: dict[str, tuple[int, ...]]) -> str:
    """What stands before a transformer's names in a file that ComfyUI saved, or that holds a whole pipeline."""
    return UNET if f"{UNET}blocks.0.self_attn.q.weight" in shapes else ""


def transformer_shapes(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    prefix = transformer_prefix(shapes)
    return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}


def identify_transformer(shapes: dict[str, tuple[int, ...]]) -> Identity | None:
    if "blocks.0.norm1.linear.weight" in shapes:
        return known("transformer", "CogVideoX")
    if not {"head.modulation", "head.head.weight", "patch_embedding.weight"} <= shapes.keys():
        return None
    if extra := {key.partition(".")[0] for key in shapes} - {*WAN_ROOTS, "scaled_fp8"}:
        return unsupported(f"a variant of Wan with further layers ({min(extra)[:100]}), such as VACE or S2V")
    channels = *shapes["patch_embedding.weight"][1:2], *(rows // 4 for rows in shapes["head.head.weight"][:1])
    task = next((task for pair, task in WAN_CHANNELS.items() if pair == channels), None)
    return known("transformer", f"Wan, {task}") if task else unsupported("a variant of Wan with further inputs")


def identify_component(shapes: dict[str, tuple[int, ...]]) -> Identity | None:
    if "encoder.block.0.layer.0.SelfAttention.q.weight" in shapes:
        return known("text_encoder", "with its vocabulary" if "spiece_model" in shapes else "")
    if "enc.blk.0.attn_q.weight" in shapes:
        return unsupported("a text encoder in GGUF, which only ComfyUI reads")
    if "decoder.middle.0.residual.0.gamma" in shapes:
        return known(
            "wan_vae", "2.2, for the 5B" if "decoder.upsamples.0.upsamples.0.residual.0.gamma" in shapes else "2.1"
        )
    return known("clip_vision") if "vision_model.embeddings.class_embedding" in shapes else None


def identify_checkpoint(shapes: dict[str, tuple[int, ...]]) -> Identity:
    first_layer = shapes.get(f"{UNET}input_blocks.0.0.weight", ())
    if len(first_layer) != 4:
        return unsupported("a checkpoint of another family, such as SD3 or FLUX")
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
    moves = any(".motion_modules." in key for key in shapes)
    by_animatediff = any(".processor." in key for key in shapes)
    if moves and (by_animatediff or not in_unet):  # adapter T comes in ms-swift's layout
        return known("lora", "for a motion module, such as a camera move")
    if in_unet == in_text:
        if any(SDXL_LORA.search(key) for key in shapes):
            return unsupported("a LoRA for SDXL or a later family")
        family = lora_family(shapes)
        return known("lora", f"for {FAMILIES[family]}" if family else "")
    kind: AdapterKind = "text" if in_text else "temporal" if moves else "spatial"
    return known(kind, "AnimateDiff's layout" if by_animatediff else "ms-swift's layout")


def lora_family(keys: Iterable[str]) -> str | None:
    """The backbone that a LoRA's layers belong to, where their names show it."""
    modules = {plain_module(parts[0]) for key in keys if (parts := split_lora_key(key))}
    if any(re.match(r"transformer_blocks\.\d+\.attn2\.", module) for module in modules):
        return None  # Open-Sora-Plan, LTX and others, whose attn1 looks like CogVideoX's
    marks = {
        "sd15": "|".join(map(re.escape, (*UNET_ROOTS[:3], *SINGLE_FILE_ROOTS[:3], *TEXT_ROOTS))),
        "wan": r"blocks\.\d+\.(self_attn|cross_attn|attn[12]|ffn)\.",
        "cogvideox": r"transformer_blocks\.\d+\.attn1\.|blocks\.\d+\.(q|k|v|attn_out)$",
    }
    return next((family for family, mark in marks.items() if any(re.match(mark, each) for each in modules)), None)


def identify_motion_module(shapes: dict[str, tuple[int, ...]]) -> Identity:
    def has(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in shapes)

    positions = {shape[1:2] for key, shape in shapes.items() if key.endswith(".pe")}
    if has("down_blocks.2.") and not has("down_blocks.3."):
        return unsupported("an SDXL motion module")
    if shapes.get("conv_in.weight", (0, 4))[1:2] != (4,):
        return unsupported("a motion module for another UNet, such as PIA's")
    if (24,) in positions and not has("mid_block.motion_modules."):
        return unsupported("an AnimateDiff v1 motion module, which normalises across frames")
    layout = "AnimateDiff" if any(".temporal_transformer." in key for key in shapes) else "diffusers' MotionAdapter,"
    where = ", inside a whole UNet" if WHOLE_UNET in shapes else ""
    return known("motion_module", f"{layout} {'v2' if has('mid_block.motion_modules.') else 'v3'}{where}")
