"""The page beside the weights, in the form that the Hugging Face hub shows."""

from pathlib import Path

import jinja2

from magictime_core.util.files import atomic, write_text
from magictime_core.util.ownership import BLANK_SEAL, is_sealed, seal
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.summary import summarise

from .meter import say
from .record import CARD, Record, adapter_path

# Without `files`, this is the card of version 1 to the letter, which is how an unedited one is known.
TEMPLATE = """\
---
pipeline_tag: text-to-video
tags: [magictime, lora, time-lapse]
---

# MagicTime adapters

{% if preview %}
![A preview]({{ preview.file }})

“{{ preview.prompt | cell }}”

{% endif %}
Use them from the command line, or put the files in ComfyUI's `models/magictime/` and choose them in MagicAdapter
Loader, at strength 1.

    magictime generate "your prompt" --adapters THIS_FOLDER --out clip.mp4

{% if files %}
| File | Backbone | Layers | Ranks | Scale | Tags | Trained on |
|---|---|---|---|---|---|---|
{% for name, file in files.items() %}
| `{{ name }}` | {{ file.backbone | cell }} | {{ file.layers }} | {{ file.ranks | join(", ") }} \
| {{ file.scale | cell }} | {{ (file.tags or "none").split(", ") | map("cell") | join(", ") }} \
| {{ file.get("base", {}).items() | map("join", " ") | map("cell") | join(", ") }} |
{% endfor %}

{% endif %}
| Stage | Model | Steps | Batch | Learning rate |{{ " Rank | Tags |" if not files }} Clips | Last loss | Held-out loss |
|---|---|---|---|---|{{ "---|---|" if not files }}---|---|---|
{% for name, stage in stages.items() %}
{% set settings, result = stage.settings, stage.result %}
| {{ name }} | {{ result.model | cell }} | {{ settings.steps }} | {{ settings.batch }} | {{ settings.learning_rate }} \
|{{ " %s | %s |" % (settings.rank, result.tags or "none") if not files }} {{ result.clips }} \
| {{ "%.4f" % result.loss if result.loss is not none else "" }} \
| {{ "%.4f to %.4f" % (result.held_out[0], result.held_out[-1]) if result.held_out else "none held out" }} |
{% endfor %}
{% if held_out_frames %}

No clip could be spared, so the held-out loss is of frames that training did not use.
{% endif %}

Captions that they learned from:

{% for caption in captions %}
    {{ caption.split() | join(" ") }}
{% endfor %}

`training.json` has every setting. The licences of the base model and of the footage apply to these weights.
"""


def cell(text: object) -> str:
    return "".join(letter if letter.isalnum() or letter in " .-/" else f"&#{ord(letter)};" for letter in str(text))


def card_text(record: Record, captions: list[str], **facts: object) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["cell"] = cell
    return environment.from_string(TEMPLATE).render(stages=record.finished(), captions=captions, **facts)


def facts_of_folder(record: Record) -> dict[str, object]:
    """The files as `magictime inspect` reads them. Settings do not tell all: a continued layer keeps its rank."""
    paths = [adapter_path(record.out, kind) for kind in ADAPTER_KINDS]
    facts: dict[str, object] = {"files": {path.name: summarise(path) for path in paths if path.exists()}}
    last = next((each for each in reversed(record.history.snapshots) if each.ends_stage), None)
    if last and last.previews and (record.out / last.preview_file(1)).exists():
        facts["preview"] = {"file": last.preview_file(1), "prompt": last.previews[0].prompt}
    return facts | {"held_out_frames": record.history.held_out_frames}


def write_sealed_markdown(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        write_text(scratch, f"{text}\n<!-- {BLANK_SEAL} -->\n")
        seal(scratch)


def write_model_card(record: Record, captions: list[str]) -> None:
    path = record.out / CARD
    if path.exists() and not is_sealed(path):
        say(f"{path} has been edited, so it is kept as it is. Delete it to get a card that is up to date.")
    else:
        write_sealed_markdown(path, card_text(record, captions, **facts_of_folder(record)))


def seal_version_1_card(record: Record, captions: list[str]) -> None:
    """It has no seal, but is unedited if it says just what we would write."""
    path, text = record.out / CARD, card_text(record, captions)
    if path.is_file() and path.read_bytes() == text.encode(errors="backslashreplace"):
        write_sealed_markdown(path, text)
