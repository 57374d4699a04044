"""Prompts that name their stages: "a red flower: a closed bud -> half open @30% -> in full bloom"."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import MagicTimeError
from .curves import ARROW, Curve, spread, text_and_point
from .prompts import checked, with_tags

MAX_STAGES = 32
MASKED = -1e4  # a bias that hides a token from attention, and still fits in half precision
SUBJECT_END = re.compile(r":\s")


class Stage(NamedTuple):
    text: str  # a whole prompt, with the tags and the subject
    point: float  # where in the clip it holds, from 0 to 1


def read_stages(prompt: str, tags: str = "") -> tuple[Stage, ...]:
    """A prompt with no arrow outside its brackets has no stages."""
    first, *others = split_outside_brackets(checked(prompt), ARROW)
    if not others:
        return ()
    if len(others) >= MAX_STAGES:
        raise MagicTimeError(f"A prompt may have {MAX_STAGES} stages; this one has {len(others) + 1}.")
    *subject, first = split_outside_brackets(first, SUBJECT_END)
    texts, points = zip(*map(text_and_point, [first, *others]))
    if not all(texts):
        raise MagicTimeError('A stage of the prompt is empty. Write stages as "a closed bud -> in full bloom".')
    lead = f"{': '.join(subject).strip()}, " if subject else ""
    return tuple(Stage(with_tags(lead + text, tags), point) for text, point in zip(texts, spread(points)))


def points_within(points: Sequence[float], span: Curve) -> list[float]:
    """Where stages lie in a clip that shows only a `span` of the change, which may be outside of it."""
    start, end = span.values[0], span.values[-1]
    return [(point - start) / (end - start) for point in points] if start < end else list(points)


def split_outside_brackets(text: str, separator: re.Pattern[str]) -> list[str]:
    """A bracket that is never closed hides nothing."""
    hidden, opened = np.zeros(len(text), bool), []
    for place, character in enumerate(text):
        if character in "([{":
            opened.append(place)
        elif character in ")]}" and opened:
            hidden[opened.pop() : place] = True
    cuts = [match.span() for match in separator.finditer(text) if not hidden[match.start()]]
    return [text[before[1] : after[0]] for before, after in pairwise([(0, 0), *cuts, (len(text), len(text))])]


def stack_stages(embeddings: Sequence[Tensor]) -> Tensor:
    """Embeddings [1, tokens, width] as [stages, tokens, width]. Shorter ones repeat to the length of the longest."""
    longest = max(embedding.shape[1] for embedding in embeddings)
    return torch.cat([embedding[:, torch.arange(longest) % embedding.shape[1]] for embedding in embeddings])


def shares(points: Sequence[float], frames: int) -> Tensor:
    """[frames, stages]. Each frame is shared between the two stages that it lies between."""
    columns = [np.interp(np.linspace(0, 1, frames), points, only) for only in np.eye(len(points))]
    return torch.from_numpy(np.stack(columns, axis=1)).float()  # Apple's GPUs have no float64


def blend(embeddings: Tensor, points: Sequence[float], frames: int) -> Tensor:
    """[stages, tokens, width] to [frames, tokens, width], for a model that reads a text for each frame."""
    return torch.tensordot(shares(points, frames).to(embeddings), embeddings, dims=1)


def relay(embeddings: Tensor, points: Sequence[float], frames: int) -> tuple[Tensor, Tensor]:
    """Stages for a model that reads one text, padded with zeros, after Prompt Relay (arXiv 2604.10030).

    Gives all stages in one text [1, tokens, width], and a bias [frames, tokens] for its attention logits. The bias is
    the log of each stage's share, so a frame that lies on a stage attends exactly as if that stage were the prompt.
    """
    filled, room = embeddings.any(-1), embeddings.shape[1]
    lengths, weights = filled.sum(1).cpu(), shares(points, frames)
    spare = room - int(lengths.sum())
    if spare < 1:
        raise MagicTimeError(f"The stages have {room - spare} tokens in all, and this model reads {room - 1}.")
    padding = (room - weights @ lengths.float()) / spare  # the few that are left stand in for all of a stage's own
    bias = torch.cat([weights.repeat_interleave(lengths, 1), padding[:, None].expand(-1, spare)], 1).log()
    text = torch.nn.functional.pad(embeddings[filled], (0, 0, 0, spare))
    return text[None], bias.clamp(min=MASKED).to(embeddings)
