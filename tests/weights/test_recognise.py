import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save as to_bytes

from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.container import first_unusable, open_weights
from magictime_core.weights.summary import summarise
from tests.harness.limits import memory_cap, sparse_file
from tests.weights import samples
from tests.weights.samples import factors, save

ROOT = Path(__file__).parents[2]
ADAPTER = ROOT / "tests/fixtures/formats/adapter-1.safetensors"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (samples.spatial_tensors(), "is a spatial adapter .* --adapters, as the spatial adapter"),
        (samples.swift_tensors(samples.TEXT_LAYER), "is a text adapter .* --adapters, as the text adapter"),
        (samples.motion_tensors(), r"is a motion module \(AnimateDiff v3\).* --motion-module"),
        (samples.checkpoint_tensors(), "is an SD1.5 checkpoint.* --checkpoint"),
        (factors("lora_unet_a.lora_down.weight", "lora_unet_a.lora_up.weight"), "ordinary LoRA.* --lora"),
        (samples.swift_tensors("unet.conv_in"), "ordinary LoRA"),
        (samples.swift_tensors("transformer.blocks.0.attn1.to_q"), r"ordinary LoRA \(for Wan\)"),
        ({"decoder.conv_in.weight": torch.ones(8, 4, 3, 3)}, "SD1.5 VAE.* --vae"),
        ({"optimizer": {}, "step": 7}, "trainer's saved state"),
        ({"state": {}, "param_groups": []}, "trainer's saved state"),
        ({"controlnet_mid_block.weight": torch.ones(1)}, "ControlNet"),
        ({"fc.weight": torch.ones(1)}, "unknown weights, such as fc.weight"),
        ([1, 2], "without weights"),
        ({"a": torch.ones(1).expand(2**50)}, "damaged"),
        (dict.fromkeys(map(str, range(99)), torch.ones(10**5)), "damaged"),
        ({key: value.to(torch.int8) for key, value in samples.swift_tensors().items()}, "quantised"),
    ],
)
def test_a_file_in_the_wrong_slot_is_named_for_what_it_is(tmp_path, content, message):
    with pytest.raises(MagicTimeError, match=message):
        read_adapter(save(tmp_path / "magic_adapter_t.ckpt", content), "temporal")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b'{"error": "Entry not found"}', "not a weight file"),
        (b"PK\x03\x04" + bytes(99), "rename it"),
        (to_bytes({"a": torch.ones(9)})[:-1], "truncated"),
        (to_bytes({"a": torch.ones(9)}, {"format": "magictime", "format_version": "99"}), "Update MagicTime"),
    ],
    ids=range(7),
)
def test_files_that_hold_no_usable_weights(tmp_path, content, message):
    (tmp_path / "a.safetensors").write_bytes(content)
    with pytest.raises(MagicTimeError, match=rf"a\.safetensors .*{message}"):
        open_weights(tmp_path / "a.safetensors")


def test_weights_that_were_zipped_again_are_not_read_as_noise(tmp_path):
    original, path = save(tmp_path / "original.ckpt", samples.spatial_tensors()), tmp_path / "a.ckpt"
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    with pytest.raises(MagicTimeError, match="is compressed"):
        open_weights(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(original, "download/original.ckpt")
    with pytest.raises(MagicTimeError, match="Unpack it"):
        open_weights(path)


@pytest.mark.parametrize(("dtype", "size"), [("U16", 8), ("F4", 2), ("F6_E2M3", 3), ("C64", 32)])
def test_numbers_of_an_unusual_type_give_a_message(tmp_path, dtype, size):
    header = json.dumps({"a": {"dtype": dtype, "shape": [4], "data_offsets": [0, size]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    with pytest.raises(MagicTimeError, match=r"a\.safetensors"):
        summarise(tmp_path / "a.safetensors", check=True)


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_without_plain_values_is_unusable():
    for tensor in torch.ones(0), torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.ones(2, device="meta"):
        assert first_unusable({"odd": tensor}) == "odd"


def test_files_past_the_limits_are_refused_before_they_are_read(tmp_path):
    sparse_file(tmp_path / "header.safetensors", 99 << 20, (90 << 20).to_bytes(8, "little") + b"{")
    with zipfile.ZipFile(tmp_path / "index.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", bytes(17 << 20))
    for name in "header.safetensors", "index.ckpt":
        with pytest.raises(MagicTimeError, match=rf"{name}.* the limit"), memory_cap(60):
            summarise(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory")
def test_a_sound_file_that_cannot_be_mapped_says_why(tmp_path):
    path = save(tmp_path / "large.ckpt", {"a": torch.zeros(20 << 20)})
    with pytest.raises(MagicTimeError, match="allocate memory"), memory_cap(60):
        open_weights(path)


def test_a_pickle_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "plain.ckpt").write_bytes(pickle.dumps(MakesAFolder()))
    for path in tmp_path / "plain.ckpt", save(tmp_path / "archive.ckpt", {"a": MakesAFolder()}):
        with pytest.raises(MagicTimeError, match="could run code"):
            open_weights(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_found_wherever_it_is(dtype, value):
    for index in 0, 17, 500, 1002:
        bad = torch.ones(1003)
        bad[index] = value
        assert first_unusable({"good": torch.ones(3).to(dtype), "bad": bad.to(dtype)}) == "bad"


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.booleans(), st.integers(0, 900), st.binary(min_size=1, max_size=2), st.booleans())
def test_a_damaged_file_reads_or_gives_a_message(tmp_path_factory, own, position, damage, cut):
    path = save(tmp_path_factory.mktemp("fuzzed") / "magic_adapter_s.ckpt", samples.spatial_tensors())
    content = (ADAPTER if own else path).read_bytes()
    path.write_bytes(content[:position] if cut else content[:position] + damage + content[position + len(damage) :])
    try:
        json.dumps(summarise(path), allow_nan=False)
        assert read_adapter(path, "spatial").layers and not cut
    except MagicTimeError as error:
        assert path.name in str(error)


def test_a_summary_says_what_is_known_and_what_is_not(tmp_path):
    assert summarise(samples.swift_folder(tmp_path / "t"))["scale"] == 0.5
    assert summarise(save(tmp_path / "s.ckpt", samples.spatial_tensors()))["scale"] is None
    motion = summarise(save(tmp_path / "m.safetensors", samples.motion_tensors(middle=True)))
    assert "v2" in motion["description"] and (motion["max_frames"], motion["contains_temporal"]) == (32, None)
    assert summarise(ADAPTER.with_name("model-1"))["card"]["objective"] == "velocity"
    assert summarise(tmp_path)["files"] == {"m.safetensors": motion["description"]}


def test_inspect_prints_text_or_json_and_checks_values_when_asked(magictime, tmp_path):
    assert re.search("is a spatial adapter.*spatial_adapter.*--adapters", magictime("inspect", ADAPTER).stdout, re.S)
    summary = json.loads(magictime("inspect", ADAPTER, "--json").stdout)
    assert (summary["kind"], summary["backbone"], summary["ranks"]) == ("spatial", "wan", [3])
    assert "does not exist" in magictime("inspect", tmp_path / "missing", ok=False).stderr
    with pytest.raises(MagicTimeError, match="not finite"):
        summarise(save(tmp_path / "a.safetensors", {"a": torch.tensor([torch.nan])}), check=True)


def test_summarising_safetensors_leaves_torch_unimported():
    script = (
        "import sys, pathlib, magictime_core.weights.stack, magictime_core.weights.summary as s;"
        "s.summarise(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, ADAPTER], cwd=ROOT).returncode == 0
