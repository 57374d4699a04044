"""The paper's preference study (section 4.4 and appendix B.3), as a static page that does not reveal the methods."""

import logging
import random
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from ..errors import MagicTimeError
from ..pipeline.prompt_lists import Prompt
from ..util.files import atomic, check_version, read_json, write_json
from ..util.pages import write_page
from ..video.clips import Clip, Size
from ..video.read import probe, size_within, stream_frames
from ..video.write import write_video
from .scores import Track
from .sets import ClipSet, prompts_of, subject, warn_of_unused

FORMAT_VERSION = 1
MAX_METHODS = 26  # the page letters them
MAX_DOCUMENT_BYTES = 16 << 20
LONGEST = 768
CRITERIA = {
    "visual quality": "How clear, natural and free of faults are the pictures?",
    "frame consistency": "How smoothly does each frame follow the last, without flicker or jumps?",
    "metamorphic amplitude": "How much does the subject itself transform? Camera movement does not count.",
    "text alignment": "How well does the video match the description?",
}

Form = Literal["pick", "rate"]
Document = TypeVar("Document", bound=BaseModel)

log = logging.getLogger(__name__)


class Question(BaseModel):
    id: str
    name: str
    prompt: str
    clips: list[str]  # the random name of each method's clip, in the order of the methods


class Key(BaseModel):
    """What participants must not see."""

    version: int = FORMAT_VERSION
    id: str
    form: Form
    methods: list[str] = Field(min_length=2)
    questions: list[Question] = Field(min_length=1)

    @model_validator(mode="after")
    def one_clip_for_each_method(self) -> "Key":
        if any(len(question.clips) != len(self.methods) for question in self.questions):
            raise ValueError("every question needs one clip for each method")
        return self


def make_study(
    methods: Sequence[ClipSet], prompts: Sequence[Prompt], out: Path, form: Form, count: int, seed: int, track: Track
) -> Key:
    """Write `out`/page for participants, and beside it key.json and an empty folder for their answers."""
    if not 2 <= len(methods) <= MAX_METHODS:
        raise MagicTimeError(f"A study compares 2 to {MAX_METHODS} folders of clips, one for each method.")
    # A study's key cannot be made again, and answers are worthless without it. So nothing overwrites one.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MagicTimeError(f"{out} already exists. Choose a new folder for each study.")
    questions = [
        Question(id=_token(), name=name, prompt=prompt, clips=[_token() for _ in methods])
        for name, prompt in _choose(methods, prompts, count, seed).items()
    ]
    key = Key(id=_token(), form=form, methods=[method.name for method in methods], questions=questions)
    copies: dict[str, tuple[Clip, Size]] = {}
    for question in questions:
        clips = [method.clips[question.name] for method in methods]
        size = _common_size(clips)
        copies |= {token: (clip, size) for token, clip in zip(question.clips, clips)}
    out = out.resolve()
    with atomic(out) as scratch:
        (scratch / "answers").mkdir(parents=True)
        for token in track(sorted(copies), "Copying clips"):  # in random order, as files keep their times
            clip, size = copies[token]
            write_video(scratch / "page/clips" / f"{token}.mp4", stream_frames(clip, size), probe(clip).fps)
        write_page(scratch / "page/index.html", "questionnaire.html", title="Time-lapse videos", study=_public(key))
        write_json(scratch / "key.json", key.model_dump())
    return key


def read_document(path: Path, kind: type[Document], description: str) -> Document:
    document = read_json(path, MAX_DOCUMENT_BYTES)
    if not isinstance(document, dict) or "version" not in document:
        raise MagicTimeError(f"{path} is not {description}.")
    check_version(path, document["version"], FORMAT_VERSION)
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise MagicTimeError(
            f"{path} is not {description}: {'.'.join(map(str, fault['loc']))} {fault['msg']}."
        ) from error


def _choose(methods: Sequence[ClipSet], prompts: Sequence[Prompt], count: int, seed: int) -> dict[str, str]:
    """The prompts of up to `count` clips that every method has, drawn at random so that nobody picks favourites."""
    shared = [name for name in methods[0].clips if all(name in method.clips for method in methods)]
    if not shared:
        raise MagicTimeError(f"No clip has the same name in {' and '.join(method.name for method in methods)}.")
    if others := sorted({name for method in methods for name in method.clips}.difference(shared)):
        log.warning("Left out, as not every method has them: %s.", ", ".join(others))
    warn_of_unused(prompts, methods)
    random.Random(seed).shuffle(shared)
    chosen = list({subject(name): name for name in shared}.values())[:count]
    texts: dict[str, str] = {}
    for method in methods:
        texts = prompts_of(method, prompts) | texts
        if all(name in texts for name in chosen):
            return {name: texts[name] for name in chosen}
    missing = next(methods[0].clips[name] for name in chosen if name not in texts)
    raise MagicTimeError(f"No prompt belongs to {missing}. Give --prompts a table with its name as videoid.")


def _common_size(clips: Sequence[Clip]) -> Size:
    """A size of its own would give a method away. All take the largest one's, so that none loses detail."""
    return size_within(max(map(probe, clips), key=lambda info: info.width * info.height), LONGEST)


def _public(key: Key) -> dict[str, object]:
    questions = [{"id": each.id, "prompt": each.prompt, "clips": sorted(each.clips)} for each in key.questions]
    return key.model_dump(include={"version", "id", "form"}) | {"criteria": [*CRITERIA.items()], "questions": questions}


def _token() -> str:
    return secrets.token_hex(6)
