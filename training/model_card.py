"""The page beside the weights, in the form that the Hugging Face hub shows."""

from pathlib import Path

import jinja2

from magictime_core.util.files import atomic, write_text
from magictime_core.util.ownership import BLANK_SEAL, is_sealed, seal

from .progress import say
from .record import CARD, Record

TEMPLATE = """\
---
pipeline_tag: text-to-video
tags: [magictime, lora, time-lapse]
---

# MagicTime adapters

Use them from the command line, or put the files in ComfyUI's `models/magictime/` and choose them in MagicAdapter
Loader, at strength 1.

    magictime generate "your prompt" --adapters THIS_FOLDER --out clip.mp4

| Stage | Model | Steps | Batch | Learning rate | Rank | Tags | Clips | Last loss | Held-out loss |
|---|---|---|---|---|---|---|---|---|---|
{% for name, stage in stages.items() %}
{% set settings, result = stage.settings, stage.result %}
| {{ name }} | {{ result.model | cell }} | {{ settings.steps }} | {{ settings.batch }} \
| {{ settings.learning_rate }} | {{ settings.rank }} | {{ result.tags or "none" }} | {{ result.clips }} \
| {{ "%.4f" % result.loss if result.loss is not none else "" }} \
| {{ "%.4f to %.4f" % (result.held_out[0], result.held_out[-1]) if result.held_out else "none held out" }} |
{% endfor %}

Captions that they learned from:

{% for caption in captions %}
    {{ caption.split() | join(" ") }}
{% endfor %}

`training.json` has every setting. The licences of the base model and of the footage apply to these weights.
"""


def cell(text: str) -> str:
    return "".join(letter if letter.isalnum() or letter in " .-/" else f"&#{ord(letter)};" for letter in text)


def card_text(record: Record, captions: list[str]) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["cell"] = cell
    return environment.from_string(TEMPLATE).render(stages=record.finished(), captions=captions)


def write_sealed_markdown(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        write_text(scratch, f"{text}\n<!-- {BLANK_SEAL} -->\n")
        seal(scratch)


def write_model_card(record: Record, captions: list[str]) -> None:
    path = record.out / CARD
    if path.exists() and not is_sealed(path):
        say(f"{path} has been edited, so it is kept as it is. Delete it to get a card that is up to date.")
    else:
        write_sealed_markdown(path, card_text(record, captions))


def seal_version_1_card(record: Record, captions: list[str]) -> None:
    """It has no seal, but is unedited if it says just what we would write."""
    path, text = record.out / CARD, card_text(record, captions)
    if path.is_file() and path.read_bytes() == text.encode(errors="backslashreplace"):
        write_sealed_markdown(path, text)
