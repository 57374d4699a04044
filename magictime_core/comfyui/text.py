"""Prompts through ComfyUI's text encoders."""

import logging
from typing import Any, NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP

from ..backbones.sd15 import text
from ..diffusion import prompts
from ..diffusion.progress import chosen_curve
from ..diffusion.solvers import finite
from ..diffusion.stages import ARROW, read_stages
from ..errors import MagicTimeError
from ..mini.prompts import prompt_for_mini
from . import progress
from .folders import AUTO, MINI
from .models import SOURCE_KEY, default_negative
from .stages import staged

log = logging.getLogger(__name__)

EFFECTS_KEY = "magictime_text_effects"  # on the MODEL, its CLIP and a positive conditioning
WRITTEN_KEY = "magictime_written"  # on a negative conditioning that the user wrote


class TextEffects(NamedTuple):
    """What a model's adapters do to a prompt. It travels with clones, through any LoRA loaders after ours."""

    tags: str = ""
    adapters: frozenset[str] = frozenset()  # the text adapters' fingerprints
    new_words: bool = False  # whether any adapter may have taught the model words of its own

    def covers(self, needed: "TextEffects") -> bool:
        return self.adapters >= needed.adapters and bool(self.tags or not needed.tags)


def effects_of(patcher: ModelPatcher) -> TextEffects:
    return patcher.get_attachment(EFFECTS_KEY) or TextEffects()


def add_effects(patcher: ModelPatcher, new: TextEffects) -> None:
    old = effects_of(patcher)
    joined = TextEffects(old.tags or new.tags, old.adapters | new.adapters, old.new_words or new.new_words)
    patcher.set_attachments(EFFECTS_KEY, joined)


def encode_positive(clip: CLIP, prompt: str, choice: prompts.TagChoice, official: bool, curve: str = AUTO) -> list[Any]:
    """The prompt with its tags, stage by stage if it names stages."""
    if not prompts.checked(prompt).strip():
        raise MagicTimeError('The prompt is empty. Describe a change, such as "a red flower blooms".')
    effects = effects_of(clip.patcher)
    if clip.patcher.get_attachment(SOURCE_KEY) == MINI and not effects.new_words:
        prompt = prompt_for_mini(prompt)
    if official and ARROW.search(prompt):
        log.warning("With official on, arrows are plain text. Turn it off to use stages.")
    tags = prompts.chosen_tags(choice, effects.tags)
    stages = () if official else read_stages(prompt, tags)
    written = None if curve.strip() in (AUTO, "") else curve
    asked = progress.Asked(chosen_curve(written, tags, bool(stages)), written, bool(tags))
    extras = {EFFECTS_KEY: effects, progress.KEY: asked}
    if not stages:
        return encode(clip, prompts.with_tags(prompt, tags), official, extras)
    encoder = next(iter(clip.tokenize("")))
    if encoder not in ("l", "umt5xxl"):
        raise MagicTimeError("Only SD1.5 and Wan can use stages in a prompt (->). Describe the change in sentences.")
    encoded = [encode(clip, stage.text, official, extras) for stage in stages]
    return staged(encoded, [stage.point for stage in stages], relayed=encoder == "umt5xxl")


def encode_negative(clip: CLIP, prompt: str, official: bool) -> list[Any]:
    own = default_negative(clip)
    prompt = own if prompt.strip() == AUTO else prompt
    if ARROW.search(prompt):
        log.warning("negative_prompt has no stages, so its arrows are plain text.")
    return encode(clip, prompt, official, {WRITTEN_KEY: prompt.strip() not in ("", own)})


def is_written(negative: list[Any]) -> bool:
    return any(extras.get(WRITTEN_KEY) for _, extras in negative)


def encode(clip: CLIP, prompt: str, official: bool, extras: dict[str, Any]) -> list[Any]:
    """A CONDITIONING. ComfyUI reads (weights:1.2) and embeddings, and drops nothing, unless `official`."""
    prompt = prompts.checked(prompt)
    tokens = cut_literally(clip, prompt) if official else clip.tokenize(prompt)
    conditioning = clip.encode_from_tokens_scheduled(tokens, add_dict=extras)
    for embedding, _ in conditioning:
        finite(embedding, "The text encoder")
    return conditioning


def cut_literally(clip: CLIP, prompt: str) -> dict[str, list[list[tuple[int, float]]]]:
    """The authors' reading: brackets are text, and the prompt ends at the encoder's own length."""
    padded, whole = clip.tokenize(""), clip.tokenize(prompt, disable_weights=True)
    if any(sum(map(len, rows)) > len(padded[name][0]) for name, rows in whole.items()):
        log.warning("With official on, the end of this prompt is dropped. Shorten it, or turn official off.")
    if list(padded) == ["l"]:
        return {"l": [[(token, 1.0) for token in text.tokenize([(prompt, 1.0)], cut=True)[0][0].tolist()]]}
    return {name: [rows[0][: len(padded[name][0]) - 1] + rows[0][-1:]] for name, rows in whole.items()}
