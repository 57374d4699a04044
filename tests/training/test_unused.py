import pytest
import torch

from magictime_core.weights.adapter import Adapter, LoRA
from training.config import PRESETS, load_config, parse_assignments
from training.footage import Clip
from training.unused import unused_in_stage, unused_with_clips, warn_of_launcher_options, warn_of_unused

SIX = [Clip(f"{number}.mp4", "a bud opens", 30, (64, 64)) for number in range(6)]


@pytest.fixture
def warnings(caplog):
    def given(assignments, reasons=lambda config: unused_with_clips(config, SIX)):
        config = load_config(None, {"data": "clips"} | parse_assignments(assignments.split()))
        caplog.clear()
        warn_of_unused(config, reasons(config))
        return caplog.messages

    return given


@pytest.mark.parametrize(
    ("assignments", "reason"),
    [
        ("evaluate_every=10 held_out=0", "held_out is 0"),
        ("held_out=0.1", "none of the 6 clips, so unused frames are tested instead. Set held_out to 0.17 or more"),
        ("held_out=0.2 evaluate_every=0", "never tested"),
        ("preview_prompts=ice preview_every=0", "preview_every is 0"),
        ("split=0.3", "separate layers"),
        ("fsdp=true", "one process"),
        ("caption=ice", "a caption of its own"),
        ("cascade=paper data=null", "built in"),
        ("windows=2 frame_choice=uniform", "uniform"),
        ("frame_choice=window stages=spatial", "stills"),
        ("keyframes=3 joint=true", "stills"),
        ("text.rank=4 stages=spatial", "not among the stages"),
        ("text.steps=7 stages=spatial", "not among the stages"),
        ("spatial.learning_rate=0.1 joint=true", "under temporal"),
        ("temporal.ordinary_share=0.5", "all time-lapses"),
        ("temporal.micro_batch=16", "only 2 samples"),
    ],
)
def test_a_setting_without_effect_says_why(warnings, assignments, reason):
    (said,) = warnings(assignments)
    assert said.startswith(f"{assignments.partition('=')[0]} has no effect") and reason in said


@pytest.mark.parametrize(
    "assignments",
    [
        *(f"preset={path.stem}" for path in PRESETS.glob("*.yaml")),
        "evaluate_every=10 held_out=0.17",
        "stages=temporal spatial.steps=5 temporal.steps=5 text.steps=5",
        "joint=true spatial.rank=4 spatial.form=output",
        "model=wan2.1-1.3b split=0.3",
    ],
)
def test_presets_and_settings_that_work_say_nothing(warnings, assignments):
    assert warnings(assignments) == []


@pytest.mark.parametrize(
    ("assignment", "tags"),
    [
        ("spatial.rank=4", ""),
        ("spatial.form=output", ""),
        ("spatial.tagged=false", "a"),
        ("spatial.untagged_share=1", ""),
    ],
)
def test_settings_that_the_adapters_in_use_overrule(warnings, assignment, tags):
    start = {"spatial": Adapter("spatial", {"layer": LoRA(torch.ones(2, 3), torch.ones(3, 2))})}
    (said,) = warnings(assignment, lambda config: unused_in_stage(config, ["spatial"], start, tags))
    assert said.startswith(f"{assignment.partition('=')[0]} has no effect")


def test_the_launchers_own_precision_has_no_effect(monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    warn_of_launcher_options()
    assert caplog.messages == ["accelerate's --mixed_precision has no effect: set precision."]
