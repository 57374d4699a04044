"""Our models as ComfyUI's MODEL, CLIP and VAE, and telling what a MODEL is."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_management as memory
import comfy.sd
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy.supported_models import SD15

from ..backbones import catalogue
from ..backbones.spec import ModelSpec
from ..errors import MagicTimeError
from ..pipeline.settings import with_few_steps
from ..weights import release
from ..weights.card import Architecture, ModelCard
from ..weights.checkpoint import read_checkpoint
from ..weights.few_step import few_step_sampling
from ..weights.models import ModelFiles, locate
from ..weights.recognise import open_as
from . import folders
from .schedule import set_schedule, shift_of

CARD_KEY = "magictime_card"
SOURCE_KEY = "magictime_source"  # `mini` or a model's folder, on what `load_small` makes
FEW_STEP_KEY = "magictime_few_step"
TRANSFORMERS = {"wan2.1": "wan", "cogvideox": "cogvideox"}  # the host's names for them, and our adapters'

Loaded = tuple[ModelPatcher, comfy.sd.CLIP, comfy.sd.VAE]


def backbone_of(model: ModelPatcher) -> str:
    config = model.model.model_config
    backbone = "sd15" if isinstance(config, SD15) else TRANSFORMERS.get(config.unet_config.get("image_model"))
    if backbone is None:
        raise MagicTimeError(f"MagicTime works on SD1.5, Wan and CogVideoX. This model is {type(config).__name__}.")
    return backbone


def card_of(model: ModelPatcher) -> ModelCard:
    """An SD1.5 model from a stock loader has the release's sizes."""
    return model.get_attachment(CARD_KEY) or ModelCard()


def sees_through_clip(model: ModelPatcher) -> bool:
    """Wan 2.1's picture models do, and Wan 2.2's do not."""
    return getattr(model.model.diffusion_model, "img_emb", None) is not None


def note_few_steps(model: ModelPatcher, path: Path) -> None:
    """For each motion module or LoRA that is added. The first distilled one counts."""
    model.set_attachments(FEW_STEP_KEY, model.get_attachment(FEW_STEP_KEY) or few_step_sampling([path]))


def spec_of(model: ModelPatcher, low_noise_model: ModelPatcher | None = None) -> ModelSpec:
    """The catalogue's row, with the defaults that a distilled file or a Model Sampling node brings."""
    spec, experts = row_of(model), [model]
    if low_noise_model is not None:
        experts.append(low_noise_model)
        spec = row_of_experts(experts)
    if wanted := next(filter(None, (each.get_attachment(FEW_STEP_KEY) for each in experts)), None):
        spec = with_few_steps(spec, wanted)
    shift = next(filter(None, map(shift_of, experts)), None)
    return replace(spec, defaults=replace(spec.defaults, shift=shift)) if shift else spec


def row_of_experts(experts: list[ModelPatcher]) -> ModelSpec:
    """One at a time, Wan 2.2's experts look like Wan 2.1 models."""
    high, low = map(row_of, experts)
    if high != low or high.family != "wan" or high.image_input == "first_frame" or any(map(sees_through_clip, experts)):
        raise MagicTimeError(
            "low_noise_model is for the second expert of Wan 2.2 14B, with the first as model. "
            f"These are {high.name} and {low.name}."
        )
    return catalogue.TRANSFORMERS["wan2.2-i2v-a14b" if high.image_input else "wan2.2-a14b"]


def row_of(model: ModelPatcher) -> ModelSpec:
    family, config = backbone_of(model), model.model.model_config.unet_config
    if family == "sd15":
        return catalogue.sd15(model.get_attachment(SOURCE_KEY) or "sd15", card_of(model))
    if family == "cogvideox":
        return catalogue.row_for(family, config | {"pipeline": "CogVideoXPipeline", "patch_size_t": None})
    latent_channels = model.get_model_object("latent_format").latent_channels
    marks = {
        "pipeline": "WanImageToVideoPipeline" if config["in_dim"] > latent_channels else "WanPipeline",
        "num_attention_heads": config["num_heads"],
        "pos_embed_seq_len": config.get("flf_pos_embed_token_number"),
        "expand_timesteps": latent_channels == 48,
    }
    return catalogue.row_for(family, marks)


def default_negative(clip: comfy.sd.CLIP) -> str:
    """The negative prompt of the model that a text encoder belongs to."""
    transformers = {"umt5xxl": catalogue.WAN_NEGATIVE, "t5xxl": ""}
    return transformers.get(next(iter(clip.tokenize(""))), card_of(clip.patcher).defaults.negative)


def load(name: str) -> Loaded:
    """`mini`, a model's folder, or one of the release's styles."""
    if source := name if name == folders.MINI else folders.listed_model(name):
        return load_small(locate(str(source), kinds=()))
    path = folders.fetch(release.style_checkpoint(name), "checkpoints")
    open_as(path, "checkpoint")
    embeddings = folder_paths.get_folder_paths("embeddings")
    return comfy.sd.load_checkpoint_guess_config(str(path), embedding_directory=embeddings)[:3]


def load_small(files: ModelFiles) -> Loaded:
    """The host's own loader knows only the full sizes, but its networks can be built at any."""
    card, sizes = files.card, files.card.architecture
    vae = comfy.sd.VAE(read_checkpoint(files.checkpoint, "vae"), config={"params": vae_config(sizes)})
    config = SD15(unet_config(sizes))
    config.unet_config["num_heads"] = sizes.heads
    config.latent_format.scale_factor = card.latent_scale
    fit_previews(config.latent_format, vae)

    device = memory.get_torch_device()
    dtype = memory.unet_dtype(device, supported_dtypes=config.supported_inference_dtypes)
    config.set_inference_dtype(dtype, memory.unet_manual_cast(dtype, device, config.supported_inference_dtypes))
    network = config.get_model({})
    tensors = {name: tensor.to(dtype) for name, tensor in read_checkpoint(files.checkpoint, "denoiser").items()}
    network.diffusion_model.load_state_dict(tensors)
    model = ModelPatcher(network, device, memory.unet_offload_device())
    set_schedule(model, card.objective)
    clip = small_clip(files.checkpoint, sizes, config)
    for patcher in model, clip.patcher:
        patcher.set_attachments(CARD_KEY, card)
        patcher.set_attachments(SOURCE_KEY, files.name)
    return model, clip, vae


def small_clip(checkpoint: Path, sizes: Architecture, config: SD15) -> comfy.sd.CLIP:
    tensors = {f"clip_l.transformer.{name}": each for name, each in read_checkpoint(checkpoint, "text_encoder").items()}
    text_config = {
        "hidden_size": sizes.text_width,
        "intermediate_size": 4 * sizes.text_width,
        "num_hidden_layers": sizes.text_layers,
        "num_attention_heads": sizes.text_heads,
    }
    return comfy.sd.CLIP(config.clip_target(), state_dict=tensors, model_options={"clip_l_model_config": text_config})


def unet_config(sizes: Architecture) -> dict[str, Any]:
    depths = [int(level < sizes.attention_levels) for level in range(len(sizes.widths))]
    return SD15.unet_config | {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "legacy": False,
        "use_spatial_transformer": True,
        "model_channels": sizes.widths[0],
        "channel_mult": [width // sizes.widths[0] for width in sizes.widths],
        "num_res_blocks": [sizes.blocks_per_level] * len(sizes.widths),
        "context_dim": sizes.text_width,
        "transformer_depth": [depth for depth in depths for _ in range(sizes.blocks_per_level)],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [depth for depth in depths for _ in range(sizes.blocks_per_level + 1)],
    }


def vae_config(sizes: Architecture) -> dict[str, Any]:
    first = sizes.vae_widths[0]
    fixed = {
        "double_z": True,
        "z_channels": 4,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "attn_resolutions": [],
    }
    levels = {"ch_mult": [width // first for width in sizes.vae_widths], "num_res_blocks": sizes.vae_blocks_per_level}
    return {"embed_dim": 4, "ddconfig": {**fixed, **levels, "ch": first}}


def fit_previews(latent_format: Any, vae: comfy.sd.VAE) -> None:
    """Previews map latents to colours linearly, and the host's map is for SD1.5's VAE."""
    colours = torch.cartesian_prod(*[torch.tensor([0.2, 0.5, 0.8])] * 3)
    latents = latent_format.process_in(vae.encode(colours[:, None, None].repeat(1, 16, 16, 1))).mean((2, 3))
    inputs = torch.cat([latents.cpu().float(), torch.ones(len(colours), 1)], 1)
    *factors, bias = (inputs.pinverse() @ (2 * colours - 1)).tolist()
    latent_format.latent_rgb_factors, latent_format.latent_rgb_factors_bias = factors, bias
    latent_format.taesd_decoder_name = None
