"""From the names that files give layers to the names that adapter.py lists."""

import re
from typing import Literal

from .card import Architecture

Role = Literal["down", "mid", "up", "alpha", "bias", "weight", "modulation"]

OWN_SUFFIXES: dict[Role, str] = {"down": ".lora_A.weight", "up": ".lora_B.weight", "alpha": ".alpha", "bias": ".diff_b"}
PROCESSOR_KEY = re.compile(r"(.+)\.processor\.(to_q|to_k|to_v|to_out)_lora\.(down|up)\.weight")
SWIFT_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)(?:\.loramodule_default)?\.lora_([AB])(?:\.default)?(?:\.weight)?"
)

# How the keys of ordinary LoRAs end: in kohya's and ComfyUI's spelling, in peft's, and in diffusers' older ones.
LORA_SUFFIXES: dict[Role, str] = {
    "down": r"(\.lora_down|\.lora_A(\.default)?|[._]lora\.down|\.lora_linear_layer\.down)(\.weight)?",
    "mid": r"\.lora_mid\.weight",
    "up": r"(\.lora_up|\.lora_B(\.default)?|[._]lora\.up|\.lora_linear_layer\.up)(\.weight)?",
    "alpha": r"\.alpha",
    "weight": r"\.diff",
    "bias": r"\.diff_b",
    "modulation": r"\.diff_m",
}
DIFFERENCES: tuple[Role, ...] = ("weight", "bias", "modulation")  # whole changes to the parameter of that name
DENOISER_PREFIX = re.compile(r"^((base_model|model|diffusion_model|unet|transformer|motion_module|pipe|dit)\.)+")
KOHYA_PREFIX = re.compile(r"^(lora_(unet|transformer)_+|lycoris_|lora_te_)")
# kohya writes a layer's dots as underscores. When the dots are put back, these names keep their own underscores.
COMPOUNDS = re.compile(
    r"(down|up|input|output|transformer|attention)_blocks|(mid|middle)_block|(in|out|emb)_layers|skip_connection"
    r"|motion_modules|temporal_transformer|time_emb_proj|conv_(in|out|shortcut)|proj_(in|out)|to_(q|k|v|out)"
    r"|(text|time|patch)_(embedding|embedder|embed)|linear_\d|time_proj(ection)?|(condition|image)_embedder|img_emb"
    r"|text_(model|proj)|(self|cross)_attn|(add_)?(q|k|v|out)_proj|(norm_)?[kv]_img|norm_(q|k|out)"
)

TEXT_ENCODERS = "text_encoders."
SINGLE_FILE_ROOTS = ("input_blocks.", "middle_block.", "output_blocks.", "time_embed.", "out.")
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
# Pieces of diffusers' names, and ComfyUI's for them. Applied in this order.
TRANSFORMER_RENAMES = {
    "wan": {
        "attn1.": "self_attn.",
        "attn2.": "cross_attn.",
        ".to_out.0": ".o",
        ".to_": ".",
        "add_k_proj": "k_img",
        "add_v_proj": "v_img",
        "norm_added_k": "norm_k_img",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
        "condition_embedder.": "",
        "time_embedder.linear_1": "time_embedding.0",
        "time_embedder.linear_2": "time_embedding.2",
        "text_embedder.linear_1": "text_embedding.0",
        "text_embedder.linear_2": "text_embedding.2",
        "image_embedder.norm1": "img_emb.proj.0",
        "image_embedder.ff.net.0.proj": "img_emb.proj.1",
        "image_embedder.ff.net.2": "img_emb.proj.3",
        "image_embedder.norm2": "img_emb.proj.4",
        "image_embedder.pos_embed": "img_emb.emb_pos",
        "image_embedder": "img_emb",
        ".norm2": ".norm3",
        "time_proj": "time_projection.1",
        "proj_out": "head.head",
        ".scale_shift_table": ".modulation",
        "scale_shift_table": "head.modulation",
    },
    "cogvideox": {
        "transformer_blocks.": "blocks.",
        "attn1.to_out.0": "attn_out",
        "attn1.": "",
        ".to_": ".",
        "ff.net.0.proj": "ff_proj",
        "ff.net.2": "ff_out",
        "time_embedding.": "time_embedding_",
    },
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


def split_lora_key(key: str) -> tuple[str, Role] | None:
    matches = ((re.search(f"(?:{ending})$", key), role) for role, ending in LORA_SUFFIXES.items())
    return next(((key[: match.start()], role) for match, role in matches if match), None)


def plain_module(module: str) -> str:
    """A LoRA's module with dots between its parts, and without what trainers put in front of the denoiser's."""
    if prefix := KOHYA_PREFIX.match(module):
        joined = COMPOUNDS.sub(lambda word: word[0].replace("_", " "), module[prefix.end() :])
        module = joined.replace("_", ".").replace(" ", "_")
    module = DENOISER_PREFIX.sub("", module.removeprefix("text_encoder."))
    return re.sub(r"\.to_out$", ".to_out.0", module.replace(".processor.", "."))


def lora_layer_name(module: str, backbone: str, architecture: Architecture) -> str | None:
    """Our name for a module of an ordinary LoRA, in any trainer's spelling."""
    module = plain_module(module)
    if module.startswith(TEXT_ENCODERS):
        return module
    if backbone != "sd15":
        return comfy_name(backbone, module)
    return f"diffusion_model.{module}" if module.startswith(SINGLE_FILE_ROOTS) else layer_name(module, architecture)


def comfy_name(backbone: str, name: str) -> str:
    """Our name for a layer or parameter of a video transformer, from diffusers'. Our own pass through."""
    for theirs, ours in TRANSFORMER_RENAMES.get(backbone, {}).items():
        if not (ours.startswith(theirs) and ours in name):  # time_proj is also the start of time_projection
            name = name.replace(theirs, ours)
    # In diffusers, the one parameter of Wan's root module is the head's.
    return f"diffusion_model.{name or 'head'}"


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
