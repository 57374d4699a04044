"""A model whose parts are single files, as ComfyUI holds them. Importing this does not import torch."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..errors import MagicTimeError
from ..util.files import expanded
from ..weights.comfy_folders import file_named, find_component, find_experts
from ..weights.container import WeightFile
from ..weights.fingerprint import fingerprint
from ..weights.names import comfy_name
from ..weights.quantised import QUANTISATION_KEYS, dequantised, open_quantised
from ..weights.recognise import Kind, open_as, transformer_prefix
from .layouts import config_of, vae_key
from .repository import Repository

KINDS: dict[str, Kind] = {"text_encoder": "text_encoder", "vae": "wan_vae", "image_encoder": "clip_vision"}
PREPROCESSORS = {"tokenizer": "text_encoder", "image_processor": "image_encoder"}  # each comes with that network
HASH_NAMES = {"transformer": "model", "transformer_2": "low_noise_model"}  # in a clip's record
VOCABULARY = "spiece_model"
UNUSED_KEYS = *QUANTISATION_KEYS, "norm_added_q.weight"

log = logging.getLogger(__name__)


class SentencePieceTokenizer:
    """As much of transformers' tokenizer as the backbones use."""

    pad_token_id, eos_token_id = 0, 1

    def __init__(self, file: WeightFile) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = SentencePieceProcessor(model_proto=file.read([VOCABULARY])[VOCABULARY].numpy().tobytes())

    def __call__(self, text: str, **_: bool) -> SimpleNamespace:
        return SimpleNamespace(input_ids=self.model.encode(text))


@dataclass(frozen=True)
class SingleFiles(Repository):
    """`parts` take the place of the repository's folders of those names. Each is a file, or another repository."""

    parts: Mapping[str, str]

    def source(self, folder: str) -> WeightFile | tuple[Repository, str]:
        owner = PREPROCESSORS.get(folder, folder)
        if owner not in self.parts:
            return Repository(self.name), folder
        if path := file_named(self.parts[owner]):
            file = open_as(path, KINDS.get(owner, "transformer"))
            return file if folder != "tokenizer" or VOCABULARY in file.shapes else (Repository(self.name), folder)
        if not (path := expanded(self.parts[owner])).is_dir():
            return Repository(self.parts[owner]), folder
        root = path.parent if path.name == owner else path
        return Repository(str(root)), folder if (root / folder).is_dir() else ""

    def has_on_disk(self, entry: str) -> bool:
        source = self.source(entry)
        return isinstance(source, WeightFile) or source[0].name != self.name or super().has_on_disk(entry)

    def fingerprints(self, file: str) -> dict[str, str]:
        hashes = {} if "transformer" in self.parts else super().fingerprints(file)
        for folder in self.parts:
            source = self.source(folder)
            hashes[HASH_NAMES.get(folder, folder)] = (
                fingerprint(source.path)
                if isinstance(source, WeightFile)
                else source[0].fingerprints(f"{folder}/config.json")["model"]
            )
        return hashes

    def config(self, file: str, *required: str) -> dict[str, Any]:
        folder, _, name = file.rpartition("/")
        if isinstance(source := self.source(folder), WeightFile):
            return config_of(source, folder)
        return source[0].config(f"{source[1]}/{name}".lstrip("/"), *required)

    def preprocessor(self, kind: Any, folder: str) -> Any:
        if not isinstance(source := self.source(folder), WeightFile):
            return source[0].preprocessor(kind, source[1])
        if folder == "tokenizer":
            with reading(source):
                return SentencePieceTokenizer(source)
        side = config_of(source, "image_encoder")["image_size"]
        return kind(size={"height": side, "width": side}, do_center_crop=False)  # Wan's authors squash the picture

    def network(self, kind: Any, folder: str, **options: Any) -> Any:
        from accelerate import init_empty_weights

        if not isinstance(source := self.source(folder), WeightFile):
            return source[0].network(kind, source[1], **options)
        config, dtype = config_of(source, folder), options.pop("dtype", None) or options.pop("torch_dtype")
        of_diffusers = hasattr(kind, "from_config")
        with reading(source), init_empty_weights():
            network = kind.from_config(config) if of_diffusers else kind(kind.config_class(**config, **options))
        if folder == "text_encoder":
            network.encoder.embed_tokens = network.shared  # building without weights unties them
        precise = (kind._keep_in_fp32_modules or ()) if of_diffusers else ()
        fill(network, source, partial(key_in, source, folder, config), dtype, set(precise))
        return network

    def require_fit(self, folder: str, wanted: Mapping[str, object]) -> None:
        """A mistake should show now, and not when a clip has been sampled."""
        config, name = self.config(f"{folder}/config.json"), self.parts[folder]
        config = {"z_dim": config.get("latent_channels")} | config
        for key, value in wanted.items():
            if config.get(key) != value:
                raise MagicTimeError(f"{name} is for another model: its {key} is {config.get(key)}, not {value}.")


def reading(file: WeightFile) -> Any:
    return Repository(str(file.path)).reading("the weights")


def key_in(file: WeightFile, folder: str, config: Mapping[str, Any], name: str) -> str:
    """The file's name for one of a network's parameters."""
    if folder == "vae":
        return vae_key(name, config.get("is_residual", False))
    if folder == "image_encoder":
        return f"vision_model.{name.removeprefix('vision_model.')}"  # transformers has it in some releases
    if folder == "text_encoder":
        return name
    family = "wan" if "ffn_dim" in config else "cogvideox"
    return transformer_prefix(file.shapes) + comfy_name(family, name).removeprefix("diffusion_model.")


def fill(network: Any, file: WeightFile, key_of: Callable[[str], str], dtype: Any, precise: set[str]) -> None:
    """Give an empty network its weights one by one, so that they are in memory only once."""
    import torch

    keys = {name: key_of(name) for name, _ in network.named_parameters()}
    if missing := sorted(set(keys.values()) - file.shapes.keys()):
        raise MagicTimeError(f"{file.path} is incomplete: it lacks {missing[0]}.")
    blocks = f"{transformer_prefix(file.shapes)}blocks."
    for key in sorted(file.shapes.keys() - set(keys.values())):
        if key.startswith(blocks) and not key.endswith(UNUSED_KEYS):
            raise MagicTimeError(f"{file.path} is a variant that MagicTime does not run: it has {key}.")
    for name, key in keys.items():
        weight = dequantised(file, key, torch.float32 if precise & set(name.split(".")) else dtype)
        shape = network.get_parameter(name).shape
        if [side for side in weight.shape if side != 1] != [side for side in shape if side != 1]:  # GGUF drops ones
            raise MagicTimeError(f"{file.path} has {key} of shape {list(weight.shape)}, not {list(shape)}.")
        owner, _, role = name.rpartition(".")
        network.get_submodule(owner).register_parameter(role, torch.nn.Parameter(weight.view(shape)))


def read_index(model: Path) -> tuple[dict[str, Any], list[Path]]:
    """What tells a file's row in the catalogue, and the files of its transformers."""
    config = config_of(open_as(model, "transformer"), "transformer")
    if "ffn_dim" not in config:
        return config | {"pipeline": "CogVideoXPipeline"}, [model]
    from_image, dense = config["in_channels"] > config["out_channels"], config["out_channels"] == 48
    files = [model] if dense or config["image_dim"] else find_experts(model, required=from_image)
    if any(config_of(open_as(file, "transformer"), "transformer") != config for file in files if file != model):
        raise MagicTimeError(f"{files[0]} and {files[1]} are not two experts of one model: their layers differ.")
    pipeline = "WanImageToVideoPipeline" if from_image else "WanPipeline"
    return config | {"pipeline": pipeline, "expand_timesteps": dense, "boundary_ratio": len(files) > 1}, files


def fits(folder: str, wanted: Mapping[str, object], path: Path) -> bool:
    """ComfyUI's folders hold files for many models, and perhaps some broken ones."""
    with suppress(MagicTimeError, OSError):
        SingleFiles("", {folder: str(path)}).require_fit(folder, wanted)
        return folder != "text_encoder" or VOCABULARY in open_quantised(path).shapes
    return False


def with_components(model: Path, files: SingleFiles, needs: Mapping[str, Mapping[str, object]]) -> SingleFiles:
    """Wan's files, with those that the user did not name."""
    found = {
        folder: str(find_component(model, folder, partial(fits, folder, wanted)))
        for folder, wanted in needs.items()
        if folder not in files.parts
    }
    if found:
        log.info(f"Using {', '.join(Path(path).name for path in found.values())}.")
    files = SingleFiles(files.name, {**files.parts, **found})
    if not files.has_on_disk("tokenizer"):
        raise MagicTimeError(f"{files.parts['text_encoder']} has no {VOCABULARY}. Use ComfyUI's umt5_xxl file.")
    return files
