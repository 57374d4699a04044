"""Small weight files in other people's layouts."""

import json

import torch
from safetensors.torch import save_file

from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.weights.card import Architecture

SMALL = Architecture(widths=(32, 32), attention_levels=1, blocks_per_level=1, heads=2, text_width=32, text_heads=2)
FOUR_LEVELS = Architecture(widths=(32,) * 4, blocks_per_level=1, heads=2, text_width=32)
MOTION_LAYER = "down_blocks.0.motion_modules.0.temporal_transformer.proj_in"
TEXT_LAYER = "text_model.encoder.layers.0.mlp.fc1"
UNET = "model.diffusion_model."


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path


def factors(down, up, rank=4):
    generator = torch.Generator().manual_seed(rank)
    return {down: torch.randn(rank, 32, generator=generator), up: torch.randn(32, rank, generator=generator)}


def spatial_tensors():
    layer = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor.to_out_lora"
    return factors(f"{layer}.down.weight", f"{layer}.up.weight")


def swift_tensors(module=MOTION_LAYER, rank=4, key="{}.lora_{}.default.weight"):
    return factors(key.format(module, "A"), key.format(module, "B"), rank)


def swift_folder(folder, tensors=None, name="default/adapter_model.bin", **config):
    file = save(folder / name, tensors or swift_tensors())
    file.with_name("adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 2, **config}))
    return folder


def motion_tensors(sizes=FOUR_LEVELS, **options):
    return MotionNetwork(sizes, **options).state_dict()


def checkpoint_tensors():
    return {
        f"{UNET}input_blocks.0.0.weight": torch.ones(32, 4, 3, 3),
        "first_stage_model.decoder.conv_in.weight": torch.ones(32, 4, 3, 3),
        "cond_stage_model.transformer.text_model.embeddings.token_embedding.weight": torch.ones(8, 32),
    }
