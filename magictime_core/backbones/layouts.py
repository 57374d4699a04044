"""From the shapes in ComfyUI's files to the configurations of diffusers' and transformers' networks."""

import json
import re
from typing import Any

from ..errors import MagicTimeError
from ..weights.container import WeightFile
from ..weights.recognise import transformer_shapes

Shapes = dict[str, tuple[int, ...]]

WAN_HEAD_WIDTH = 128
CLIP_HEADS = 16  # of ViT-H, the only CLIP that Wan takes
RES_BLOCKS = 2  # in each level of Wan's VAEs
# fmt: off
WAN22_LATENTS = {  # no file holds these, and diffusers' defaults are those of Wan 2.1
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
# fmt: on
# Patterns in diffusers' names for Wan's VAEs, and the authors' for them. Applied in this order.
VAE_RENAMES = {
    r"(?<=\d)\.norm1\.": ".residual.0.",
    r"(?<=\d)\.conv1\.": ".residual.2.",
    r"(?<=\d)\.norm2\.": ".residual.3.",
    r"(?<=\d)\.conv2\.": ".residual.6.",
    "conv_shortcut": "shortcut",
    "post_quant_conv": "conv2",
    "quant_conv|conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
    r"downsampler\.": f"resnets.{RES_BLOCKS}.",
    r"upsampler(s\.0)?\.": f"resnets.{RES_BLOCKS + 1}.",
    r"(down|up)_blocks": r"\1samples",
    r"(down|up)(samples\.\d+)\.resnets": r"\1\2.\1samples",
}


def config_of(file: WeightFile, folder: str) -> dict[str, Any]:
    """What `folder/config.json` would hold in diffusers' layout."""
    try:
        if folder.startswith("transformer"):
            shapes = transformer_shapes(file.shapes)
            return wan_config(shapes) if "head.modulation" in shapes else exported_config(file)
        return {"text_encoder": t5_config, "vae": vae_config, "image_encoder": clip_config}[folder](file.shapes)
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        raise MagicTimeError(f"{file.path} is incomplete, or has an unknown layout: {error}.") from error


def count_layers(shapes: Shapes, prefix: str) -> int:
    return len({key.removeprefix(prefix).partition(".")[0] for key in shapes if key.startswith(prefix)})


def wan_config(shapes: Shapes) -> dict[str, Any]:
    width, in_channels, *_ = shapes["patch_embedding.weight"]
    image_dim = shapes.get("img_emb.proj.0.weight", [None])[0]
    return {
        "num_layers": count_layers(shapes, "blocks."),
        "num_attention_heads": width // WAN_HEAD_WIDTH,
        "attention_head_dim": WAN_HEAD_WIDTH,
        "in_channels": in_channels,
        "out_channels": shapes["head.head.weight"][0] // 4,  # patches are 2 by 2
        "text_dim": shapes["text_embedding.0.weight"][1],
        "ffn_dim": shapes["blocks.0.ffn.0.weight"][0],
        "image_dim": image_dim,
        "added_kv_proj_dim": image_dim and width,
        "pos_embed_seq_len": shapes.get("img_emb.emb_pos", [None] * 2)[-2],
    }


def exported_config(file: WeightFile) -> dict[str, Any]:
    """CogVideoX's shapes leave its positions open, so `magictime export` writes its configuration down."""
    if "diffusers_config" not in file.header:
        raise MagicTimeError(f"{file.path} was not written by `magictime export`. Give CogVideoX by name or folder.")
    return dict(json.loads(file.header["diffusers_config"]))


def t5_config(shapes: Shapes) -> dict[str, Any]:
    block = "encoder.block.0.layer"
    buckets, heads = shapes[f"{block}.0.SelfAttention.relative_attention_bias.weight"]
    return {
        "vocab_size": shapes["shared.weight"][0],
        "d_model": shapes["shared.weight"][1],
        "d_kv": shapes[f"{block}.0.SelfAttention.q.weight"][0] // heads,
        "d_ff": shapes[f"{block}.1.DenseReluDense.wi_0.weight"][0],
        "num_layers": count_layers(shapes, "encoder.block."),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
        "model_type": "umt5" if sum("relative_attention_bias" in key for key in shapes) > 1 else "t5",
    }


def clip_config(shapes: Shapes) -> dict[str, Any]:
    width, _, patch, _ = shapes["vision_model.embeddings.patch_embedding.weight"]
    return {
        "hidden_size": width,
        "intermediate_size": shapes["vision_model.encoder.layers.0.mlp.fc1.weight"][0],
        "num_hidden_layers": count_layers(shapes, "vision_model.encoder.layers."),
        "num_attention_heads": CLIP_HEADS,
        "patch_size": patch,
        "image_size": patch * int(shapes["vision_model.embeddings.position_embedding.weight"][0] ** 0.5),
        "hidden_act": "gelu",
    }


def vae_config(shapes: Shapes) -> dict[str, Any]:
    base_dim, in_channels, *_ = shapes["encoder.conv1.weight"]
    config = {"base_dim": base_dim, "decoder_base_dim": shapes["decoder.conv1.weight"][0] // 4}
    config |= {"z_dim": shapes["conv2.weight"][0]}
    wan22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    return config | (wan22 | WAN22_LATENTS if in_channels == 12 else {})


def vae_key(name: str, nested: bool) -> str:
    """Wan 2.2's VAE counts blocks within each level, and Wan 2.1's straight through. diffusers converts only 2.1's."""
    for pattern, replacement in VAE_RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if not nested and (block := re.search(r"(\d+)\.upsamples\.(\d+)", name)):
        return name.replace(block[0], str(int(block[1]) * (RES_BLOCKS + 2) + int(block[2])))
    return name
