"""From the names that files give layers to the names that adapter.py lists."""

import re
from typing import Literal

from ..model.card import Architecture

Role = Literal["down", "up", "alpha", "bias"]

OWN_SUFFIXES: dict[Role, str] = {"down": ".lora_A.weight", "up": ".lora_B.weight", "alpha": ".alpha", "bias": ".diff_b"}
PROCESSOR_KEY = re.compile(r"(.+)\.processor\.(to_q|to_k|to_v|to_out)_lora\.(down|up)\.weight")
SWIFT_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)(?:\.loramodule_default)?\.lora_([AB])(?:\.default)?(?:\.weight)?"
)

UNET_ROOTS = ("down_blocks.", "mid_block.", "up_blocks.", "conv_in", "conv_out", "time_embedding.")
TEXT_ROOTS = ("text_model.encoder.layers.", "encoder.layers.")

UNET_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
}
RESNET_LAYERS = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
MOTION_ADAPTER_LAYERS = {
    "attn1": "attention_blocks.0",
    "attn2": "attention_blocks.1",
    "norm1": "norms.0",
    "norm2": "norms.1",
    "norm3": "ff_norm",
}


def split_own_key(key: str) -> tuple[str, Role] | None:
    return next(((key.removesuffix(end), role) for role, end in OWN_SUFFIXES.items() if key.endswith(end)), None)


def split_release_key(key: str) -> tuple[str, Role] | None:
    """The layer and the factor that a key names, in adapter S's layout or in ms-swift's."""
    if match := PROCESSOR_KEY.fullmatch(key):
        return f"{match[1]}.{match[2].replace('to_out', 'to_out.0')}", "down" if match[3] == "down" else "up"
    if match := SWIFT_KEY.fullmatch(key):
        return match[1], "down" if match[2] == "A" else "up"
    return None


def layer_name(module: str, architecture: Architecture) -> str | None:
    """Our name for a layer of the authors' UNet or text encoder; None if the architecture has no such block."""
    if module.startswith(TEXT_ROOTS):
        return f"text_encoders.clip_l.transformer.text_model.{module.removeprefix('text_model.')}"
    if ".motion_modules." in module:
        return f"motion_module.{animatediff_name(module)}"
    name = UNET_LAYERS.get(module) or single_file_name(module, architecture)
    return name and f"diffusion_model.{name}"


def animatediff_name(name: str) -> str:
    """AnimateDiff's name for a part of diffusers' MotionAdapter. Its own names pass through."""
    if ".temporal_transformer." in name:
        return name
    name = re.sub(r"(motion_modules\.\d+)\.", r"\1.temporal_transformer.", name)
    return ".".join(MOTION_ADAPTER_LAYERS.get(part, part) for part in name.split("."))


def single_file_name(module: str, architecture: Architecture) -> str | None:
    for diffusers_block, block in unet_blocks(architecture).items():
        if module.startswith(diffusers_block):
            layer = module.removeprefix(diffusers_block)
            if ".resnets." in diffusers_block:
                return block + RESNET_LAYERS.get(layer, layer)
            return block + ("op" if ".downsamplers." in diffusers_block and layer == "conv" else layer)
    return None


def unet_blocks(architecture: Architecture) -> dict[str, str]:
    """Diffusers counts blocks within each level; a single-file checkpoint counts straight through."""
    levels, stride = len(architecture.widths), architecture.blocks_per_level + 1
    blocks = {
        "mid_block.resnets.0.": "middle_block.0.",
        "mid_block.attentions.0.": "middle_block.1.",
        "mid_block.resnets.1.": "middle_block.2.",
    }
    for level in range(levels):
        up = levels - 1 - level
        parts = ["resnets", "attentions"] if level < architecture.attention_levels else ["resnets"]
        for slot, part in enumerate(parts):
            for index in range(stride - 1):
                blocks[f"down_blocks.{level}.{part}.{index}."] = f"input_blocks.{level * stride + index + 1}.{slot}."
            for index in range(stride):
                blocks[f"up_blocks.{up}.{part}.{index}."] = f"output_blocks.{up * stride + index}.{slot}."
        if level < levels - 1:
            blocks[f"down_blocks.{level}.downsamplers.0."] = f"input_blocks.{(level + 1) * stride}.0."
        if level > 0:
            blocks[f"up_blocks.{up}.upsamplers.0."] = f"output_blocks.{(up + 1) * stride - 1}.{len(parts)}."
    return blocks
