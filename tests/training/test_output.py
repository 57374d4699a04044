"""The output folder: whose files are whose, what may be shared, and what counts as the same run."""

import json
import logging
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from magictime_core.errors import MagicTimeError
from magictime_core.util import files
from tests.training.fixtures import weights_in
from training import loop
from training.config import Config
from training.model_card import card_text
from training.record import VERSION_1_SETTINGS, Record, adapter_path

pytestmark = pytest.mark.slow
SHORT = {"stages": ["spatial"], "steps": 1}
OLD_DEFAULTS = {key: value for key, value in VERSION_1_SETTINGS.items() if key in Config.model_fields}


def put(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"value": torch.ones(1)}, path) if path.suffix == ".safetensors" else path.write_text(content)
    return path


def contents(paths):
    return [path.read_bytes() for path in paths]


def save_again(path, factor=1, **changes):
    with safe_open(path, "pt") as file:
        metadata = {key: value for key, value in (file.metadata() | changes).items() if value is not None}
    save_file({name: tensor * factor for name, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "names",
    [["training.json", "checkpoints/last.safetensors", "logs/a.log"], ["README.md"], ["text_adapter.safetensors"]],
)
def test_another_tools_folder_is_refused_and_overwrite_is_not_advised(run, tmp_path, names, overwrite):
    theirs = [put(tmp_path / "out" / name, '{"epochs": 3}') for name in names]
    before = contents(theirs)
    with pytest.raises(MagicTimeError, match="Choose another --out") as error:
        run(overwrite=overwrite, **SHORT)
    assert "--overwrite" not in str(error.value) and contents(theirs) == before


def test_starting_again_removes_our_files_alone(run, tmp_path):
    out = tmp_path / "out"
    theirs = [put(out / "cache" / name) for name in ("latents/x.safetensors", f"text/{'a' * 32}.safetensors")]
    run(cache=None, tracker="tensorboard", preview_every=1, **SHORT)
    ours = [*out.glob("logs/*"), *out.glob("previews/*"), adapter_path(out, "spatial")]
    names = "checkpoints/best.safetensors", "logs/events.out.tfevents.1", "previews/spatial-000002-1.gif"
    theirs += [put(out / name) for name in names]
    before = contents(theirs)
    run(overwrite=True, cache=None, stages=["temporal"], steps=1)
    assert len(ours) == 4 and not any(path.exists() for path in ours)
    assert contents(theirs) == before and "| spatial |" not in (out / "README.md").read_text(encoding="utf-8")


def test_edits_are_kept(run, tmp_path, caplog):
    out = run(**SHORT).out
    card, record, adapter = out / "README.md", out / "training.json", adapter_path(out, "spatial")
    card.write_bytes(card.read_bytes() + b"Thanks to my tulips.")
    kept = card.read_bytes()
    run(overwrite=True, **SHORT)
    save_again(adapter, 0.5)
    halved = adapter.read_bytes()
    with pytest.raises(MagicTimeError, match=r"spatial_adapter.*never replaced"):
        run(overwrite=True, **SHORT)
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"note": "my best"}))
    caplog.set_level(logging.INFO, "training")
    assert run(stages=["spatial", "text"], steps=1).trained() == ["spatial", "text"]
    with pytest.raises(MagicTimeError, match=r"training\.json.*never replaced"):
        run(overwrite=True, **SHORT)
    assert contents([card, adapter]) == [kept, halved] and json.loads(record.read_bytes())["note"] == "my best"
    assert "README.md has been edited" in caplog.text


def test_only_a_killed_runs_scratch_files_are_cleared(run, tmp_path):
    out = run(**SHORT).out
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        killed = put(out / f"checkpoints/.partial-{'0' * 12}-{files.MACHINE}-{ended.pid}.safetensors")
    other = put(out / ".partial-download")
    files.clear_abandoned.cache_clear()  # as in a new process
    run(**SHORT)
    assert other.exists() and not killed.exists()


def test_no_file_holds_a_path_and_a_run_can_move(run, narrow, unbroken, tmp_path):
    def sources(home):
        checkpoint = str(home / "mine.safetensors")
        return {"model": home / "model", "checkpoint": checkpoint, "start_from": str(home / "first"), **SHORT}

    home = tmp_path / "alice"
    shutil.copytree(narrow, home / "model")
    shutil.copytree(unbroken, home / "first")
    shutil.copy(narrow / "checkpoint.safetensors", home / "mine.safetensors")
    out = run(cache=None, preview_every=1, **sources(home)).out
    written = b"".join(contents(filter(lambda path: path.is_file(), out.rglob("*"))))
    assert b"mine.safetensors" in written and b"alice" not in written and tmp_path.name.encode() not in written
    home = home.rename(tmp_path / "bob")
    assert run(**sources(home)).trained() == ["spatial"]
    save_again(home / "mine.safetensors", 2)
    with pytest.raises(MagicTimeError, match=r"checkpoint mine\.safetensors has other weights"):
        run(**sources(home))


@pytest.mark.parametrize("edited", ["0,10,8 8 32 32", "5,15,0 0 32 32"])
def test_another_range_or_crop_is_refused_by_name(run, clips, tmp_path, edited):
    table = shutil.copytree(clips, tmp_path / "set") / "clips.csv"
    rows = "file,caption,start_frame,stop_frame,crop\ntwo.mp4,a bar,0,10,\none.mp4,a bar,{}\n"
    table.write_text(rows.format("0,10,0 0 32 32"))
    run(data=table, **SHORT)
    table.write_text(rows.format(edited))
    with pytest.raises(MagicTimeError, match=r"range, crop or pictures of one[^,]* are new"):
        run(data=table, **SHORT)


def test_a_run_of_version_1_resumes_to_the_same_weights(run, narrow, tmp_path, monkeypatch):
    def save_and_stop(path, *arguments):
        save(path, *arguments)
        if path.stem == "temporal":
            raise KeyboardInterrupt

    save, out = loop.save_checkpoint, tmp_path / "out"
    shared = {"stages": ["spatial", "temporal"], "steps": 2, "checkpoint_every": 1}
    shared |= {key: OLD_DEFAULTS[key] for key in ("held_out", "mirror")}  # which the quick settings would name
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "save_checkpoint", save_and_stop)
        run(**shared | OLD_DEFAULTS)
    stages = Record.read(out).stages
    for stage in stages.values():
        new = [key for key in stage["settings"] if key in ("clips", "clean", "mirror", "vae") or key.endswith("_hash")]
        stage["settings"] = {key: value for key, value in stage["settings"].items() if key not in new}
        stage["settings"]["model"] = str(narrow)
    (out / "training.json").write_text(json.dumps({"format_version": 1, "stages": stages}))
    captions = re.findall(r"^    (a .*)", (out / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    (out / "README.md").write_bytes(card_text(Record.read(out), captions).encode())
    for path in out.rglob("*.safetensors"):
        save_again(path, seal=None, base=json.dumps({"model": str(narrow), "adapters": "none"}))

    run(**shared)
    unbroken = run(out=tmp_path / "unbroken", **shared | OLD_DEFAULTS).out
    torch.testing.assert_close(weights_in(out), weights_in(unbroken), rtol=0, atol=0)
    assert "| temporal |" in (out / "README.md").read_text(encoding="utf-8")
    assert narrow.parent.name.encode() not in b"".join(contents([out / "training.json", *out.glob("*.safetensors")]))
    assert run(**shared).trained() == ["spatial", "temporal"]
    assert run(overwrite=True, **SHORT).trained() == ["spatial"]
