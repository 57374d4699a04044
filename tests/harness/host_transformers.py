"""Small Wan and CogVideoX models, from diffusers' classes, as ComfyUI's MODEL, CLIP, VAE and CLIP_VISION."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sentencepiece import sentencepiece_model_pb2 as spiece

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
    from comfy.text_encoders import cogvideo, wan

    if family == "wan":
        name, target = "umt5xxl", SimpleNamespace(params={}, clip=wan.te(), tokenizer=wan.WanT5Tokenizer)
    else:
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


def host_vae(family):
    import comfy.sd
    from comfy.ldm.cogvideo import vae as cogvideo
    from comfy.ldm.wan.vae import WanVAE

    if family == "wan":
        return comfy.sd.VAE(random_weights(WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True])))
    narrow = partial(cogvideo.AutoencoderKLCogVideoX, block_out_channels=[8] * 4, layers_per_block=1, groups=2)
    with patch.object(cogvideo, "AutoencoderKLCogVideoX", narrow):  # the host does not read its widths from the file
        return comfy.sd.VAE(random_weights(narrow()))


def host_clip_vision():
    from comfy.clip_vision import ClipVisionModel

    sizes = {"hidden_size": 1280, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"image_size": 16, "patch_size": 8, "num_channels": 3, "hidden_act": "gelu"}
    vision = ClipVisionModel(sizes | {"model_type": "clip_vision_model"})
    vision.load_sd(random_weights(vision.model))
    return vision
