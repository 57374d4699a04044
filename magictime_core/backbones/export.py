"""ComfyUI recognises CogVideoX only under its own layer names, which the authors' files do not have."""

import json
from pathlib import Path

from ..errors import MagicTimeError
from ..util.files import atomic, require_replaceable
from ..util.ownership import BLANK_SEAL, require_apart, seal
from ..weights.names import comfy_name
from .catalogue import repository_of, spec_of


def export_transformer(model: str, out: Path, overwrite: bool = False) -> None:
    if (spec := spec_of(model)).family != "cogvideox":
        raise MagicTimeError(f"Only CogVideoX is exported, and {model} is {spec.family}.")
    if out.suffix != ".safetensors":
        raise MagicTimeError(f"--out must be a .safetensors file, not {out}.")
    require_apart([out], [Path(model)])
    require_replaceable(out, overwrite)

    import torch
    from diffusers import CogVideoXTransformer3DModel
    from safetensors.torch import save_file

    repository = repository_of(spec)
    config = repository.config("transformer/config.json")
    dtype = torch.bfloat16 if config.get("use_rotary_positional_embeddings") else torch.float16  # as each was published
    network = repository.network(CogVideoXTransformer3DModel, "transformer", torch_dtype=dtype)
    tensors = network.state_dict() | dict(network.named_buffers())  # ComfyUI knows the 2B by its table of positions
    named = {comfy_name(spec.family, name).removeprefix("diffusion_model."): tensors[name] for name in tensors}
    public = {key: value for key, value in config.items() if not key.startswith("_")}  # those may hold a path
    with atomic(out) as scratch:
        save_file(named, scratch, {"diffusers_config": json.dumps(public), "seal": BLANK_SEAL})
        seal(scratch)
