"""Video transformers with random weights, laid out like their repositories: small ones, and the real sizes."""

import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from magictime_core.backbones.causal_vae import CausalVAE
from magictime_core.backbones.open_sora import OpenSoraTransformer
from magictime_core.util.files import read_json, write_json

Settings = dict[str, Any]

# Heads are as wide as the real ones, because ComfyUI counts them from the width.
SMALL_WAN = {"num_layers": 2, "num_attention_heads": 1, "attention_head_dim": 128, "ffn_dim": 64}
SMALL_COGVIDEOX = {
    "num_layers": 2,
    "num_attention_heads": 3,  # ComfyUI's position table needs a width that divides by three
    "time_embed_dim": 64,
    "sample_width": 4,
    "sample_height": 4,
    "sample_frames": 9,
}
SMALL_OPEN_SORA = {
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "in_channels": 4,
    "out_channels": 8,
    "sample_size": 4,
    "video_length": 17,
}
IMAGE_TO_VIDEO = {"in_channels": 36}
WITH_CLIP = IMAGE_TO_VIDEO | {"image_dim": 16, "added_kv_proj_dim": 128}
SMALL: dict[str, Settings] = {
    "open-sora-plan": SMALL_OPEN_SORA,
    "cogvideox-2b": SMALL_COGVIDEOX,
    "cogvideox-5b": SMALL_COGVIDEOX | {"use_rotary_positional_embeddings": True},
    "wan2.1-1.3b": SMALL_WAN,
    "wan2.1-i2v-14b": SMALL_WAN | WITH_CLIP,
    "wan2.1-flf2v-14b": SMALL_WAN | WITH_CLIP | {"pos_embed_seq_len": 10},
    "wan2.2-5b": SMALL_WAN | {"in_channels": 48, "out_channels": 48},
    "wan2.2-a14b": SMALL_WAN,
    "wan2.2-i2v-a14b": SMALL_WAN | IMAGE_TO_VIDEO,
}
FULL: dict[str, Settings] = {
    "cogvideox-5b": {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True},
    "wan2.1-1.3b": {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
}
SMALL_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 2, "vocab_size": 128}
FULL_T5 = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
# Trained T5 has large weights, beside which an adapter's change can be lost to rounding. Its queries are small.
T5_DEVIATION, T5_LARGE_WEIGHTS = 0.4, re.compile(r"SelfAttention\.[kvo]\.|DenseReluDense")
EXPERT_BOUNDARIES = {"wan2.2-a14b": 0.875, "wan2.2-i2v-a14b": 0.9}


def write_small(folder: Path, model: str, text_width: int = 32, **settings: Any) -> Path:
    """A small model of the kind that the catalogue calls `model`. `settings` override its transformer's."""
    torch.manual_seed(0)
    write = write_wan if model.startswith("wan") else write_cogvideox if model.startswith("cog") else write_open_sora
    write(folder, model, text_width, SMALL[model] | settings)
    encoder = text_encoder(model, SMALL_T5 | {"d_model": text_width})
    for name, weight in encoder.named_parameters():
        if T5_LARGE_WEIGHTS.search(name):
            nn.init.normal_(weight, std=T5_DEVIATION)
    encoder.save_pretrained(folder / "text_encoder")
    letters = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *",.-"]
    transformers.T5Tokenizer([(letter, -1.0) for letter in letters], extra_ids=0).save_pretrained(folder / "tokenizer")
    return folder


def full_size_network(model: str, device: str) -> Callable[..., nn.Module]:
    """Takes the place of `Repository.network`. The VAEs' classes have the real sizes as their defaults."""

    def network(kind: Any, folder: str, **options: Any) -> nn.Module:
        with init_empty_weights():
            if folder == "text_encoder":
                empty = text_encoder(model, FULL_T5 | {"vocab_size": 256384 if model.startswith("wan") else 32128})
                empty.encoder.embed_tokens = empty.shared
            else:
                empty = kind(**FULL[model] if folder == "transformer" else {})
        dtype, precise = options.get("dtype") or options["torch_dtype"], getattr(kind, "_keep_in_fp32_modules", None)
        for name, weight in list(empty.named_parameters()):
            wide = folder == "transformer" and set(name.split(".")) & set(precise or ())
            values = torch.empty(weight.shape, device=device, dtype=torch.float32 if wide else dtype)
            deviation = T5_DEVIATION if T5_LARGE_WEIGHTS.search(name) else 0.02
            values.normal_(float(weight.ndim == 1 and name.endswith("weight")), deviation)
            owner, _, role = name.rpartition(".")
            empty.get_submodule(owner).register_parameter(role, nn.Parameter(values))
        return empty

    return network


def text_encoder(model: str, sizes: Settings) -> Any:
    kind = transformers.UMT5EncoderModel if model.startswith("wan") else transformers.T5EncoderModel
    return kind(kind.config_class(**sizes, feed_forward_proj="gated-gelu", dropout_rate=0.0))


def write_index(folder: Path, pipeline: str, **settings: Any) -> None:
    write_json(folder / "model_index.json", {"_class_name": pipeline, **settings})


def write_wan(folder: Path, model: str, text_width: int, settings: Settings) -> None:
    boundary = EXPERT_BOUNDARIES.get(model)
    for name in ["transformer", "transformer_2"] if boundary else ["transformer"]:
        diffusers.WanTransformer3DModel(text_dim=text_width, **settings).save_pretrained(folder / name)
    dense = model == "wan2.2-5b"
    dense_vae = {"z_dim": 48, "latents_mean": [0.1] * 48, "latents_std": [0.5] * 48, "scale_factor_spatial": 16}
    dense_vae |= {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **dense_vae if dense else {})
    vae.save_pretrained(folder / "vae")
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    scheduler.save_pretrained(folder / "scheduler")
    pipeline = "WanImageToVideoPipeline" if "2v" in model else "WanPipeline"
    write_index(folder, pipeline, boundary_ratio=boundary, expand_timesteps=dense)
    if width := settings.get("image_dim"):
        sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
        clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8))
        clip.save_pretrained(folder / "image_encoder")
        transformers.CLIPImageProcessorPil(size=16, crop_size=16).save_pretrained(folder / "image_processor")


def write_cogvideox(folder: Path, model: str, text_width: int, settings: Settings) -> None:
    diffusers.CogVideoXTransformer3DModel(text_embed_dim=text_width, **settings).save_pretrained(folder / "transformer")
    vae = diffusers.AutoencoderKLCogVideoX(block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=2)
    vae.save_pretrained(folder / "vae")
    diffusers.CogVideoXDDIMScheduler(
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
        clip_sample=False,
        snr_shift_scale=3.0 if model == "cogvideox-2b" else 1.0,
    ).save_pretrained(folder / "scheduler")
    write_index(folder, "CogVideoXPipeline")


def write_open_sora(folder: Path, model: str, text_width: int, settings: Settings) -> None:
    OpenSoraTransformer(
        patch_size=2,
        caption_channels=text_width,
        cross_attention_dim=settings["num_attention_heads"] * settings["attention_head_dim"],
        attention_bias=True,
        activation_fn="gelu-approximate",
        norm_type="ada_norm_single",
        norm_elementwise_affine=False,
        norm_eps=1e-6,
        **settings,
    ).save_pretrained(folder / "65x512x512")
    config = folder / "65x512x512" / "config.json"
    write_json(config, read_json(config) | {"sample_size": [settings["sample_size"]] * 2})  # as the authors store it
    CausalVAE(hidden_size=32, hidden_size_mult=(1, 1, 1, 1), num_res_blocks=1).save_pretrained(folder / "vae")
