"""The few words that mini knows, and what to do about a prompt that lacks them."""

import logging
import re

from ..diffusion.stages import read_stages

log = logging.getLogger(__name__)

COLOURS = ("red", "yellow", "blue", "pink")
# What its captions call their subjects, with the colour that each gets by default.
SUBJECTS = {"flower": "red", "bud": "red", "ice": "blue", "tower": "yellow", "plant": "pink", "seedling": "pink"}
EXAMPLES = '"a red flower blooms", "a blue block of ice melts", "a yellow tower is built" and "a pink plant grows"'


def prompt_for_mini(prompt: str) -> str:
    """The prompt with a colour, since each frame would otherwise choose its own. Warns of what mini cannot draw.

    Call it before tags are added, and only with mini's own adapters: others may have taught it more words.
    """
    words = words_of(prompt)
    defaults = [SUBJECTS[word] for word in words if word in SUBJECTS]
    named = [word for word in words if word in COLOURS]
    colour = (named or defaults or COLOURS)[0]
    if not defaults:
        log.warning(f"mini knows nothing like this subject, so it may draw something else. It knows {EXAMPLES}.")
    elif not named:
        log.warning(f"The prompt names none of mini's colours ({', '.join(COLOURS)}), so it will draw in {colour}.")
    stages = [stage.text for stage in read_stages(prompt)]
    if all(set(words_of(text)) & set(COLOURS) for text in stages or [prompt]):
        return prompt
    return f"{colour}: {prompt}" if stages else f"{colour}, {prompt}"  # what precedes a colon goes to every stage


def words_of(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())
