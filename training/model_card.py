"""The page beside the weights, in the form that the Hugging Face hub shows."""

import jinja2

from magictime_core.files import write_text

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


def write_model_card(record: Record, captions: list[str]) -> None:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["cell"] = cell
    write_text(record.out / CARD, environment.from_string(TEMPLATE).render(stages=record.finished(), captions=captions))
