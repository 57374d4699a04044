"""A model's folder in models/magictime."""

import shutil

import pytest
import torch

from magictime_core.errors import MagicTimeError
from magictime_core.weights.models import MINI
from tests.harness.workflows import NO_FILES

NAME = "shelf/mine/model.json"


@pytest.fixture
def folder(host):
    yield shutil.copytree(MINI, (host.models / "magictime" / NAME).parent)
    shutil.rmtree(host.models / "magictime/shelf")


def test_auto_means_the_folders_own_files(mini, folder):
    from magictime_core.comfyui.models import spec_of

    (folder / "spatial_adapter.safetensors").unlink()
    base, clip, _ = mini.host.call("MagicModelLoader", name=NAME)
    model, _ = mini.host.call("MagicAdapterLoader", model=base, clip=clip)
    assert spec_of(model).name == "mine"
    assert torch.equal(mini.latents(model), mini.latents(mini.adapted(spatial_adapter="none")[0]))
    with pytest.raises(MagicTimeError, match=r"is release, but this model is mine\. Choose auto"):
        mini.adapted(base, clip, **NO_FILES | {"motion_module": "release"})

    (folder / "motion_module.safetensors").unlink()
    with pytest.raises(MagicTimeError, match="mine is not a whole model"):
        mini.host.call("MagicAdapterLoader", model=base, clip=clip)


def test_it_is_listed_and_loads_again_once_a_file_is_replaced(folder):
    import nodes

    node = nodes.NODE_CLASS_MAPPINGS["MagicModelLoader"]
    assert NAME in node.INPUT_TYPES()["required"]["name"][1]["options"]
    before = node.fingerprint_inputs(NAME)
    (folder / "checkpoint.safetensors").write_bytes(b"other")
    assert node.fingerprint_inputs(NAME) != before
