"""Captioning a dataset's shots, keeping each answer as it arrives so that none is paid for twice."""

import math
from dataclasses import astuple, dataclass

import numpy as np
from pydantic import BaseModel

from ..errors import MagicTimeError
from ..util.hashing import digest
from ..video.analysis import read_clean
from ..video.clips import Clip
from ..video.read import probe, size_within
from .captioners import BadAnswer, Captioner, NoAnswer
from .fusion import KEYFRAME_SIDE, KEYFRAMES, Fusion, Prompts, Verdict, images_per_request
from .split import analysis_of
from .store import Store, StoreError


class Answers(BaseModel):
    descriptions: list[str] = []
    verdict: Verdict | None = None
    failure: str = ""


@dataclass(frozen=True)
class Question:
    clip: Clip
    fingerprint: str  # stands for the pictures, so that moving or copying the file costs nothing
    title: str
    hashtags: tuple[str, ...]


@dataclass(frozen=True)
class Captioning:
    captioner: Captioner
    prompts: Prompts
    store: Store
    keyframes: int = KEYFRAMES
    retry_failed: bool = False

    def known(self, question: Question) -> Answers:
        """The answers that earlier builds got."""
        answers = self.store.load(Answers, self._key(question)) or Answers()
        return answers.model_copy(update={"failure": ""}) if self.retry_failed else answers

    def cost(self, question: Question) -> tuple[int, int]:
        """The requests and images still to send, if every answer is good."""
        answers = self.known(question)
        if answers.verdict or answers.failure:
            return 0, 0
        images = self.keyframes - len(answers.descriptions)
        describing = math.ceil(images / images_per_request(self.captioner, self.prompts))
        return describing + (2 if self.prompts.verdict else 1), images

    def complete(self, question: Question) -> Answers:
        answers, key = self.known(question), self._key(question)
        if answers.verdict or answers.failure:
            return answers
        fusion = Fusion(self.captioner, self.prompts, question.title, question.hashtags)
        try:
            if len(answers.descriptions) < self.keyframes:
                for descriptions in fusion.describe(self._read_keyframes(question.clip), tuple(answers.descriptions)):
                    answers.descriptions += descriptions
                    self.store.save(key, answers)
            answers.verdict = fusion.fuse(answers.descriptions)
        except NoAnswer as error:
            return Answers(failure=f"no answer: {error}; the next build asks again")
        except BadAnswer as error:
            answers.failure = f"bad answer: {error}; --retry-failed asks again"
        self.store.save(key, answers)
        return answers

    def _read_keyframes(self, clip: Clip) -> list[np.ndarray]:
        try:
            analysis = analysis_of(clip, self.store)  # so the model sees no nights, and no hand in the way
            size = size_within(probe(clip), KEYFRAME_SIDE)
            return list(read_clean(clip, analysis, analysis.choose(self.keyframes), size))
        except StoreError:
            raise
        except MagicTimeError as error:
            raise NoAnswer(str(error)) from error

    def _key(self, question: Question) -> str:
        shot = question.fingerprint, question.clip.start, question.clip.stop, question.title, question.hashtags
        return digest(shot, self.captioner.model, astuple(self.prompts), self.keyframes)
