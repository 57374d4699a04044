"""Counting the saved answers of a preference study."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, StrictInt

from ..errors import MagicTimeError
from ..util.pages import write_page
from .intervals import Estimate, student
from .study import CRITERIA, FORMAT_VERSION, Key, read_document

RATINGS = range(1, 6)
RANGES = {"pick": (0, 1), "rate": (RATINGS[0], RATINGS[-1])}


class Answers(BaseModel):
    """The file that a participant saves."""

    study: str
    participant: str
    answers: dict[str, StrictInt | str]


@dataclass(frozen=True)
class Tally:
    participants: int
    results: dict[str, dict[str, Estimate]]  # by criterion, then method: the share of picks, or the mean rating
    set_aside: dict[Path, str]

    def document(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "participants": self.participants,
            "results": {name: {k: v._asdict() for k, v in row.items()} for name, row in self.results.items()},
            "set_aside": [{"path": str(path), "reason": reason} for path, reason in self.set_aside.items()],
        }


def answer_files(source: Path) -> list[Path]:
    """Every visible file under a folder, whatever mail or a browser has renamed it to."""
    files = [source] if source.is_file() else sorted(path for path in source.rglob("[!.]*") if path.is_file())
    if not files:
        raise MagicTimeError(f"{source} holds no answers. Put the files that participants saved there.")
    return files


def count_answers(key: Key, files: Iterable[Path]) -> Tally:
    """Each participant's first complete file counts. A participant is one sample, as their answers go together."""
    counted: dict[str, Path] = {}
    scores, set_aside = [], {}
    for path in files:
        try:
            saved = read_document(path, Answers, "a file of answers")
            score = _score(key, saved, path)
        except (MagicTimeError, OSError) as error:
            set_aside[path] = str(error)
            continue
        if saved.participant in counted:
            set_aside[path] = f"{path} is a duplicate: the same participant saved {counted[saved.participant].name}."
        else:
            counted[saved.participant] = path
            scores.append(score)
    if not scores:
        raise MagicTimeError(" ".join(["There are no complete answers to count.", *list(set_aside.values())[:3]]))
    table, limits = np.array(scores), RANGES[key.form]
    results = {
        criterion: {method: student(table[:, row, column], *limits) for column, method in enumerate(key.methods)}
        for row, criterion in enumerate(CRITERIA)
    }
    return Tally(len(scores), results, set_aside)


def _score(key: Key, saved: Answers, path: Path) -> np.ndarray:
    """One participant's [criteria, methods], averaged over the questions."""
    if saved.study != key.id:
        raise MagicTimeError(f"{path} answers another study.")

    def answer(name: str, allowed: Iterable[object]) -> int | str:
        if name not in saved.answers:
            raise MagicTimeError(f"{path} is incomplete: it has no answer for {name}.")
        if saved.answers[name] not in allowed:
            raise MagicTimeError(f"{path} has an answer for {name} that the page does not offer.")
        return saved.answers[name]

    def marks(criterion: str, question: str, clips: list[str]) -> list[int]:
        if key.form == "pick":
            return [clip == answer(f"{criterion}/{question}", clips) for clip in clips]
        return [int(answer(f"{criterion}/{clip}", RATINGS)) for clip in clips]

    return np.mean([[marks(criterion, q.id, q.clips) for criterion in CRITERIA] for q in key.questions], axis=0)


def describe(key: Key, counted: Tally) -> tuple[str, str]:
    """A title for the results, and the format of their figures."""
    what, figure = ("Share of picks", ".0%") if key.form == "pick" else ("Mean rating from 1 to 5", ".2f")
    return f"{what}, with 95% intervals. Participants: {counted.participants}.", figure


def write_plot(path: Path, key: Key, counted: Tally) -> None:
    title, figure = describe(key, counted)
    low, high = RANGES[key.form]
    scale = {"low": low, "high": high, "figure": f"{{:{figure}}}"}
    write_page(path, "tally.svg.j2", title=title, methods=key.methods, results=counted.results, **scale)
