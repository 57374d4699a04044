from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from magictime_core.errors import MagicTimeError
from magictime_core.weights.models import card_of, write_card
from tests.training.fixtures import ROOT
from training.config import PRESETS, Config, SpatialStage, load_config, parse_assignments
from training.model import Model


def loaded(folder, text, **overrides):
    (folder / "run.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_config(folder / "run.yaml", overrides)


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_is_valid(name):
    assert load_config(None, {"preset": name, "data": "clips"}).preset == name


def test_the_papers_preset_has_the_papers_numbers():
    config = load_config(None, {"preset": "paper", "data": "clips"})
    for stage in config.spatial, config.temporal, config.text:
        assert (stage.batch, stage.steps, stage.learning_rate, stage.caption_dropout) == (1024, 10_000, 1e-4, 0.1)


@pytest.mark.parametrize("gib, preset", [(7.6, "8gb"), (15.7, "8gb"), (23.5, "24gb"), (79, "24gb")])
def test_the_default_preset_fits_the_card(monkeypatch, gib, preset):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * 2**30))
    config = load_config(None, {"data": "clips"})
    assert (config.model, config.preset) == ("sd15", preset)


@pytest.mark.parametrize(
    "model, device, dtype",
    [("sd15", "cuda", torch.float16), ("wan2.1-1.3b", "cuda", torch.float16), ("sd15", "mps", torch.float32)],
)
def test_the_precision_where_there_is_no_bfloat16(monkeypatch, model, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert Model(Config(model=model), torch.device(device)).dtype == dtype


def test_no_arguments_means_mini_on_the_built_in_footage():
    config = load_config()
    assert (config.model, config.preset, config.data) == ("mini", "mini", None)


def test_the_command_line_wins_over_the_file_and_the_file_over_the_preset(tmp_path):
    text = "\ufeffpreset: paper\r\ndata: clips\r\ntemporal:\r\n  rank: 8\r\n  learning_rate: 2e-4\r\n"
    config = loaded(tmp_path, text, **parse_assignments(["temporal.rank=4", "stages=text,temporal"]))
    assert (config.temporal.rank, config.temporal.learning_rate, config.temporal.batch) == (4, 2e-4, 1024)
    assert config.data == tmp_path / "clips"
    assert config.groups() == [("temporal",), ("text",)]


@pytest.mark.parametrize(
    "joint, groups",
    [(True, [("spatial", "temporal"), ("text",)]), (["text", "temporal"], [("spatial",), ("temporal", "text")])],
)
def test_joint_stages(joint, groups):
    assert load_config(None, {"joint": joint}).groups() == groups


@pytest.mark.parametrize(
    "text, message",
    [
        ("temporal: {lerning_rate: 1}", "did you mean temporal.learning_rate"),
        ("steps: 5", "spatial.steps or temporal.steps"),
        ("Data: clips", "did you mean data"),
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("text: {rank: 0}", "text.rank"),
        ("text: {learning_rate: .nan}", "finite"),
        ("preset: huge", "no preset called huge"),
        ("joint: true\nstages: [text]", "joint must name"),
        ("version: 3", "format version 3"),
        ("", "holds no settings"),
        ("text:\n\trank: 4", "not valid YAML"),
        ('data: "C:\\Users\\me"', "without double quotes"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("data: !!python/object/apply:print [1]", "not valid YAML"),
        (bytes(range(256)), "UTF-8"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param("#" * 70_000, "larger than", id="huge"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(MagicTimeError, match=message):
        loaded(tmp_path, text)


KEYS = st.sampled_from([*Config.model_fields, "temporal.rank", "text.", "1", "[]"])
ODD = ["null", "[]", "{}", "[[1]]", "{1: 2}", "-1", "true", "2020-13-45", "~nobody/x", '"\\0"', "!!int x", "!!bool x"]
VALUES = st.one_of(st.sampled_from([*ODD, "!!timestamp x", "!!map [1]", "x" * 300]), st.text(max_size=8))


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(KEYS, VALUES), min_size=1, max_size=2))
def test_any_text_gives_settings_or_one_message(tmp_path, pairs):
    with suppress(MagicTimeError, OSError):
        assert isinstance(loaded(tmp_path, "\n".join(f"{key}: {value}" for key, value in pairs)), Config)
    with suppress(MagicTimeError, OSError):
        assert isinstance(load_config(None, parse_assignments([f"{key}={value}" for key, value in pairs])), Config)


def test_the_reference_names_every_setting():
    reference = (ROOT / "docs/training-configuration.md").read_text(encoding="utf-8")
    assert [name for name in [*Config.model_fields, *SpatialStage.model_fields] if f"`{name}`" not in reference] == []


def test_a_model_folder_of_minis_sizes_gets_its_preset(tmp_path):
    write_card(tmp_path, card_of("mini"))
    config = load_config(None, {"model": str(tmp_path), "data": "clips"})
    assert (config.model, config.preset) == (str(tmp_path), "mini")
    write_card(tmp_path, card_of("sd15"))
    assert load_config(None, {"model": str(tmp_path), "data": "clips"}).preset in ("8gb", "24gb")
