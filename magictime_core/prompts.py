"""What is done to a prompt before it is encoded."""

from typing import Literal

from .errors import MagicTimeError

TAGS = "metamorphic, time-lapse"
MAX_PROMPT_LENGTH = 10_000

TagChoice = Literal["auto", "on", "off"]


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
