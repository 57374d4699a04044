"""The paper's metrics from files to scores. The standard architectures run here with random weights."""

import hashlib
import json
import pickle
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from magictime_core.errors import MagicTimeError
from magictime_core.evaluation import metrics, networks
from magictime_core.evaluation.features import cached_features
from magictime_core.evaluation.i3d import i3d
from magictime_core.evaluation.plan import Wanted
from magictime_core.evaluation.scores import score_changes
from magictime_core.evaluation.sets import find_sets
from magictime_core.video.clips import Clip
from magictime_core.video.read import read_frames
from magictime_core.video.write import write_video
from tests.evaluation.clips import growing, write_methods
from tests.harness.comfyui import unavailable
from tests.harness.limits import memory_cap, sparse_file

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    return write_methods(tmp_path_factory.mktemp("clips"), ["rose", "ice", "tower"])


@pytest.fixture(scope="module")
def tiny_clip(tmp_path_factory):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("models") / "tiny"
    CLIPModel(CLIPConfig(text_config=text, vision_config=small, projection_dim=16)).save_pretrained(folder)
    CLIPProcessor(CLIPImageProcessor(), CLIPTokenizer(vocab=vocabulary, merges=[])).save_pretrained(folder)
    return folder


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    """An empty cache of downloads, and addresses for them that are missing local files."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(networks, "INCEPTION_URL", (tmp_path / "inception.pth").as_uri())
    monkeypatch.setattr(networks, "I3D_URL", (tmp_path / "i3d.pt").as_uri())
    return tmp_path / "hub/checkpoints"


def measured(sets, reference, plan, cache):
    def track(items, label):
        return items

    report = score_changes(find_sets(sets), reference and find_sets([reference])[0], track)
    metrics.add_metrics(report, plan, [], "cpu", cache, track)
    return report


def test_a_real_stand_in_ranks_sets_and_never_takes_the_standard_name(methods, magictime, tmp_path):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        unavailable(f"facebook/dinov2-small cannot be had: {error}")
    for method in methods:
        shutil.copytree(method, tmp_path / method.name, ignore=shutil.ignore_patterns("tower.mp4"))
    options = "--reference", "magic", "--metrics", "fid", "--image-network", "facebook/dinov2-small", "--cache", "cache"
    printed = magictime("evaluate", "plain", "magic", *options, "--json", cwd=tmp_path).stdout
    report, name = json.loads(printed), "frame distance (dinov2-small)"
    plain, magic = (each["scores"][name] for each in report["sets"])
    assert plain["value"] > 10 and magic["value"] == pytest.approx(0, abs=1e-3)
    assert plain["samples"] == report["protocol"][name]["reference_clips"] == 2 and "FID" not in printed


def test_text_similarity_equals_the_models_own_logits(methods, tiny_clip, tmp_path):
    from transformers import CLIPModel, CLIPProcessor

    report = measured(methods, None, [Wanted("CLIPSIM", str(tiny_clip), True)], tmp_path)
    model, processor = CLIPModel.from_pretrained(tiny_clip), CLIPProcessor.from_pretrained(tiny_clip)
    frames = read_frames(Clip(methods[1] / "rose.mp4"), range(16), (224, 224))
    logits = model(**processor(text=["a rose"], images=list(frames), return_tensors="pt")).logits_per_image
    expected = (logits.mean() / model.logit_scale.exp()).item()
    assert report.sets[1].values["text similarity (tiny)"]["rose"] == pytest.approx(expected, abs=1e-5)
    assert "CLIPSIM" not in json.dumps(report.document()["sets"])


def test_a_network_that_loads_only_in_part_is_refused(tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip, tmp_path / "holed")
    tensors = load_file(tiny_clip / "model.safetensors")
    del tensors["text_projection.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MagicTimeError, match="no weights for text_projection"):
        networks.text_network(str(folder), CPU)
    with pytest.raises(MagicTimeError, match="Missing key"):
        networks.video_network(folder / "model.safetensors", CPU)


def test_features_are_cached_by_contents_and_weights(tmp_path):
    calls = []
    network = networks.Network("m", "m", "weights", 32, lambda frames: calls.append(1) or torch.ones(len(frames), 2))
    first, copy = Clip(tmp_path / "a.mp4"), Clip(tmp_path / "b.mp4")
    write_video(first.path, growing()[:5], 8)
    shutil.copy(first.path, copy.path)
    file = cached_features(network, first, tmp_path)
    assert cached_features(network, copy, tmp_path) == file and len(calls) == 1
    assert cached_features(replace(network, digest="others"), first, tmp_path) != file
    write_video(copy.path, growing(1), 8)
    assert cached_features(network, copy, tmp_path) != file
    file.write_bytes(file.read_bytes()[:-9])
    assert np.load(cached_features(network, first, tmp_path)).shape == (16, 2) and len(calls) == 4


def test_i3d_is_fvd_only_with_the_published_file(checkpoints, tmp_path, monkeypatch):
    torch.manual_seed(0)
    tensors = {key: value * (2.5 if value.ndim == 5 else 1) for key, value in i3d().state_dict().items()}
    save_file(tensors, tmp_path / "mine.safetensors")
    assert networks.video_network(tmp_path / "mine.safetensors", CPU).metric == "video distance (mine.safetensors)"

    old_style = {key: value for key, value in tensors.items() if "num_batches" not in key}
    torch.save(old_style, tmp_path / "i3d.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(MagicTimeError, match="not the published I3D"):
        networks.video_network(None, CPU)
    git_hash = subprocess.check_output(["git", "hash-object", "--no-filters", tmp_path / "i3d.pt"], text=True)
    monkeypatch.setattr(networks, "I3D_GIT_HASH", git_hash.strip())
    network = networks.video_network(None, CPU)
    with torch.inference_mode():
        assert network.metric == "FVD" and network.embed(growing(size=224)).shape == (1, 400)


def test_inception_is_fid_only_with_the_published_file(checkpoints, tmp_path, monkeypatch):
    inception = pytest.importorskip("torch_fidelity").FeatureExtractorInceptionV3
    with monkeypatch.context() as unloaded:
        unloaded.setattr(inception, "load_state_dict", lambda self, tensors: None)
        torch.save({}, tmp_path / "nothing.pth")
        theirs = inception("inception", ["2048"], tmp_path / "nothing.pth")
    torch.save(theirs.state_dict(), tmp_path / "inception.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(MagicTimeError, match="not the published Inception"):
        networks.image_network(None, CPU)
    monkeypatch.setattr(
        networks, "INCEPTION_SHA256", hashlib.sha256((tmp_path / "inception.pth").read_bytes()).hexdigest()
    )
    network, frames = networks.image_network(None, CPU), growing(size=299)[::15]
    assert network.metric == "FID"
    assert torch.equal(network.embed(frames), theirs(torch.from_numpy(frames).permute(0, 3, 1, 2))[0])


def test_a_file_too_large_to_be_an_i3d_is_refused_unread(tmp_path):
    with pytest.raises(MagicTimeError, match="too large"), memory_cap(100):
        networks.video_network(sparse_file(tmp_path / "huge.pt", 257 << 20), CPU)


def test_weights_that_would_run_code_do_not(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Trap()}, tmp_path / "archive.pt")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(Trap()))
    for name in "archive.pt", "plain.pt":
        with pytest.raises(MagicTimeError, match="could run code"):
            networks.video_network(tmp_path / name, CPU)
    assert not (tmp_path / "ran").exists()


def test_a_network_that_cannot_be_had_is_skipped_unless_asked_for_by_name(methods, checkpoints, tmp_path):
    report = measured(methods[:1], methods[1], [Wanted("FVD", None, False)], tmp_path)
    assert "Cannot download" in report.skipped["FVD"] and set(report.sets[0].scores) == {
        "score",
        "amplitude",
        "coherence",
    }
    with pytest.raises(MagicTimeError, match="Cannot download"):
        measured(methods[:1], methods[1], [Wanted("FVD", None, True)], tmp_path)
    assert not list(checkpoints.iterdir())
