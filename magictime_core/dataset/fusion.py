"""Multi-view Text Fusion (section 3.2): describe the keyframes, then fuse those into one caption and a verdict."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import TypeVar

import numpy as np
import yaml
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..files import check_version, read_text
from ..video.choice import even_frames
from ..video.clips import ClipInfo, Size
from ..video.read import size_within
from .captioners import BadAnswer, Captioner

PROMPTS_FILE = Path(__file__).with_name("prompts.yaml")
PROMPTS_VERSION = 1
MAX_PROMPTS_BYTES = 1 << 18
KEYFRAMES, MAX_KEYFRAMES = 8, 32
KEYFRAME_SIDE = 512
ATTEMPTS = 3
MAX_HASHTAGS = 20
CAPTION_LENGTHS = range(8, 2001)

# A line such as "Frame 2: ...", with whatever Markdown a model puts around the label.
LABEL = re.compile(
    r"^[ \t*#>\d.-]{0,8}(frame ?\d{1,3}|subject|reasoning|time[- ]?lapse|category|caption)\**:\**", re.I | re.M
)
REFUSAL = re.compile(r"\b(I(['’]m| am) (sorry|unable|not able)|I (can['’]?t|cannot|won['’]t|apologi[sz]e)|as an AI)\b")

Parsed = TypeVar("Parsed")


class Verdict(BaseModel):
    caption: str
    timelapse: bool
    category: str = ""
    reasoning: str = ""

    def report(self, descriptions: Sequence[str]) -> str:
        verdict = f"Reasoning: {self.reasoning}\nTime-lapse: {'yes' if self.timelapse else 'no'}"
        return f"{_numbered(descriptions)}\n\n{verdict}\nCaption: {self.caption}"


@dataclass(frozen=True)
class Prompts:
    keyframes: str
    fusion: str


def read_caption_prompts(path: Path = PROMPTS_FILE) -> Prompts:
    try:
        document = yaml.load(read_text(path, MAX_PROMPTS_BYTES), yaml.BaseLoader)  # every value stays text
    except (yaml.YAMLError, RecursionError) as error:
        raise MagicTimeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    keys = {"version", "keyframes", "fusion"}
    if not (isinstance(document, dict) and set(document) == keys and all(isinstance(document[k], str) for k in keys)):
        raise MagicTimeError(f"{path} must hold `version`, `keyframes` and `fusion`, as {PROMPTS_FILE} does.")
    check_version(path, document["version"], PROMPTS_VERSION)
    if not re.search(r"\$\{?frames\b", document["fusion"]):
        raise MagicTimeError(f"{path}: `fusion` must contain $frames, where the keyframes' descriptions go.")
    return Prompts(document["keyframes"], document["fusion"])


def read_keyframes(info: ClipInfo, read: Callable[[list[int], Size], np.ndarray], count: int) -> list[np.ndarray]:
    """Evenly spaced from the first frame to the last, by a function of frame numbers and a size."""
    return list(read(even_frames(info.times, count), size_within(info, KEYFRAME_SIDE)))


@dataclass(frozen=True)
class Fusion:
    """The two requests for one clip. Each raises BadAnswer once its attempts are spent."""

    captioner: Captioner
    prompts: Prompts
    title: str = ""
    hashtags: Sequence[str] = ()

    def describe(self, keyframes: Sequence[np.ndarray]) -> list[str]:
        prompt = self._fill(self.prompts.keyframes, len(keyframes))
        return self._ask(prompt, keyframes, lambda answer: parse_frames(answer, len(keyframes), self.prompts.keyframes))

    def fuse(self, descriptions: Sequence[str]) -> Verdict:
        prompt = self._fill(self.prompts.fusion, len(descriptions), frames=_numbered(descriptions))
        return self._ask(prompt, [], lambda answer: parse_verdict(answer, self.prompts.fusion))

    def _fill(self, template: str, count: int, frames: str = "") -> str:
        hashtags = ", ".join(self.hashtags[:MAX_HASHTAGS]) or "none"
        fields = {"title": self.title or "none", "hashtags": hashtags, "count": count, "frames": frames}
        return Template(template).safe_substitute(fields)

    def _ask(self, prompt: str, images: Sequence[np.ndarray], parse: Callable[[str], Parsed]) -> Parsed:
        reminder = ""
        for _ in range(ATTEMPTS):
            try:
                return parse(self.captioner.ask(prompt + reminder, images))
            except BadAnswer as error:
                fault = error
                # Without a change to the prompt, a model that does not sample would repeat itself.
                reminder += "\nAn earlier answer could not be used. Be brief, and give every labelled line."
        raise BadAnswer(f"{self.captioner.model} was asked {ATTEMPTS} times, and {fault}")


def parse_frames(answer: str, count: int, template: str = "") -> list[str]:
    fields = _fields(answer)
    if f"frame{count + 1}" in fields:
        raise BadAnswer(f"the answer describes more than the {count} frames sent")
    return [_own_words(fields, f"Frame {number}", answer, template) for number in range(1, count + 1)]


def parse_verdict(answer: str, template: str = "") -> Verdict:
    fields = _fields(answer)
    caption = _own_words(fields, "Caption", answer, template)
    if len(caption) not in CAPTION_LENGTHS:
        raise BadAnswer(f"the caption has {len(caption)} characters")
    if not (verdict := re.match(r"(yes|no)\b(?! ?(or\b|/|\|))", fields.get("timelapse", "").lower())):
        raise BadAnswer("the answer has no `Time-lapse: yes` or `Time-lapse: no`")
    category = re.match(r"\w{0,30}", fields.get("category", "").lower())
    return Verdict(
        caption=caption,
        timelapse=verdict[1] == "yes",
        category=category[0] if category else "",
        reasoning=fields.get("reasoning", "")[: CAPTION_LENGTHS.stop],
    )


def _numbered(descriptions: Sequence[str]) -> str:
    return "\n".join(f"Frame {number}: {text}" for number, text in enumerate(descriptions, start=1))


def _fields(answer: str) -> dict[str, str]:
    """The paragraph after each label. A reasoning model's thoughts come first, and are not part of its answer."""
    text = answer.rpartition("</think>")[2].replace("```", "\n\n").replace("\0", "").replace("\r", "")
    _, *parts = LABEL.split(text.encode(errors="replace").decode())
    paragraphs = (" ".join(part.strip().split("\n\n")[0].split()).strip('*" ') for part in parts[1::2])
    return {re.sub("[ -]", "", label.lower()): paragraph for label, paragraph in zip(parts[::2], paragraphs)}


def _own_words(fields: dict[str, str], label: str, answer: str, template: str) -> str:
    text = fields.get(label.lower().replace(" ", ""), "")
    if REFUSAL.search(text or answer):
        raise BadAnswer("the model refused")
    if not text:
        raise BadAnswer(f"the answer has no `{label}:` line")
    if f": {text}\n" in template:
        raise BadAnswer("the model repeated an example")
    return text
