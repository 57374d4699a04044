"""diffusers' AnimateDiff on random weights, and our backbone on the same weights."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AnimateDiffPipeline, AutoencoderKL, DDIMScheduler, UNetMotionModel
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel

from magictime_core.backbones.catalogue import sd15
from magictime_core.backbones.local import Components, LocalBackbone, Part
from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.backbone import SD15
from magictime_core.backbones.sd15.layers import group
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.text import TextEncoder
from magictime_core.backbones.sd15.unet import UNet
from magictime_core.util.devices import Precision
from magictime_core.weights.card import Architecture, ModelCard
from magictime_core.weights.names import layer_name

UNET_NORMS = {r"(\.[012]\.)norm1$": r"\1in_layers.0", r"(\.[012]\.)norm2$": r"\1out_layers.0"}
VAE_LAYERS = {
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"up_blocks\.(\d)": lambda match: f"up.{3 - int(match[1])}",
    r"down_blocks": "down",
    r"resnets": "block",
    r"samplers\.0": "sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
}


def renamed(name: str, rules: dict[str, Any]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def peer_unet(sizes: Architecture, device: torch.device) -> Any:
    attends = ["CrossAttn" * (level < sizes.attention_levels) for level in range(len(sizes.widths))]
    torch.manual_seed(0)
    with device:
        return UNetMotionModel(
            block_out_channels=sizes.widths,
            down_block_types=tuple(f"{kind}DownBlockMotion" for kind in attends),
            up_block_types=tuple(f"{kind}UpBlockMotion" for kind in attends[::-1]),
            layers_per_block=sizes.blocks_per_level,
            cross_attention_dim=sizes.text_width,
            num_attention_heads=sizes.heads,
            motion_num_attention_heads=sizes.heads,
            use_motion_mid_block=False,
        ).requires_grad_(False)


def peer_vae(sizes: Architecture, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=sizes.vae_widths,
            layers_per_block=sizes.vae_blocks_per_level,
        ).requires_grad_(False)


def peer_text_encoder(sizes: Architecture) -> Any:
    width = {"hidden_size": sizes.text_width, "intermediate_size": 4 * sizes.text_width}
    config = CLIPTextConfig(**width, num_hidden_layers=sizes.text_layers, num_attention_heads=sizes.text_heads)
    return CLIPTextModel(config).requires_grad_(False)


def peer_pipeline(sizes: Architecture, device: torch.device, dtype: torch.dtype) -> Any:
    scheduler = DDIMScheduler(beta_start=0.00085, beta_end=0.012, clip_sample=False, steps_offset=1)
    vae, unet = (nn.Module.to(make(sizes, device), dtype).eval() for make in (peer_vae, peer_unet))
    pipeline = AnimateDiffPipeline(vae, None, None, unet, None, scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def peer_step(unet: Any, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
    """One clip [frames, 4, height, width] under each row of `text`."""
    clips = latents.transpose(0, 1).expand(len(text), -1, -1, -1, -1)
    return unet(clips, timestep, text.repeat_interleave(len(latents), 0)).sample.transpose(1, 2).flatten(0, 1)


def normalise_per_frame(unet: nn.Module) -> nn.Module:
    """diffusers normalises a motion module's input across frames, and MagicTime within each frame."""

    def per_frame(norm: nn.GroupNorm, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        y = F.group_norm(inputs[0].transpose(1, 2).flatten(0, 1), norm.num_groups, norm.weight, norm.bias, norm.eps)
        return y.unflatten(0, (len(inputs[0]), -1)).transpose(1, 2)

    for name, module in unet.named_modules():
        if "motion_modules" in name and isinstance(module, nn.GroupNorm):
            module.register_forward_hook(per_frame)
    return unet


def our_unet_name(key: str, sizes: Architecture) -> str:
    layer, part = key.rsplit(".", 1)
    name = layer_name(layer, sizes) or "diffusion_model.out.0"
    return f"{name if 'transformer_blocks' in name else renamed(name, UNET_NORMS)}.{part}"


class RandomSD15(SD15):
    """Our backbone with the peer's weights, made on the device."""

    def __init__(self, sizes: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.card = ModelCard(sizes)  # there are no files for SD15 to locate
        LocalBackbone.__init__(self, sd15("random", self.card), device, Precision(dtype, dtype, dtype), Components(), 0)

    def load(self, part: Part) -> nn.Module:
        sizes = self.card.architecture
        if part == "text_encoder":
            with self.device:
                return TextEncoder(sizes).to(self.device, self.dtype)
        with torch.device("meta"):
            module = (
                Autoencoder(sizes)
                if part == "vae"
                else group(diffusion_model=UNet(sizes), motion_module=MotionNetwork(sizes))
            )
        if part == "vae":
            tensors = {
                renamed(key, VAE_LAYERS): value for key, value in peer_vae(sizes, self.device).state_dict().items()
            }
        else:
            tensors = {
                our_unet_name(key, sizes): value for key, value in peer_unet(sizes, self.device).state_dict().items()
            }
        own = module.state_dict().items()
        self.fill(
            module, {name: tensors[name].view(ours.shape) if ours.is_meta else ours for name, ours in own}, "the peer"
        )
        return module
