"""Which adapters apply, and the base that they name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.errors import MagicTimeError
from magictime_core.util.hashing import sha256
from magictime_core.weights import fingerprint as fingerprints
from magictime_core.weights import release
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.bases import Base, describe_base, public_name, resolve_base
from magictime_core.weights.card import ModelCard
from magictime_core.weights.fingerprint import fingerprint
from magictime_core.weights.kinds import ADAPTER_KINDS, MODEL_PARTS
from magictime_core.weights.models import FIRST_MINI, MINI, own_adapters, write_card
from magictime_core.weights.sources import Source, parse_source
from magictime_core.weights.stack import choose_adapters, kinds_to_fill, starting_adapters
from tests.weights.samples import checkpoint_tensors, factors, save, swift_folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A working folder and a cache with nothing in them."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("MAGICTIME_MODELS", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))


def trained(folder, base, kinds=("temporal",), strength=1.0):
    for kind in kinds:
        layers = {"a": LoRA(torch.ones(1, 2), torch.ones(2, 1))}
        write_adapter(Path(folder, f"{kind}.safetensors"), Adapter(kind, layers, base=base))
    return Source(Path(folder), strength)


def model_folder(folder, value=1.0):
    for name in MODEL_PARTS:
        save(folder / name, {"a": torch.tensor(value)})
    write_card(folder, ModelCard())
    return folder


def chosen(model, *sources, **strengths):
    applied = choose_adapters(model, sources, strengths, fetch=lambda file: Path("release", file.path.name))
    return [(each.path.parent.name, each.kind, each.strength) for each in applied]


def test_a_strength_follows_the_last_at_sign_unless_the_whole_name_exists():
    for name in "mine", "mine@2", "me@home":
        Path(name).mkdir()
    expected = {
        "mine": ("mine", 1),
        "mine@0.5": ("mine", 0.5),
        "mine/@-1": ("mine", -1),
        "mine@2": ("mine@2", 1),
        "mine@2@3": ("mine@2", 3),
        "me@home@0": ("me@home", 0),
        "you@home/a": ("you@home/a", 1),
        ("mine@2", 4): ("mine@2", 4),
    }
    for text, (name, strength) in expected.items():
        assert parse_source(text) == Source(Path(name), strength)
    for text, message in ("mine@half", "must end in a strength"), ("mine@nan", "finite"), ("mine@", "must end"):
        with pytest.raises(MagicTimeError, match=message):
            parse_source(text)


def test_alone_a_model_has_its_own_adapters_and_fetches_none_at_strength_0():
    fetched = []
    choose_adapters("release", strengths={"spatial": 0, "text": 0}, fetch=fetched.append)
    assert fetched == [release.ADAPTERS["temporal"]]
    assert chosen("mini", text=0.5) == [("mini", "spatial", 1), ("mini", "temporal", 1), ("mini", "text", 0.5)]
    assert chosen("sd15") == chosen("wan2.2-5b") == chosen("Wan-AI/Wan2.2-TI2V-5B-Diffusers") == []


def test_the_models_own_fill_in_only_under_adapters_that_were_trained_on_them(tmp_path, caplog):
    alone, on_top = trained("alone", describe_base("mini")), trained("top", describe_base("mini", start_from="mini"))
    assert chosen("mini", alone) == [("alone", "temporal", 1)]
    assert chosen("mini", on_top) == [("mini", "spatial", 1), ("top", "temporal", 1), ("mini", "text", 1)]
    assert kinds_to_fill("release", [alone.path / "temporal.safetensors"]) == []
    assert kinds_to_fill("release", [swift_folder(tmp_path / "theirs")]) == ["spatial", "text"]
    assert len(chosen(str(shutil.copytree(MINI, "copy")), on_top)) == 3 and not caplog.text
    assert chosen("release", on_top) == [("top", "temporal", 1)] and "adapters of mini" in caplog.text
    assert starting_adapters("top", "mini") == own_adapters("mini") | {"temporal": Path("top/temporal.safetensors")}
    assert starting_adapters("mini", "mini") == own_adapters("mini")


def test_folders_and_single_files_stack_each_at_its_strength():
    first = trained("a", describe_base("sd15"), ADAPTER_KINDS, 0.5)
    second = Source(trained("b", describe_base("sd15"), ADAPTER_KINDS).path / "temporal.safetensors", 2)
    assert chosen("sd15", first, second, spatial=0, temporal=3) == [
        ("a", "temporal", 1.5),
        ("b", "temporal", 6),
        ("a", "text", 0.5),
    ]


def test_an_adapter_that_several_files_continue_from_counts_once():
    first = trained("a", describe_base("sd15", start_from="release"))
    second = trained("b", describe_base("sd15", start_from="a"))
    assert chosen("sd15", first, second) == [("a", "temporal", 1), ("b", "temporal", 1), ("release", "temporal", -1)]
    theirs = Source(swift_folder(Path("magic_adapter_t")))
    assert chosen("sd15", theirs, first)[2:] == [("release", "temporal", -1)]
    sources = [trained(name, describe_base("mini", start_from="mini")).path for name in "cde"]
    assert sum(each[2] for each in chosen("mini", Source(MINI), Source(sources[0])) if each[1] == "temporal") == 1

    @settings(derandomize=True, deadline=None, database=None, max_examples=12)
    @given(st.lists(st.sampled_from([0, 0.25, 0.5, 1, 1.5]), min_size=1, max_size=3))
    def check(strengths):
        applied = chosen("mini", *map(Source, sources, strengths))
        assert [each for each in applied if each[1] != "temporal"] == [("mini", "spatial", 1), ("mini", "text", 1)]
        assert [each[2] for each in applied if each[0] != "mini"] == list(filter(None, strengths))
        # Every one of these files holds mini's T once.
        assert sum(each[2] for each in applied if each[1] == "temporal") == min(sum(strengths), max(1, *strengths))

    check()


def test_what_cannot_apply_is_named(tmp_path, caplog):
    lora = save(tmp_path / "style.safetensors", factors("lora_unet_a.lora_down.weight", "lora_unet_a.lora_up.weight"))
    for path, message in (Path(), "holds no adapter"), (Path("gone"), "does not exist"), (lora, "belongs in --lora"):
        with pytest.raises(MagicTimeError, match=message):
            chosen("mini", Source(path))
    with pytest.raises(MagicTimeError, match="finite"):
        chosen("mini", text=float("inf"))
    assert chosen("sd15", text=0.5) == [] and "--text-strength has no effect" in caplog.text


def test_a_base_holds_no_path_and_is_found_again_on_another_machine(tmp_path, monkeypatch):
    home = tmp_path / "alice"
    model, checkpoint = model_folder(home / "small"), save(home / "style.safetensors", checkpoint_tensors())
    base = describe_base(str(model), None, checkpoint, str(model))
    assert "alice" not in json.dumps(base) and base["adapters"] == "keep"
    source = trained(tmp_path / "bob/mine", base)
    assert resolve_base([source]) == Base(str(model), None, checkpoint)  # on the machine that trained them
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "bob/cache"))
    with pytest.raises(MagicTimeError, match=r"trained on the model small\..*set --model"):
        resolve_base([source])
    model_folder(tmp_path / "bob/small", value=2.0)  # the same name, and other weights
    model = model.rename(tmp_path / "work/small")
    with pytest.raises(MagicTimeError, match=r"the checkpoint style\.safetensors\..*set --checkpoint"):
        resolve_base([source])
    monkeypatch.setenv("MAGICTIME_MODELS", str(tmp_path))
    assert resolve_base([source]) == Base(str(model), None, checkpoint)
    assert resolve_base([source], "mini") == Base("mini")
    assert resolve_base([trained(model.rename(tmp_path / "bob/mine/small"), base)]).model.endswith("small")


def test_a_base_of_version_1_is_a_path_or_else_a_name(tmp_path):
    model = model_folder(tmp_path / "far/away/small")
    trained(model, {}, ["spatial"])
    source = trained("mine", {"model": str(model), "adapters": "keep"})
    assert resolve_base([source]) == Base(str(model))
    moved = model.rename(tmp_path / "work/small")
    windows = trained("theirs", {"model": r"C:\Users\alice\small", "adapters": "keep"})
    assert resolve_base([source, windows]) == Base(str(moved))
    assert chosen(str(moved), windows) == [("small", "spatial", 1), ("theirs", "temporal", 1)]


def test_what_the_user_leaves_open_comes_from_the_adapters():
    plain, styled = trained("a", describe_base("sd15")), trained("b", describe_base("release", "ToonYou"))
    assert resolve_base([]) == Base("release") and resolve_base([styled]) == Base("release", "ToonYou")
    assert resolve_base([plain], style="ToonYou") == Base("release", "ToonYou")
    assert resolve_base([plain], checkpoint=Path("c.ckpt")) == Base("sd15", None, Path("c.ckpt"))
    assert resolve_base([trained("c", describe_base("Wan-AI/Wan"))]) == Base("Wan-AI/Wan")
    with pytest.raises(MagicTimeError, match=r"different models. Set --model"):
        resolve_base([plain, styled])


def test_the_vae_that_adapters_were_trained_with_is_used_where_it_can_be_found(tmp_path, caplog):
    vae = save(tmp_path / "alice/vae.safetensors", {"a": torch.ones(1)})
    local, published = trained("a", describe_base("sd15", vae=vae)), trained("b", describe_base("sd15", vae="c/d"))
    assert resolve_base([local]).vae == vae
    vae = vae.rename(tmp_path / "vae.safetensors")
    assert resolve_base([local]).vae is None and "the VAE vae.safetensors, which is not here" in caplog.text
    moved = vae.rename(tmp_path / "work/a/vae.safetensors")
    assert resolve_base([local]).vae == moved and resolve_base([published]).vae == "c/d"
    assert resolve_base([published], vae=moved).vae == moved


def test_a_public_name_never_holds_a_folder():
    Path("alice/small").mkdir(parents=True)
    names = ["alice/small", "alice/small/", "alice/small/../small", "/home/alice/small", r"C:\alice\small", "~/small"]
    assert set(map(public_name, names)) == {"small"} and public_name(".") == "work"


def test_a_fingerprint_follows_content_and_reads_a_large_file_once(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(fingerprints, "CACHED_FROM_BYTES", 0)
    monkeypatch.setattr(fingerprints, "sha256", lambda file: reads.append(file) or sha256(file))
    model = model_folder(tmp_path / "a")
    first = fingerprint(model)
    trained(model, {})
    write_card(model, ModelCard(noise_emphasis=2))
    assert fingerprint(model) == first and len(reads) == 2
    assert fingerprint(shutil.copytree(model, tmp_path / "b")) == first
    file = save(model / MODEL_PARTS[0], {"a": torch.ones(2)})
    assert fingerprint(model) != first and fingerprint(file) == sha256(file)[:16]


def test_folders_of_adapters_and_of_diffusers_have_fingerprints_too(tmp_path):
    save(tmp_path / "wan/transformer/model.safetensors", {"a": torch.ones(1)}).with_name("config.json").write_text("{}")
    before = fingerprint(tmp_path / "wan"), fingerprint(trained("mine", {}).path)
    trained(tmp_path / "wan/mine", {})
    assert fingerprint(tmp_path / "wan") == before[0]
    save(tmp_path / "wan/transformer/model.safetensors", {"a": torch.zeros(1)})
    assert fingerprint(tmp_path / "wan") != before[0] and fingerprint(trained("mine", {}, ["text"]).path) != before[1]


@pytest.mark.parametrize("first", [True, False])
def test_adapters_that_continue_minis_go_with_those_that_they_were_trained_on(tmp_path, first):
    own = own_adapters(FIRST_MINI if first else "mini")
    trained = replace(
        read_adapter(own["temporal"], "temporal"), base=describe_base("mini", start_from="mini", first_mini=first)
    )
    for name in "ab":
        write_adapter(tmp_path / f"{name}.safetensors", trained)
    applied = choose_adapters("mini", [Source(tmp_path / f"{name}.safetensors") for name in "ab"])
    assert [(each.path, each.strength) for each in applied if tmp_path not in each.path.parents] == [
        (own["spatial"], 1),
        (own["temporal"], -1),
        (own["text"], 1),
    ]
