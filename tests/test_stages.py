"""Reading the stages of a prompt, and blending their embeddings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.diffusion.stages import blend, read_stages, stack_stages
from magictime_core.errors import MagicTimeError


@pytest.mark.parametrize(
    "prompt",
    [
        "a bud, half open, in full bloom",
        "Time-lapse: a (red:1.2) rose [blooms], 50% open @ dawn; {a|b} <lora:x:1> embedding:y",
        "a rose (bud -> bloom:1.3), [seed → sprout]",
        "a well-lit rose > a tulip\nsecond line @50%",
    ],
)
def test_an_ordinary_prompt_has_no_stages(prompt):
    assert read_stages(prompt, "tags") == ()


@pytest.mark.parametrize(
    ("prompt", "wanted"),
    [
        ("bud -> open, red->bloom", [("bud", 0), ("open, red", 0.5), ("bloom", 1)]),
        ("bud @20%\n→ open @ 40,0 %\n--> wide → bloom", [("bud", 0.2), ("open", 0.4), ("wide", 0.7), ("bloom", 1)]),
        ("4k: a rose: (bud: 1.2) -> bloom @50%.", [("4k: a rose, (bud: 1.2)", 0), ("4k: a rose, bloom", 0.5)]),
        ("sad :( -> happy @ noon", [("sad :(", 0), ("happy @ noon", 1)]),
    ],
)
def test_stages_and_their_points(prompt, wanted):
    assert read_stages(prompt) == tuple((text, pytest.approx(point)) for text, point in wanted)


def test_every_stage_gets_the_tags_once():
    assert [stage.text for stage in read_stages("tags, bud -> bloom", "tags")] == ["tags, bud", "tags, bloom"]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("bud ->", "empty"),
        ("rose: -> bloom", "empty"),
        ("bud -> bloom @0.5", "@0% to @100%"),
        ("bud -> bloom @120%", "@0% to @100%"),
        ("bud @60% -> open @30% -> bloom", "60%, 30%, 100%"),
        ("bud" + " -> bloom" * 32, "32 stages"),
    ],
)
def test_a_mistake_is_named(prompt, cause):
    with pytest.raises(MagicTimeError, match=cause):
        read_stages(prompt)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"()[]@%:.,- \n→é5", "->", "bud", " @30%", "100"]), max_size=14).map("".join))
def test_any_text_gives_stages_in_order_or_a_message(prompt):
    try:
        stages = read_stages(prompt)
    except MagicTimeError:
        return
    points = [stage.point for stage in stages]
    assert points == sorted(set(points)) and all(stage.text and 0 <= stage.point <= 1 for stage in stages)


def test_frames_mix_their_neighbouring_stages_and_hold_beyond_them():
    embeddings = torch.tensor([0.0, 10, 4]).view(3, 1, 1)
    assert blend(embeddings, [0.125, 0.375, 0.75], 9).flatten().tolist() == pytest.approx([0, 0, 5, 10, 8, 6, 4, 4, 4])


def test_a_short_stage_beside_a_long_one_loses_no_token():
    short, long = torch.arange(2.0).view(1, 2, 1), torch.arange(4.0).view(1, 4, 1)
    assert stack_stages([short, long])[..., 0].tolist() == [[0, 1, 0, 1], [0, 1, 2, 3]]
