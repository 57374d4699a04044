"""What mini makes of prompts that it did not learn."""

import random

import pytest

from magictime_core.diffusion.stages import read_stages
from magictime_core.mini.prompts import COLOURS, SUBJECTS, prompt_for_mini, words_of
from training.mini import captions, scenes


def test_the_words_are_those_of_its_captions():
    assert tuple(scenes.COLOURS) == COLOURS
    learned = words_of(" ".join(caption for actions in captions.ACTIONS.values() for caption in actions))
    assert set(captions.ACTIONS) <= set(SUBJECTS) <= set(learned)


def test_every_caption_that_it_learned_is_left_alone(caplog):
    chance = random.Random(0)
    for _ in range(200):
        caption = captions.paraphrase(chance.choice(list(captions.ACTIONS)), chance.choice(COLOURS), chance)
        caption = captions.flourished(caption, chance)
        assert prompt_for_mini(caption) == caption
    assert not caplog.records


@pytest.mark.parametrize(
    ("prompt", "colour", "warning"),
    [
        ("A flower blooms", "red", "draw in red"),
        ("a green plant grows", "pink", "draw in pink"),
        ("ice: a solid block -> a puddle", "blue", "draw in blue"),
        ("a yellow bud -> half open -> in full bloom", "yellow", ""),
        ("a house with a red roof is built", "red", "knows nothing"),
        ("a bored dog runs", "red", "knows nothing"),
    ],
)
def test_every_stage_gets_one_colour(caplog, prompt, colour, warning):
    completed = prompt_for_mini(prompt)
    assert len(read_stages(completed)) == len(read_stages(prompt))
    for text in [stage.text for stage in read_stages(completed)] or [completed]:
        assert set(words_of(text)) & set(COLOURS) == {colour}
    assert warning in caplog.text and len(caplog.records) == bool(warning)
