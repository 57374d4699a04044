"""Multi-view Text Fusion (section 3.2): describe the keyframes, then fuse those into one caption and a verdict."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import Template
from typing import TypeVar

import numpy as np
import yaml
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..util.files import check_version, read_text
from .captioners import BadAnswer, Captioner, model_name

PROMPTS_FILE = Path(__file__).with_name("prompts.yaml")
PLAIN_PROMPTS_FILE = Path(__file__).with_name("plain-prompts.yaml")
PROMPTS_VERSION = 1
MAX_PROMPTS_BYTES = 1 << 18
KEYFRAMES, MAX_KEYFRAMES = 8, 32
KEYFRAME_SIDE = 512
ATTEMPTS = 3
MAX_HASHTAGS = 20
CAPTION_LENGTHS = range(8, 2001)
CONTINUATION = "\nThese frames carry on from an earlier one, described as follows. Number them from 1 again.\n{}"

# A line such as "Frame 2: ...", with whatever Markdown a model puts around the label.
LABEL = re.compile(
    r"^[ \t*#>\d.-]{0,8}(frame ?\d{1,3}|subject|reasoning|time[- ]?lapse|category|caption)\**:\**", re.I | re.M
)
YES_OR_NO = re.compile(r"(yes|no)\b(?! ?(or\b|/|\|))")
REFUSAL = re.compile(
    r"\b(I(['’]m| am) (sorry|afraid|unable|not)|I (can['’]?t|cannot|won['’]t|will not|don['’]t|do not|apologi[sz]e)"
    r"|as an AI|sorry|unable to (describe|help|assist|provide|see|view)|please (provide|upload|share)"
    r"|no (image|picture|video|frame)s? (\w+ ){0,2}(provided|attached))\b",
    re.I,
)
# An answer without labels has only its wording to show that it is a description, and not talk.
TALK = re.compile(r"\b(I|[Yy]our?|[Uu]nfortunately|cannot|can['’]t|request)\b|[?:]$|^\W*([Yy]es|[Nn]o)\b")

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
    verdict: str = ""  # if given, all three are plain questions, whose answers have no labels

    @property
    def uses_hints(self) -> bool:
        return bool(re.search(r"\$\{?(title|hashtags)\b", self.keyframes + self.fusion + self.verdict))


def read_caption_prompts(path: Path = PROMPTS_FILE) -> Prompts:
    try:
        document = yaml.load(read_text(path, MAX_PROMPTS_BYTES), yaml.BaseLoader)  # every value stays text
    except (yaml.YAMLError, RecursionError) as error:
        raise MagicTimeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    texts = document if isinstance(document, dict) and all(isinstance(each, str) for each in document.values()) else {}
    if texts.keys() - {"verdict"} != {"version", "keyframes", "fusion"}:
        raise MagicTimeError(f"{path} must hold `version`, `keyframes` and `fusion`, as {PROMPTS_FILE} does.")
    check_version(path, texts.pop("version"), PROMPTS_VERSION)
    for name in sorted(texts.keys() - {"keyframes"}):
        if not re.search(r"\$\{?frames\b", texts[name]):
            raise MagicTimeError(f"{path}: `{name}` must contain $frames, where the keyframes' descriptions go.")
    return Prompts(**texts)


def images_per_request(captioner: Captioner, prompts: Prompts) -> int:
    return 1 if prompts.verdict else captioner.max_images


@dataclass(frozen=True)
class Fusion:
    """The requests for one clip. Each raises BadAnswer once its attempts are spent."""

    captioner: Captioner
    prompts: Prompts
    title: str = ""
    hashtags: Sequence[str] = ()

    def describe(self, keyframes: Sequence[np.ndarray], known: Sequence[str] = ()) -> Iterator[list[str]]:
        """The descriptions that follow those already `known`, as each request brings them."""
        template, step = self.prompts.keyframes, images_per_request(self.captioner, self.prompts)
        for start in range(len(known), len(keyframes), step):
            batch = keyframes[start : start + step]
            prompt = self._fill(template, len(batch))
            if self.prompts.verdict:
                yield [self._ask(prompt, batch, parse_plain)]
                continue
            prompt += CONTINUATION.format(known[-1]) if known else ""
            known = self._ask(prompt, batch, partial(parse_frames, count=len(batch), template=template))
            yield known

    def fuse(self, descriptions: Sequence[str]) -> Verdict:
        count = len(descriptions)
        if not self.prompts.verdict:
            prompt = self._fill(self.prompts.fusion, count, _numbered(descriptions))
            return self._ask(prompt, [], lambda answer: parse_verdict(answer, self.prompts.fusion))
        frames = "\n".join(descriptions)
        timelapse = self._ask(self._fill(self.prompts.verdict, count, frames), [], parse_yes_or_no)
        caption = self._ask(self._fill(self.prompts.fusion, count, frames), [], parse_plain)
        return Verdict(caption=caption, timelapse=timelapse)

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
                reminder += "\nAn earlier answer could not be used. Be brief, and answer exactly as asked."
        raise BadAnswer(f"{model_name(self.captioner.model)} was asked {ATTEMPTS} times, and {fault}")


def parse_frames(answer: str, count: int, template: str = "") -> list[str]:
    fields = _fields(answer)
    if f"frame{count + 1}" in fields:
        raise BadAnswer(f"the answer describes more than the {count} frames sent")
    return [_own_words(fields, f"Frame {number}", answer, template) for number in range(1, count + 1)]


def parse_verdict(answer: str, template: str = "") -> Verdict:
    fields = _fields(answer)
    caption = _own_words(fields, "Caption", answer, template)
    _check_length(caption)
    if not (verdict := YES_OR_NO.match(fields.get("timelapse", "").lower())):
        raise BadAnswer("the answer has no `Time-lapse: yes` or `Time-lapse: no`")
    category = re.match(r"\w{0,30}", fields.get("category", "").lower())
    return Verdict(
        caption=caption,
        timelapse=verdict[1] == "yes",
        category=category[0] if category else "",
        reasoning=fields.get("reasoning", "")[: CAPTION_LENGTHS.stop],
    )


def parse_plain(answer: str) -> str:
    text = _first_paragraph(_spoken(answer))
    if REFUSAL.search(_spoken(answer)):
        raise BadAnswer("the model refused")
    if TALK.search(text):
        raise BadAnswer("the answer is not a description")
    _check_length(text)
    return text


def parse_yes_or_no(answer: str) -> bool:
    if REFUSAL.search(_spoken(answer)):
        raise BadAnswer("the model refused")
    if not (verdict := YES_OR_NO.match(_first_paragraph(_spoken(answer)).lower())):
        raise BadAnswer("the answer is neither yes nor no")
    return verdict[1] == "yes"


def _check_length(text: str) -> None:
    if len(text) not in CAPTION_LENGTHS:
        raise BadAnswer(f"the answer has {len(text)} characters")


def _numbered(descriptions: Sequence[str]) -> str:
    return "\n".join(f"Frame {number}: {text}" for number, text in enumerate(descriptions, start=1))


def _spoken(answer: str) -> str:
    """A reasoning model's thoughts come first, and are not part of its answer."""
    text = answer.rpartition("</think>")[2].partition("<think>")[0]
    return text.replace("```", "\n\n").replace("\0", "").replace("\r", "").encode(errors="replace").decode()


def _first_paragraph(text: str) -> str:
    return " ".join(text.strip().split("\n\n")[0].split()).strip('*" ')


def _fields(answer: str) -> dict[str, str]:
    """The paragraph after each label."""
    _, *parts = LABEL.split(_spoken(answer))
    return {re.sub("[ -]", "", label.lower()): _first_paragraph(text) for label, text in zip(parts[::2], parts[1::2])}


def _own_words(fields: dict[str, str], label: str, answer: str, template: str) -> str:
    text = fields.get(label.lower().replace(" ", ""), "")
    if REFUSAL.search(text or answer):
        raise BadAnswer("the model refused")
    if not text:
        raise BadAnswer(f"the answer has no `{label}:` line (a small model needs the plain prompts)")
    if f": {text}\n" in template:
        raise BadAnswer("the model repeated an example")
    return text
