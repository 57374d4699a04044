"""Whatever is typed or recorded gives a sound value or a `MagicTimeError`, and nothing else."""

from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.diffusion.curves import parse_curve, parse_moments
from magictime_core.diffusion.prompts import escaped, weighted_segments
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline import records
from magictime_core.pipeline.options import OPTIONS, Request, divided, keyframes_of
from magictime_core.pipeline.prompt_lists import read_prompts
from magictime_core.util.tables import write_table
from magictime_core.video.reel import Reel
from magictime_core.weights.sources import parse_source

SEEDED = settings(max_examples=100, derandomize=True, deadline=None, database=None)
PIECES = [*"01@%.,;:|/\\()- \n\0²٣a", "->", "→", "0.5", "100", "@50%", "1e999", "nan", "loop", "a.jpg", "~", "9" * 400]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
STAGES = st.builds("{}{}".format, st.sampled_from([0, 0.3, "0,7", 1]), st.sampled_from(["", "", "@0%", "@9%", "@100%"]))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["keyframe", "model"]), inner),
    max_leaves=3,
)


@SEEDED
@given(TEXTS | st.lists(STAGES, min_size=1, max_size=4).map(" -> ".join))
def test_a_curve_stays_within_its_clip(text):
    with suppress(MagicTimeError):
        places = Reel(np.zeros((3, 2, 2, 3), np.uint8), (2, 2), {1: 0.3}).places(parse_curve(text).film(40))
        assert len(places) == 40 and 0 <= places.min() <= places.max() <= 2


@SEEDED
@given(TEXTS, st.integers(1, 3))
def test_moments_give_one_for_each_keyframe(text, count):
    with suppress(MagicTimeError):
        moments = parse_moments(text, count)
        assert len(moments) == count and all(each is None or 0 <= each <= 1 for each in moments)


@pytest.mark.parametrize("text", ["0, 0.5, 1", "-10% 50% 100%"])
def test_moments_that_are_no_percentages_are_refused(text):
    with pytest.raises(MagicTimeError, match="percentage"):
        parse_moments(text, 3)


@pytest.mark.parametrize("text", ["0 0.5 100", "0% -> 0.5% -> 100%", "@0%; @0.5%; @100%"])
def test_moments_may_be_written_in_several_ways(text):
    assert parse_moments(text, 3) == [0, 0.005, 1]


@SEEDED
@given(st.lists(TEXTS, max_size=3))
def test_keyframes_all_come_in_order(texts):
    with suppress(MagicTimeError):
        moments = [each.moment for each in keyframes_of(Request(keyframe=texts))]
        assert len(moments) == len(texts) and all(0 <= earlier < later <= 1 for earlier, later in pairwise(moments))


@pytest.mark.parametrize("name", ["~bud.jpg", "b" * 400])
def test_an_odd_name_is_only_a_name(tmp_path, name):
    write_table(tmp_path / "list.csv", ["prompt", "keyframe"], [{"prompt": "a rose", "keyframe": f"{name}@50%"}])
    _, request = divided(read_prompts(tmp_path / "list.csv")[0].options)
    assert [(str(picture), moment) for picture, moment in request.keyframe] == [(name, 0.5)]


@SEEDED
@given(TEXTS)
def test_a_source_has_a_finite_strength(text):
    with suppress(MagicTimeError):
        assert np.isfinite(parse_source(text).strength)


@SEEDED
@given(TEXTS)
def test_weights_only_take_marks_out_of_a_prompt(text):
    assert sum(len(piece) for piece, _ in weighted_segments(text)) <= len(text)
    assert all(weight == 1 for _, weight in weighted_segments(escaped(text)))


@SEEDED
@given(st.sampled_from(list(OPTIONS)), TEXTS)
def test_a_cell_sets_its_own_option_or_none(tmp_path_factory, option, text):
    path = tmp_path_factory.getbasetemp() / "any_cell.csv"
    write_table(path, ["prompt", option], [{"prompt": "a rose", option: text.replace("\0", "")}])
    with suppress(MagicTimeError):
        (prompt,) = read_prompts(path)
        assert prompt.text == "a rose" and prompt.options.keys() <= {option}
        divided(prompt.options)


@SEEDED
@given(
    st.dictionaries(st.sampled_from([*OPTIONS, *records.FACTS, "width", "height"]), VALUES, max_size=2), st.booleans()
)
def test_a_record_gives_options(tmp_path_factory, entries, is_new):
    record = {"prompt": "a rose"} | ({"version": "0.2.0"} if is_new else {}) | entries
    with suppress(MagicTimeError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "read_settings", lambda _: record)
        _, request = divided(records.options_of(tmp_path_factory.getbasetemp() / "absent/clip.mp4", {}))
        assert isinstance(request.prompt, str)
