"""Retraining and the ablations, at the smallest size that still runs every step of them."""

import pytest
from PIL import Image
from typer.testing import CliRunner

from magictime_core import Pipeline
from magictime_core.diffusion.prompts import TAGS
from magictime_core.errors import MagicTimeError
from magictime_core.util.ownership import is_sealed
from magictime_core.weights.models import MINI, read_card
from magictime_core.weights.recognise import find_adapters
from training.mini import ablations, cli
from training.mini.ablations import VARIANTS, Study, film_strips, section
from training.mini.footage import built_in_footage
from training.mini.scenes import SIZE


@pytest.fixture(autouse=True)
def little_footage(monkeypatch):
    for module in ablations, cli:
        monkeypatch.setattr(module, "built_in_footage", lambda *_, **__: built_in_footage(2))


@pytest.mark.slow
def test_one_command_makes_a_model_like_the_bundled_one(tmp_path):
    arguments = ["train", "--out", str(tmp_path), "--steps", "1", "--batch", "2"]
    assert CliRunner().invoke(cli.app, arguments, catch_exceptions=False).exit_code == 0
    made = tmp_path / "mini"
    assert read_card(made) == read_card(MINI)
    assert {path.name: path.stat().st_size for path in made.iterdir()} == pytest.approx(
        {path.name: path.stat().st_size for path in MINI.glob("*.*") if path.suffix != ".py"}, rel=0.01
    )
    assert Pipeline.from_pretrained(str(made)).tags == TAGS
    with pytest.raises(MagicTimeError, match="already exists"):
        CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    made.rename(tmp_path / "trial")
    with pytest.raises(MagicTimeError, match="other --steps"):
        CliRunner().invoke(cli.app, arguments[:3], catch_exceptions=False)


def test_the_ablations_replace_only_their_own_results(tmp_path):
    ablations.write_sealed_picture(tmp_path / "strips.png", Image.new("RGB", (4, 4), "red"))
    assert is_sealed(tmp_path / "strips.png") and Image.open(tmp_path / "strips.png").getpixel((0, 0)) == (255, 0, 0)
    (tmp_path / "results.md").write_text("mine")
    with pytest.raises(MagicTimeError, match="never replaced"):
        Study(tmp_path).run(1, print)


def test_every_variant_differs_and_those_with_all_three_adapters_train_as_long(tmp_path):
    study = Study(tmp_path)

    def stages(name):
        config, parent = study.config(name), VARIANTS[name][0]
        own = [(kinds, config.stage(kinds[-1]), config.frame_choice, config.captions) for kinds in config.groups()]
        return (*(stages(parent) if parent else ()), *own)

    assert len(set(map(stages, VARIANTS))) == len(VARIANTS)
    whole = [run for run in map(stages, VARIANTS) if sum(len(kinds) for kinds, *_ in run) == 3]
    assert len(whole) == 7
    assert len({sum(stage.steps for kinds, stage, *_ in run if kinds != ("spatial",)) for run in whole}) == 1


@pytest.mark.slow
def test_a_variant_builds_on_shared_stages_and_is_reported(tmp_path):
    study = Study(tmp_path, clips=1, length=0)
    tagged, untagged = study.variant("no T")
    shared, own = (find_adapters(study.folder(name)) for name in ("S alone", "no T"))
    assert (set(shared), set(own)) == ({"spatial"}, {"spatial", "text"})
    assert f"| no T | {tagged[0].verdict.change:.2f} |" in section("Time-lapses", {"no T": tagged}, ["change"])
    assert film_strips({"no T": (tagged, untagged)}).height == SIZE
