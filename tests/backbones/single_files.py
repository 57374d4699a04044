"""A small Wan twice over: as diffusers' folder, and as single files in ComfyUI's folders."""

import shutil

import diffusers
import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.random_transformers import write_small
from magictime_core.backbones.layouts import WAN22_LATENTS, vae_key
from tests.harness.host_transformers import host_weights, sentencepiece_model


def save(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path)
    return path


def write_both(root, model):
    """Gives the folder and the (first) transformer's file. The VAE and CLIP have the proportions of the real ones."""
    folder, models, dense = write_small(root / "folder", model), root / "ComfyUI/models", model == "wan2.2-5b"
    config = diffusers.AutoencoderKLWan.load_config(folder / "vae") | {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    vae = diffusers.AutoencoderKLWan.from_config(config | (WAN22_LATENTS | {"decoder_base_dim": 8} if dense else {}))
    shutil.rmtree(folder / "vae")
    vae.save_pretrained(folder / "vae")
    name = "wan2.2_vae" if dense else "wan_2.1_vae"
    save(models / f"vae/{name}.safetensors", {vae_key(key, dense): each for key, each in vae.state_dict().items()})

    vocabulary = sentencepiece_model(transformers.AutoTokenizer.from_pretrained(folder / "tokenizer"))
    text = load_file(folder / "text_encoder/model.safetensors") | {"spiece_model": torch.ByteTensor(list(vocabulary))}
    save(models / "text_encoders/umt5_xxl.safetensors", text)

    if (folder / "image_encoder").exists():
        clip = transformers.CLIPVisionModel.from_pretrained(
            folder / "image_encoder", num_attention_heads=16, hidden_act="gelu"
        )
        clip.config.save_pretrained(folder / "image_encoder")
        squash = transformers.CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False)
        squash.save_pretrained(folder / "image_processor")
        tensors = {f"vision_model.{key.removeprefix('vision_model.')}": each for key, each in clip.state_dict().items()}
        save(models / "clip_vision/clip_vision_h.safetensors", tensors)

    names = {"transformer": "high_noise", "transformer_2": "low_noise"} if "a14b" in model else {"transformer": "fp32"}
    files = [
        save(
            models / f"diffusion_models/wan_{name}.safetensors",
            host_weights("wan", diffusers.WanTransformer3DModel.from_pretrained(folder / part)),
        )
        for part, name in names.items()
    ]
    return folder, files[0]


def is_linear(key, tensor):
    return tensor.ndim == 2 and key.startswith(("blocks.", "encoder.block.")) and "relative" not in key


def scaled_fp8(tensors, style):
    """ComfyUI's older kind of file, or its newer."""
    packed = dict(tensors) | ({"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)} if style == "old" else {})
    for key, tensor in tensors.items():
        if is_linear(key, tensor):
            layer, scale = key.removesuffix(".weight"), tensor.abs().max() / 448
            packed[key] = (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            packed[f"{layer}.scale_weight" if style == "old" else f"{layer}.weight_scale"] = scale
            if style == "new":
                packed[f"{layer}.comfy_quant"] = torch.ByteTensor(list(b'{"format": "float8_e4m3fn"}'))
    return packed


def write_gguf(path, tensors):
    writer, kind = gguf.GGUFWriter(path, "wan"), gguf.GGMLQuantizationType.Q8_0
    for key, tensor in tensors.items():
        if is_linear(key, tensor):
            writer.add_tensor(key, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
        else:  # llama.cpp's quantiser drops leading axes of one
            writer.add_tensor(key, tensor.squeeze(0).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
