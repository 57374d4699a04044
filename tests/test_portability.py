"""What differs on Windows or with an old torch, brought about on any system."""

import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from torch.torch_version import TorchVersion

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import atomic
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.container import open_weights
from magictime_core.weights.models import card_of, locate


def test_a_folder_takes_the_place_of_an_empty_one(tmp_path, monkeypatch):
    def replace(source, target):
        if target.is_dir():
            raise PermissionError(13, "Access is denied", str(source))
        source.rename(target)

    monkeypatch.setattr(Path, "replace", replace)
    (tmp_path / "out").mkdir()
    with atomic(tmp_path / "out") as scratch:
        (scratch / "made").mkdir(parents=True)
    assert (tmp_path / "out/made").is_dir()


def test_any_name_can_be_printed_to_a_pipe_with_a_legacy_encoding(tmp_path, magictime):
    adapter = shutil.copy(locate("mini").adapters["text"], tmp_path / "花.safetensors")
    assert "花" in magictime("inspect", adapter, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="This system does not list mapped files")
def test_a_loaded_adapter_does_not_hold_its_file(tmp_path):
    """Windows cannot replace a mapped file, so training again would fail while ComfyUI has the old adapter."""
    path = shutil.copy(locate("mini").adapters["text"], tmp_path / "held.safetensors")
    adapter = read_adapter(path, "text", card_of("mini").architecture)
    assert adapter.layers and not [each for each in psutil.Process().memory_maps() if path.name in each.path]


def test_a_torch_that_cannot_open_pickles_safely_opens_none(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(1)}, tmp_path / "plain.ckpt")
    assert open_weights(tmp_path / "plain.ckpt").shapes
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cu124"))
    with pytest.raises(MagicTimeError, match=r"plain\.ckpt could run code in torch 2\.5\.1"):
        open_weights(tmp_path / "plain.ckpt")
