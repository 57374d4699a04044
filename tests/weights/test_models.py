import json
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from magictime_core.errors import MagicTimeError
from magictime_core.weights.card import Defaults, ModelCard
from magictime_core.weights.checkpoint import read_checkpoint
from magictime_core.weights.models import card_of, locate, read_card, write_card
from magictime_core.weights.motion_files import write_motion_module
from tests.weights.samples import SMALL, UNET, checkpoint_tensors, motion_tensors, save, swift_folder

CARD = ModelCard(SMALL, Defaults(width=96, height=64, cfg=2.0, negative=""), "velocity", 0.5, 3.0)
TEXT = "cond_stage_model.transformer."
TABLE = "embeddings.token_embedding"


@pytest.mark.parametrize("name", ["a.safetensors", "a.ckpt"])
def test_each_part_of_a_checkpoint_comes_alone_without_prefix_or_leftovers(tmp_path, name):
    leftovers = ["model_ema.decay", "first_stage_model.loss.logvar", f"{TEXT}text_model.embeddings.position_ids"]
    path = save(tmp_path / name, checkpoint_tensors() | {key: torch.tensor(torch.nan) for key in leftovers})
    assert [list(read_checkpoint(path, part)) for part in ("denoiser", "vae", "text_encoder")] == [
        ["input_blocks.0.0.weight"],
        ["decoder.conv_in.weight"],
        [f"text_model.{TABLE}.weight"],
    ]


def test_a_lightning_checkpoint_opens_without_lightning(tmp_path, monkeypatch):
    module = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": module})
    with monkeypatch.context() as patch:
        for name in "pytorch_lightning", module:
            patch.setitem(sys.modules, name, SimpleNamespace(ModelCheckpoint=callback, __spec__=None))
        save(tmp_path / "a.ckpt", {"state_dict": checkpoint_tensors(), "callbacks": {callback: {}}})
    assert list(read_checkpoint(tmp_path / "a.ckpt", "vae")) == ["decoder.conv_in.weight"]


@pytest.mark.parametrize("core", [b"numpy._core", b"numpy.core"], ids=["numpy 2", "numpy 1"])
def test_numpy_values_beside_the_weights_are_passed_over(tmp_path, core):
    logged = {"best": np.float64(0.1), "step": np.int64(7), "losses": np.ones(3, np.float32), "odd": np.array([{}])}
    with (
        zipfile.ZipFile(save(tmp_path / "new.ckpt", {"state_dict": checkpoint_tensors(), **logged})) as source,
        zipfile.ZipFile(tmp_path / "a.ckpt", "w") as archive,
    ):
        for name in source.namelist():
            archive.writestr(name, re.sub(rb"numpy\._?core", core, source.read(name)))
    with torch.serialization.safe_globals([np.ndarray]):  # as another node pack might
        assert read_checkpoint(tmp_path / "a.ckpt", "vae")["decoder.conv_in.weight"].eq(1).all()
        assert np.ndarray in torch.serialization.get_safe_globals()


def test_old_text_encoder_names_and_a_factored_token_table(tmp_path):
    left, right = torch.arange(16.0).view(8, 2), torch.arange(64.0).view(2, 32)
    unet = {f"{UNET}input_blocks.0.0.weight": torch.ones(32, 4, 3, 3)}
    path = save(tmp_path / "a.safetensors", unet | {f"{TEXT}{TABLE}.left": left, f"{TEXT}{TABLE}.right": right})
    torch.testing.assert_close(read_checkpoint(path, "text_encoder"), {f"text_model.{TABLE}.weight": left @ right})
    with pytest.raises(MagicTimeError, match="has no VAE"):
        read_checkpoint(path, "vae")


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        (f"{UNET}label_emb.0.0.weight", [1], "SDXL"),
        ("cond_stage_model.model.ln_final.weight", [1], "SD2"),
        (f"{UNET}input_blocks.0.0.weight", [32, 9, 3, 3], "inpainting"),
        (f"{UNET}input_blocks.0.0.weight", [32, 8, 3, 3], "image-editing"),
        ("v_pred", [0], "v-prediction"),
    ],
)
def test_other_checkpoints_are_refused_by_name(tmp_path, key, shape, message):
    with pytest.raises(MagicTimeError, match=message):
        read_checkpoint(save(tmp_path / "a.safetensors", checkpoint_tensors() | {key: torch.ones(shape)}), "vae")


def test_a_card_reads_back(tmp_path):
    write_card(tmp_path, CARD)
    assert card_of(str(tmp_path)) == CARD == read_card(Path(__file__).parents[1] / "fixtures/formats/model-1")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Update MagicTime"),
        ({"latent_scale": 0.5}, "must give objective"),
        ({"objective": "flow"}, "objective"),
        ({"defaults": {"step": 3}}, "no setting called step"),
        ({"defaults": {"steps": "many"}}, r"defaults\.steps"),
        ({"latent_scale": float("nan")}, "latent_scale must be positive"),
        ({"architecture": {"widths": []}}, "widths must be positive"),
        ({"architecture": {"widths": [7]}}, "multiples of 32"),
        ({"architecture": {"heads": 7}}, "heads must divide"),
    ],
)
def test_a_faulty_card_names_its_setting(tmp_path, change, message):
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 1, **change}))
    with pytest.raises(MagicTimeError, match=message):
        read_card(tmp_path)


def test_a_motion_module_of_another_objective_is_refused(tmp_path):
    write_card(tmp_path, CARD)
    write_motion_module(tmp_path / "a.safetensors", motion_tensors(SMALL), "noise")
    with pytest.raises(MagicTimeError, match=r"predicts noise, but .* predicts velocity"):
        locate(str(tmp_path), motion_module=tmp_path / "a.safetensors")


def test_a_folder_is_a_model(tmp_path):
    write_card(tmp_path, CARD)
    checkpoint = save(tmp_path / "checkpoint.safetensors", checkpoint_tensors())
    with pytest.raises(MagicTimeError, match=r"no motion_module\.safetensors"):
        locate(str(tmp_path))
    motion = save(tmp_path / "motion_module.safetensors", motion_tensors(SMALL))
    swift_folder(tmp_path / "t")
    files = locate(str(tmp_path))
    assert (files.card, files.checkpoint, files.motion_module) == (CARD, checkpoint, motion)
    assert list(files.adapters) == ["temporal"]
    with pytest.raises(MagicTimeError, match="no other model"):
        locate(str(tmp_path), "ToonYou")
    with pytest.raises(MagicTimeError, match="belongs in --checkpoint"):
        locate(str(checkpoint))
    with pytest.raises(MagicTimeError, match="no model called"):
        locate(str(tmp_path / "missing"))
