"""The trainer's settings: a preset, under a YAML file, under the command line."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from magictime_core.backbones.catalogue import is_transformer
from magictime_core.errors import MagicTimeError
from magictime_core.util.files import check_version, expanded, read_text
from magictime_core.weights.bases import base_of, model_and_checkpoint, resolve_base
from magictime_core.weights.kinds import ADAPTER_KINDS, CARD_FILE, AdapterKind
from magictime_core.weights.models import card_of, folder_named

FORMAT = 2  # which made `progress` the default recipe
MAX_CONFIG_BYTES = 1 << 16
PRESETS = Path(__file__).parent / "presets"
LARGE_CARD_BYTES = 22 << 30  # what a "24 GB" card reports, with a margin

# What the default recipe changes in the classes' defaults, which are the paper's. A preset and the user go over it.
PROGRESS_DEFAULTS: dict[str, Any] = {
    "keyframes": 31,
    "rehearsal_share": 0.5,
    "spatial": {"tagged": True, "untagged_share": 0.1, "high_noise": 2},
    "temporal": {"tagged": True, "ordinary_share": 0.1, "high_noise": 2},
    "text": {"untagged_share": 0.1, "ordinary_share": 0.1, "high_noise": 2},
}

Share = Annotated[float, Field(ge=0, le=1)]
Interval = Annotated[int, Field(ge=0)]  # in steps; 0 is never


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Schedule(Settings):
    """How the optimiser runs."""

    steps: PositiveInt = 1000
    learning_rate: float = Field(default=1e-4, gt=0)
    warmup: int = Field(default=0, ge=0)
    decay: Literal["none", "linear"] = "none"
    weight_decay: float = Field(default=0.01, ge=0)
    max_gradient_norm: float = Field(default=1.0, gt=0)


class Stage(Schedule):
    batch: PositiveInt = 1  # over all processes
    micro_batch: PositiveInt = 1  # how many samples one process holds at once; it changes only speed and memory
    rank: PositiveInt = 32
    caption_dropout: Share = 0.1
    ordinary_share: Share = 0.2
    tagged: bool = False
    untagged_share: Share = 0.0  # of time-lapse samples in a tagged stage: a window, captioned without the tags
    high_noise: float = Field(default=1.0, ge=0.1, le=10)  # above 1, more of the samples are very noisy


class SpatialStage(Stage):
    ordinary_share: Share = 0.0
    form: Literal["lora", "output"] = "lora"  # "output" is the paper's eq. 8


class TextStage(Stage):
    tagged: bool = True
    untagged_share: Share = 0.4


class Config(Settings):
    version: int = FORMAT
    preset: str = ""
    recipe: Literal["progress", "paper"] = "progress"

    model: str = "sd15"
    style: str | None = None
    checkpoint: Path | None = None
    vae: str | None = None  # a file, a folder or a hub repository, in place of the checkpoint's own
    text_encoder: str | None = None  # likewise, for a video transformer
    split: float = Field(default=0.5, gt=0, lt=1)  # the share of a transformer's layers that adapter T takes
    start_from: str | None = None  # a folder of adapters, `release` or `mini`
    rehearsal_share: float = Field(default=0.0, ge=0, le=0.9)  # of samples, from clips that those adapters make
    keep_prompts: tuple[str, ...] = ()  # of those clips, in place of the prompts that the adapters name
    out: Path = Path("runs/adapters")

    data: Path | None = None
    caption: str | None = None
    captions: Literal["caption", "title"] = "caption"
    frames: int | None = Field(default=None, ge=2, le=1024)
    width: int | None = Field(default=None, ge=8, le=4096)
    height: int | None = Field(default=None, ge=8, le=4096)
    crop_to_size: bool = False  # otherwise a clip keeps its shape, at about the same area
    cascade: Literal["default", "paper"] = "default"
    frame_choice: Literal["change", "dynamic", "uniform", "window"] = "change"  # "dynamic" is the paper's eq. 10
    clean: bool = True  # level and align the frames that "change" chooses
    windows: PositiveInt = 4
    keyframes: int = Field(default=8, ge=2)
    mirror: bool | None = None  # None: each clip whose caption stays true in a mirror
    held_out: float | None = Field(default=None, ge=0, le=0.5)  # None: see `held_out_clips`
    seed: int = Field(default=0, ge=0, lt=2**63)

    stages: tuple[AdapterKind, ...] = Field(default=ADAPTER_KINDS, min_length=1)
    joint: tuple[AdapterKind, ...] = ()  # these train at once, with the settings of the last of them
    spatial: SpatialStage = SpatialStage()
    temporal: Stage = Stage()
    text: TextStage = TextStage()

    precision: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    autocast: bool = False  # multiply a float32 model's matrices in bfloat16, on a CPU that is built for it
    gradient_checkpointing: bool = False
    eight_bit: bool = False
    fsdp: bool = False
    cache: Path | None = None

    checkpoint_every: Interval = 100
    evaluate_every: Interval = 100
    preview_every: Interval | None = None  # None: as often as costs little
    preview_prompts: tuple[str, ...] = ()
    keep_steps: int = Field(default=12, ge=0)  # the most steps whose adapters stay on disk
    tracker: str = "auto"

    _given: frozenset[str] = PrivateAttr(frozenset())
    _settings: dict[str, Any] = PrivateAttr(default_factory=dict)  # as given

    @model_validator(mode="after")
    def joint_is_among_stages(self) -> "Config":
        if len(set(self.joint)) == 1 or not set(self.joint) <= set(self.stages):
            raise ValueError("joint must name two or three of the stages")
        return self

    @model_validator(mode="after")
    def frames_suit_the_recipe(self) -> "Config":
        if self.recipe == "progress" and self.frame_choice in ("dynamic", "window"):
            raise ValueError(f"frame_choice {self.frame_choice} needs the recipe paper")
        return self

    @field_validator("stages", "joint", mode="before")
    @classmethod
    def from_words(cls, value: object) -> object:
        """`spatial,temporal` serves as a list, and `joint: true` is the paper's pair."""
        if isinstance(value, bool):
            return ("spatial", "temporal") if value else ()
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("preview_prompts", "keep_prompts", mode="before")
    @classmethod
    def from_one(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def groups(self) -> list[tuple[AdapterKind, ...]]:
        """The adapters that each stage trains, in the paper's order."""
        joint = tuple(kind for kind in ADAPTER_KINDS if kind in self.joint)
        return list(dict.fromkeys(joint if kind in joint else (kind,) for kind in ADAPTER_KINDS if kind in self.stages))

    @property
    def given(self) -> frozenset[str]:
        """The settings that come from the user and not from a preset, spelt as in `temporal.rank`."""
        return self._given

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """The same settings, with other values for those that were not given."""
        config = load_config(overrides=merged(defaults, self._settings))
        config._given = self._given
        return config

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.out / "cache"

    def stage(self, kind: AdapterKind) -> Stage:
        return getattr(self, kind)


class StrictLoader(yaml.SafeLoader):
    """PyYAML lets the second of two equal keys win in silence, and lets aliases multiply without limit."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent) or event.tag:
            raise yaml.YAMLError(
                f"aliases (*name) and tags (!name) are not supported (line {event.start_mark.line + 1})"
            )
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"{key.value} is given twice (line {key.start_mark.line + 1})")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, StrictLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        hint = " Write Windows paths without double quotes." if "escape" in str(error) else ""
        raise MagicTimeError(f"{source} is not valid YAML: {' '.join(str(error).split())}.{hint}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file's settings. Its paths count from its own folder, so it means the same wherever it is run from."""
    settings = parse_yaml(read_text(path, MAX_CONFIG_BYTES), path)
    if not isinstance(settings, dict):
        raise MagicTimeError(f"{path} holds no settings. Write one on each line, as in `data: clips`.")
    check_version(path, settings.get("version", FORMAT), FORMAT)
    for key in "data", "out", "cache", "checkpoint", "model", "start_from", "vae", "text_encoder":
        if isinstance(settings.get(key), str):
            if "\0" in settings[key]:
                raise MagicTimeError(f"{path}: {key} is no path. Write Windows paths without double quotes.")
            beside = path.parent / expanded(settings[key])
            if os.path.exists(beside) or key in ("data", "out", "cache", "checkpoint"):  # noqa: PTH110 (or a name)
                settings[key] = str(beside)
    return settings


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`temporal.rank=16` and the like, as nested settings."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise MagicTimeError(f"--set {assignment}: write KEY=VALUE, as in --set temporal.rank=16.")
        value = parse_yaml(text, f"--set {key}")
        for part in reversed(key.strip().split(".", 1)):
            value = {part: value}
        settings = merged(settings, value)
    return settings


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(under)
    for key, value in over.items():
        both_nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = {**result[key], **value} if both_nested else value
    return result


def has_minis_sizes(model: str) -> bool:
    folder = folder_named(model)
    return (
        bool(folder and (folder / CARD_FILE).is_file()) and card_of(model).architecture == card_of("mini").architecture
    )


def default_preset(model: object) -> str:
    if has_minis_sizes(str(model)):
        return "mini"
    import torch

    large = torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory >= LARGE_CARD_BYTES
    if is_transformer(str(model)):
        return "transformer-24gb" if large else "transformer-12gb"
    return "24gb" if large else "8gb"


def model_under(adapters: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Adapters go on training on the model that they were made for. The release's were made on plain SD1.5."""
    from magictime_core.weights.sources import Source, adapters_in

    if adapters in ("mini", "release"):
        return {"model": "mini" if adapters == "mini" else "sd15"}
    folder = expanded(adapters)
    if not any("model" in base_of(file) for file in adapters_in(folder).values()):
        return {}
    vae, text_encoder = (str(given[key]) if given.get(key) else None for key in ("vae", "text_encoder"))
    base = resolve_base([Source(folder)], vae=vae, text_encoder=text_encoder)
    return {key: str(value) for key, value in vars(base).items() if value}


def read_preset(name: object) -> dict[str, Any]:
    names = sorted(path.stem for path in PRESETS.glob("*.yaml"))
    if name not in names:
        raise MagicTimeError(f"There is no preset called {name}. Choose one of: {', '.join(names)}.")
    return {**read_settings(PRESETS / f"{name}.yaml"), "preset": name}


def default_recipe(given: Mapping[str, Any]) -> str:
    """A file of version 1 keeps the recipe of its time, and so does a choice among the paper's ways to take frames."""
    return (
        "paper" if str(given.get("version")) == "1" or given.get("frame_choice", "change") != "change" else "progress"
    )


def for_recipe(preset: dict[str, Any], recipe: object) -> dict[str, Any]:
    """A preset may have a section for each recipe."""
    shared = {key: value for key, value in preset.items() if key not in ("progress", "paper")} | {"recipe": recipe}
    if recipe == "progress":
        return merged(merged(PROGRESS_DEFAULTS, shared), preset.get("progress", {}))
    return merged(shared, preset.get("paper", {}))


def explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg']}" if key else problem["msg"]
    nested = [f"{kind}.{name}" for kind in ADAPTER_KINDS for name in type(Config().stage(kind)).model_fields]
    known = [*Config.model_fields, *nested]
    close = [name for name in nested if name.endswith(f".{key}")] or difflib.get_close_matches(key.lower(), known, 1)
    return f"{key} is not a setting" + (f" (did you mean {' or '.join(close)}?)" if close else "")


def load_config(path: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    given = merged(read_settings(path) if path else {}, overrides or {})
    if isinstance(given.get("model"), str):
        model, checkpoint = model_and_checkpoint(given["model"], given.get("checkpoint"))
        given |= {} if model else {"model": "sd15", "checkpoint": checkpoint}
    if isinstance(given.get("start_from"), str) and not given.keys() & {"model", "style", "checkpoint"}:
        given = model_under(given["start_from"], given) | given
    model = given.get(
        "model", "release" if given.get("style") else "sd15" if given.get("data") or given.get("checkpoint") else "mini"
    )
    settings, preset = dict(given), read_preset(given.pop("preset", None) or default_preset(model))
    preset = for_recipe(preset, given.get("recipe") or preset.get("recipe") or default_recipe(given))
    try:
        config = Config.model_validate(merged({"model": model, **preset}, given))
    except ValidationError as error:
        problems = "; ".join(explain(problem) for problem in error.errors()[:5])
        raise MagicTimeError(f"{f'{path}: ' if path else ''}{problems}.") from error
    nested = [f"{kind}.{key}" for kind in ADAPTER_KINDS for key in given.get(kind, ())]
    config._given, config._settings = frozenset([*given, *nested]), settings
    return config
