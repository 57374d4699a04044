"""A row of facts for each model, and which row a name, a hub repository, a folder or a file stands for."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..diffusion.schedules import Discrete, Flow
from ..errors import MagicTimeError
from ..weights.bases import public_name
from ..weights.card import ModelCard, Objective
from ..weights.comfy_folders import file_named
from ..weights.kinds import HUB_NAME
from ..weights.models import card_of
from .repository import Repository
from .single_files import SingleFiles, read_index, with_components
from .spec import ModelSpec, Settings

OPEN_SORA_FOLDERS = ("65x512x512", "65x256x256", "17x256x256")  # its repository has these, and no index
SD15_MIN_SIDE = 64
WAN_NEGATIVE = "still picture, overexposed, blurred, subtitles, worst quality, low quality"


def sd15_schedule(objective: Objective, noise_emphasis: float = 1.0) -> Discrete:
    return Discrete("epsilon" if objective == "noise" else "v_prediction", noise_emphasis=noise_emphasis)


def either_way(*shapes: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    return (*shapes, *(shape[::-1] for shape in shapes))


def sd15(name: str, card: ModelCard) -> ModelSpec:
    return ModelSpec(
        public_name(name),
        "sd15",
        "sd15.backbone.SD15",
        Settings(**asdict(card.defaults)),
        sd15_schedule(card.objective, card.noise_emphasis),
        source=name,
        latent_channels=4,
        temporal_ratio=1,
        noise_by_frame=True,
        frame_step=1,
        max_frames=32,
        size_step=8,
        min_side=SD15_MIN_SIDE,
        other_shapes=either_way((512, 640), (512, 768)) if card.defaults == ModelCard().defaults else (),
        end_image="optional",
    )


def open_sora_plan(side: int = 512, frames: int = 65) -> ModelSpec:
    return ModelSpec(
        "open-sora-plan",
        "open-sora-plan",
        "open_sora.OpenSoraPlan",
        Settings(side, side, frames, steps=100, cfg=7.5, negative="", fps=24.0),
        Discrete(betas=(0.0001, 0.02), trailing=True, max_loss_weight=100),
        source="LanguageBind/Open-Sora-Plan-v1.0.0",
        latent_channels=4,
        max_frames=frames,
        text_tokens=300,
    )


def cogvideox(size: str, snr_shift: float, **marks: object) -> ModelSpec:
    return ModelSpec(
        f"cogvideox-{size}",
        "cogvideox",
        "cogvideox.CogVideoX",
        Settings(720, 480, 49, steps=50, cfg=6.0, negative="", fps=8.0),
        Discrete("v_prediction", beta_power=2, snr_shift=snr_shift, least_alpha=1e-16),
        source=f"zai-org/CogVideoX-{size}",
        marks={"pipeline": "CogVideoXPipeline", **marks},
        noise_by_frame=True,
        frame_step=8,  # an even number of latent frames decodes to three frames too many
        text_tokens=226,
        stages=False,  # text and video share one attention, so a bias for each frame would be as large as its matrix
    )


def wan(name: str, repository: str, sampling: dict[str, Any], marks: dict[str, Any], **facts: Any) -> ModelSpec:
    """`sampling` holds the settings of the authors' code, or where they differ, those that their README advises."""
    defaults = replace(Settings(832, 480, 81, negative=WAN_NEGATIVE, fps=16.0, solver="unipc"), **sampling)
    marks = {"pipeline": "WanImageToVideoPipeline" if facts.get("start_image") else "WanPipeline", **marks}
    schedule, square = Flow(sampling["shift"]), math.isqrt(defaults.width * defaults.height) // 32 * 32
    facts["other_shapes"] = (defaults.height, defaults.width), (square, square)
    return ModelSpec(
        name, "wan", "wan.Wan", defaults, schedule, f"Wan-AI/{repository}", marks, text_tokens=512, **facts
    )


FROM_IMAGE: dict[str, Any] = {"image_input": "channels", "start_image": "required"}
ROWS = (
    open_sora_plan(),
    cogvideox("2b", snr_shift=3.0),
    cogvideox("5b", snr_shift=1.0, use_rotary_positional_embeddings=True),
    wan("wan2.1-1.3b", "Wan2.1-T2V-1.3B-Diffusers", {"steps": 50, "cfg": 6.0, "shift": 8.0}, {}),
    wan("wan2.1-14b", "Wan2.1-T2V-14B-Diffusers", {"steps": 50, "cfg": 5.0, "shift": 5.0}, {"num_attention_heads": 40}),
    wan("wan2.1-i2v-14b", "Wan2.1-I2V-14B-480P-Diffusers", {"steps": 40, "cfg": 5.0, "shift": 3.0}, {}, **FROM_IMAGE),
    wan(
        "wan2.1-flf2v-14b",
        "Wan2.1-FLF2V-14B-720P-diffusers",
        {"steps": 50, "cfg": 5.0, "shift": 16.0, "width": 1280, "height": 720},
        {"pos_embed_seq_len": True},
        **FROM_IMAGE,
        end_image="required",
        least_area=3 / 4,
    ),
    wan(
        "wan2.2-5b",
        "Wan2.2-TI2V-5B-Diffusers",
        {"steps": 50, "cfg": 5.0, "shift": 5.0, "width": 1280, "height": 704, "frames": 121, "fps": 24.0},
        {"expand_timesteps": True},
        latent_channels=48,
        spatial_ratio=16,
        size_step=32,
        image_input="first_frame",
    ),
    wan(
        "wan2.2-a14b",
        "Wan2.2-T2V-A14B-Diffusers",
        {"steps": 40, "cfg": 3.0, "high_noise_cfg": 4.0, "shift": 12.0},
        {"boundary_ratio": True},
        expert_boundary=0.875,
    ),
    wan(
        "wan2.2-i2v-a14b",
        "Wan2.2-I2V-A14B-Diffusers",
        {"steps": 40, "cfg": 3.5, "high_noise_cfg": 3.5, "shift": 5.0},
        {"boundary_ratio": True},
        **FROM_IMAGE,
        end_image="optional",
        expert_boundary=0.9,
    ),
)
TRANSFORMERS = {row.name: row for row in ROWS}


def spec_of(model: str) -> ModelSpec:
    """Reads at most a model's configuration. No other code needs to know what a model's name can be."""
    if row := next((row for row in ROWS if model.lower() in (row.name, row.source.lower())), None):
        return row
    if not is_transformer(model):
        return sd15(model, card_of(model))
    repository = Repository(model)
    if file := file_named(model):
        row = row_for(model, read_index(file)[0])
    elif folder := open_sora_folder(repository):
        config = repository.config(f"{folder}/config.json", "sample_size", "video_length")
        row = open_sora_plan(8 * config["sample_size"][0], 4 * config["video_length"] - 3)
    else:
        index = repository.config("model_index.json", "_class_name")
        config = repository.config("transformer/config.json", "num_layers")
        row = row_for(model, index | config | {"pipeline": index["_class_name"]})
    return replace(row, name=public_name(model), source=model)


def row_for(model: str, config: dict[str, Any]) -> ModelSpec:
    """The last row whose marks a configuration has. A mark of True stands for any value that is set."""
    if config.get("patch_size_t"):
        raise MagicTimeError(f"{model} is CogVideoX 1.5. Only cogvideox-2b and cogvideox-5b work here.")
    for row in reversed(ROWS):
        if row.marks and all(mark in (config.get(key), bool(config.get(key))) for key, mark in row.marks.items()):
            boundary = config.get("boundary_ratio")
            return replace(row, expert_boundary=boundary) if isinstance(boundary, float) else row
    raise MagicTimeError(f"{model} is a {config['pipeline']}. MagicTime runs SD1.5 and {', '.join(TRANSFORMERS)}.")


def repository_of(spec: ModelSpec, text_encoder: str | Path | None = None, vae: str | Path | None = None) -> Repository:
    """Where each part of a transformer is read from."""
    parts = {folder: str(source) for folder, source in (("text_encoder", text_encoder), ("vae", vae)) if source}
    if file := file_named(spec.source):
        config, experts = read_index(file)
        name = spec.source if spec.family == "wan" else row_for(spec.source, config).source
        files = SingleFiles(name, dict(zip(("transformer", "transformer_2"), map(str, experts))) | parts)
    elif parts:
        files = SingleFiles(spec.source, parts)
        folder = (open_sora_folder(files) or OPEN_SORA_FOLDERS[0]) if spec.family == "open-sora-plan" else "transformer"
        config = files.config(f"{folder}/config.json")
    else:
        return Repository(spec.source)
    if spec.family != "wan" and vae and file_named(str(vae)):
        raise MagicTimeError(f"{spec.name} takes its --vae in diffusers' layout, as a folder or a hub repository.")
    width = config.get("text_dim") or config.get("text_embed_dim") or config.get("caption_channels")
    needs: dict[str, dict[str, object]] = {
        "text_encoder": {"model_type": "umt5" if spec.family == "wan" else "t5", "d_model": width},
        "vae": {"z_dim": spec.latent_channels} if spec.family != "open-sora-plan" else {},
    }
    if config.get("image_dim"):
        needs["image_encoder"] = {"hidden_size": config["image_dim"]}
    for folder in parts:
        files.require_fit(folder, needs[folder])
    return with_components(file, files, needs) if file and spec.family == "wan" else files


def is_transformer(model: str) -> bool:
    """Whether `model` looks like a video transformer, without asking the hub."""
    if file_named(model):
        return True  # an SD1.5 checkpoint has become the `checkpoint` by now
    on_disk = Repository(model).has_on_disk("transformer") or open_sora_folder(Repository(model)) is not None
    return model.lower() in TRANSFORMERS or on_disk or (bool(HUB_NAME.fullmatch(model)) and not Path(model).exists())


def open_sora_folder(repository: Repository) -> str | None:
    return next((folder for folder in OPEN_SORA_FOLDERS if repository.has_on_disk(folder)), None)
