"""Small Wan and CogVideoX models, from diffusers' classes, as ComfyUI's MODEL, CLIP, VAE and CLIP_VISION."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from diffusers import AutoencoderKLCogVideoX, AutoencoderKLWan, CogVideoXTransformer3DModel, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from sentencepiece import sentencepiece_model_pb2 as spiece

from benchmarks.random_transformers import SMALL, write_small
from magictime_core.util.files import read_json, write_json
from magictime_core.weights.names import comfy_name


def host_weights(family, transformer):
    weights = transformer.state_dict()
    if family == "cogvideox" and not transformer.config.use_rotary_positional_embeddings:
        weights["patch_embed.pos_embedding"] = transformer.patch_embed.pos_embedding
    return {comfy_name(family, name).removeprefix("diffusion_model."): each for name, each in weights.items()}


def host_model(family, transformer, operations=None, weights=None):
    """`weights` replace some of the transformer's, for layers that `operations` store in their own way."""
    import comfy.model_detection
    import comfy.model_patcher

    plain = host_weights(family, transformer)
    sizes = ["text_dim"] if family == "wan" else ["sample_width", "sample_height", "sample_frames"]
    config = comfy.model_detection.model_config_from_unet(plain, "")
    config.unet_config |= {name: transformer.config[name] for name in sizes}
    config.custom_operations = operations
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(plain)
    model.diffusion_model.load_state_dict(plain | (weights or {}))
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def host_clip(family, encoder, tokenizer):
    import comfy.sd
    from comfy.text_encoders import wan

    if family == "wan":
        name, target = "umt5xxl", SimpleNamespace(params={}, clip=wan.te(), tokenizer=wan.WanT5Tokenizer)
    else:
        from comfy.text_encoders import cogvideo  # which the oldest ComfyUI lacks

        name = "t5xxl"
        target = SimpleNamespace(params={}, clip=cogvideo.cogvideo_te(), tokenizer=cogvideo.CogVideoXTokenizer)
    keys = "d_model", "d_kv", "d_ff", "num_heads", "num_layers", "vocab_size"
    options = {f"{name}_model_config": {key: getattr(encoder.config, key) for key in keys}, "dtype": torch.float32}
    clip = comfy.sd.CLIP(target, tokenizer_data={"spiece_model": sentencepiece_model(tokenizer)}, model_options=options)
    if family != "wan":
        clip.tokenizer.clip_t5xxl.tokenizer = tokenizer  # in place of the full vocabulary
    missing, _ = clip.load_sd(encoder.state_dict())
    assert not missing
    return clip


def sentencepiece_model(tokenizer):
    model = spiece.ModelProto(trainer_spec={"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1})
    kinds = {"<pad>": "CONTROL", "</s>": "CONTROL", "<unk>": "UNKNOWN"}
    for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer))):
        model.pieces.add(piece=piece, score=-1, type=kinds.get(piece, "NORMAL"))
    return model.SerializeToString()


def random_weights(network):
    """ComfyUI's layers start uninitialised."""
    return {
        name: torch.randn(each.shape) / each[0].numel() ** 0.5 if each[0].numel() > 1 else torch.ones(each.shape)
        for name, each in network.state_dict().items()
        if each.is_floating_point()
    }


def host_vae(variant, folder):
    """A VAE for the host with the weights of the one in `folder`, which is first rewritten to fit the host's."""
    import comfy.sd
    from comfy.latent_formats import Wan22
    from comfy.ldm.wan.vae import WanVAE

    if variant.startswith("cog"):
        from comfy.ldm.cogvideo import vae as cogvideo

        narrow = partial(cogvideo.AutoencoderKLCogVideoX, block_out_channels=[8] * 4, layers_per_block=1, groups=2)
        with patch.object(cogvideo, "AutoencoderKLCogVideoX", narrow):  # the host does not read widths from the file
            return comfy.sd.VAE(AutoencoderKLCogVideoX.from_pretrained(folder).state_dict())
    weights = random_weights(WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True]))
    vae = comfy.sd.VAE(dict(weights))
    if variant != "wan2.2-5b":
        theirs = AutoencoderKLWan(base_dim=4)
        theirs.load_state_dict(convert_wan_vae_to_diffusers(weights))
        theirs.save_pretrained(folder)
        return vae
    # The host builds the 5B's at full size only, so diffusers' network stands in for its own.
    statistics = {name: getattr(Wan22(), name).flatten().tolist() for name in ("latents_mean", "latents_std")}
    write_json(folder / "config.json", read_json(folder / "config.json") | statistics)
    run_instead(vae, AutoencoderKLWan.from_pretrained(folder))
    vae.latent_channels, vae.upscale_ratio, vae.downscale_ratio = 48, 16, 16
    return vae


def run_instead(vae, network):
    vae.first_stage_model.encode = lambda pixels: network.encode(pixels).latent_dist.mode()
    vae.first_stage_model.decode = lambda latents: network.decode(latents).sample


def host_clip_vision(folder):
    from comfy.clip_vision import ClipVisionModel

    vision, encoder = ClipVisionModel(folder / "config.json"), transformers.CLIPVisionModel.from_pretrained(folder)
    weights = {"vision_model." + name.removeprefix("vision_model."): x for name, x in encoder.state_dict().items()}
    vision.model.float().load_state_dict(random_weights(vision.model) | weights)
    return vision


class HostTransformer:
    """One of the catalogue's transformers, small, written to `folder` and loaded as the host's objects."""

    def __init__(self, variant, folder):
        family, with_clip = "wan" if variant.startswith("wan") else "cogvideox", "image_dim" in SMALL[variant]
        self.folder = write_small(folder, variant, **{"image_dim": 1280} if with_clip else {})  # ComfyUI's only width
        network = WanTransformer3DModel if family == "wan" else CogVideoXTransformer3DModel
        encoder = transformers.UMT5EncoderModel if family == "wan" else transformers.T5EncoderModel
        self.experts = [
            host_model(family, network.from_pretrained(path)) for path in sorted(folder.glob("transformer*"))
        ]
        tokenizer = transformers.T5Tokenizer.from_pretrained(folder / "tokenizer")
        self.clip = host_clip(family, encoder.from_pretrained(folder / "text_encoder"), tokenizer)
        self.vae, self.clip_vision = host_vae(variant, folder / "vae"), None
        if with_clip:
            self.clip_vision = host_clip_vision(folder / "image_encoder")
