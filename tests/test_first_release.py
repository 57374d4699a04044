"""Files that release 0.1.0 wrote give what they gave then."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from magictime_core.cli import app
from magictime_core.dataset.manifest import read_manifest
from magictime_core.errors import MagicTimeError
from magictime_core.weights.models import FIRST_MINI, own_adapters
from magictime_core.weights.stack import Source, choose_adapters
from tests.test_records import frames_at
from training.cli import app as trainer

STORED = Path(__file__).parent / "fixtures/formats/release-0.1"
SETTINGS = "checkpoint_every=1 spatial.batch=2 temporal.batch=1 text.batch=1 preview_every=0 evaluate_every=0 frames=4"
RUNS = {
    "single": ("--data data --start-from mini --stages text", "width=64 height=64"),
    "builtin": ("", "spatial.rank=1 temporal.rank=1 text.rank=1"),
}
SMALL = "--frames 4 --size 64 --steps 2"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def run(line, command=app):
    result = CliRunner().invoke(command, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_ends_with_the_weights_that_it_would_have_had(name):
    options, own = RUNS[name]
    assignments = " ".join(f"--set {each}" for each in f"{SETTINGS} {own}".split())
    run(f"{options} --out {name}-half --steps 2 {assignments}", trainer)
    expected = {path.name: load_file(path) for path in Path(name).glob("*.safetensors")}
    assert expected
    torch.testing.assert_close(
        {file: load_file(f"{name}-half/{file}") for file in expected}, expected, rtol=0, atol=2e-5
    )


@pytest.mark.parametrize("name", ["ends", "chapters", "single"])
def test_a_clip_is_made_again(name):
    """The last has the name of its adapters' folder, and those go with the adapters that mini had then."""
    run(f"generate --from clips/{name} --out again")
    assert np.abs(frames_at(Path("again")).astype(int) - frames_at(Path("clips", name))).max() <= 1


def test_a_clip_of_mini_takes_the_adapters_of_a_model_that_is_named():
    (clip,) = json.loads(run("generate --from clips/chapters --model mini --steps 1 --out again --json"))["clips"]
    assert "adapters" not in clip


def test_a_list_is_resumed_with_the_adapters_that_began_it():
    Path("list/rose.mp4").unlink()
    command = f"generate --prompts prompts.csv --model mini {SMALL} --out list --resume --json"
    with pytest.raises(MagicTimeError, match=r"mini has new adapters.*--adapters .*first"):
        run(command)
    (clip,) = json.loads(run(f"{command} --adapters {shlex.quote(FIRST_MINI)}"))["clips"]
    assert Path(clip["path"]).name == "rose.mp4"


def test_adapters_keep_their_companions_beside_other_adapters():
    applied = choose_adapters("mini", [Source(Path("builtin/text_adapter.safetensors")), Source(Path("single"))])
    assert [each.path for each in applied[:2]] == list(own_adapters(FIRST_MINI, ["spatial", "temporal"]).values())


def test_the_loader_gives_adapters_their_companions_too(host):
    from tests.harness.workflows import Mini

    folder, mini = host.models / "magictime/first release", Mini(host)
    shutil.copytree(FIRST_MINI, folder, dirs_exist_ok=True)
    shutil.copy("single/text_adapter.safetensors", folder)
    named = {f"{kind}_adapter": str(Path(folder.name, path.name)) for kind, path in own_adapters(FIRST_MINI).items()}
    auto, same, todays = (
        mini.latents(mini.adapted(**named | others)[0])
        for others in (dict.fromkeys(["spatial_adapter", "temporal_adapter"], "auto"), {}, {"spatial_adapter": "mini"})
    )
    assert torch.equal(auto, same) and not torch.equal(auto, todays)


def test_a_dataset_keeps_its_edits():
    run("dataset build footage --out data --captions titles --workers 1")
    assert [(each.caption, each.clip.start) for each in read_manifest(Path("data")).clips] == [
        ("a blue block of ice melts, slowly", 0),
        ("red flower", 2),
        ("yellow tower", 0),
    ]


def test_a_study_is_counted():
    printed = run("study tally study")
    assert printed.count("50%") == 8 and "Set aside" not in printed
