"""What is done to a prompt before it is encoded."""

import re
from collections.abc import Iterator
from typing import Literal

from ..errors import MagicTimeError

TAGS = "metamorphic, time-lapse"
MAX_PROMPT_LENGTH = 10_000

TagChoice = Literal["auto", "on", "off"]
Segment = tuple[str, float]  # a piece of a prompt, and its weight

BRACKET = re.compile(r"(?<!\\)[()]")
BRACKET_WEIGHT, MAX_NESTING = 1.1, 100


def checked(prompt: str) -> str:
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise MagicTimeError(f"A prompt may have {MAX_PROMPT_LENGTH:,} characters; this one has {len(prompt):,}.")
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # how Python keeps bytes that it cannot decode
        raise MagicTimeError("The prompt is not valid text. Set the terminal, or the script that gave it, to UTF-8.")
    return prompt


def chosen_tags(choice: TagChoice, trained_with: str) -> str:
    """`auto` follows the adapters: ours learn with tags, the release's did not."""
    return {"auto": trained_with, "on": trained_with or TAGS, "off": ""}[choice]


def with_tags(prompt: str, tags: str = TAGS) -> str:
    """The tags of eq. 11 go in front, where no length limit cuts them off, and only once."""
    prompt = checked(prompt).strip()
    return prompt if prompt.lower().startswith(tags.lower()) else f"{tags}, {prompt}"


def weighted_segments(prompt: str) -> list[Segment]:
    r"""ComfyUI's emphasis: `(word)` has 1.1 times the weight, `(word:1.3)` has 1.3, and `\(` is a plain bracket."""
    return [(re.sub(r"\\([()])", r"\1", text), weight) for text, weight in _segments(prompt, 1.0, 0) if text]


def _segments(text: str, weight: float, nesting: int) -> Iterator[Segment]:
    if nesting > MAX_NESTING:
        raise MagicTimeError(f"A prompt may have brackets {MAX_NESTING} deep.")
    start = depth = 0
    for bracket in BRACKET.finditer(text):
        if bracket[0] == "(" and depth == 0:
            yield text[start : bracket.start()], weight
            start = bracket.start()
        depth += 1 if bracket[0] == "(" else -1
        if bracket[0] == ")" and depth == 0:
            yield from _segments(*_stated_weight(text[start + 1 : bracket.start()], weight), nesting + 1)
            start = bracket.end()
    yield text[start:], weight


def _stated_weight(inside: str, outer: float) -> Segment:
    text, _, number = inside.rpartition(":")
    try:
        return (text, float(number)) if text else (inside, outer * BRACKET_WEIGHT)
    except ValueError:
        return inside, outer * BRACKET_WEIGHT


def escaped(prompt: str) -> str:
    """A prompt in which brackets are plain text."""
    return re.sub(r"[()]", r"\\\g<0>", prompt)
