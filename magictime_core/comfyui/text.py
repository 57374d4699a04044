"""Prompts through ComfyUI's text encoders."""

from typing import Any

from comfy.sd import CLIP

from .. import prompts, sampling
from ..errors import MagicTimeError
from ..model import text
from ..stages import read_stages
from .stages import staged

TAGS_KEY = "magictime_tags"


def remember_tags(clip: CLIP, tags: str) -> None:
    """The tags travel with a clone of the text encoder, through any LoRA loaders after ours."""
    clip.patcher.set_attachments(TAGS_KEY, tags)


def encode_positive(clip: CLIP, prompt: str, choice: prompts.TagChoice, official: bool) -> list[Any]:
    """The prompt with its tags, stage by stage if it names stages."""
    tags = prompts.chosen_tags(choice, clip.patcher.get_attachment(TAGS_KEY) or "")
    stages = () if official else read_stages(prompt, tags)
    if not stages:
        return encode(clip, prompts.with_tags(prompt, tags), official)
    if list(clip.tokenize("")) != ["l"]:
        raise MagicTimeError("Only SD1.5 models can use stages in a prompt (->). Describe the change in sentences.")
    return staged([encode(clip, stage.text, official) for stage in stages], [stage.point for stage in stages])


def encode(clip: CLIP, prompt: str, official: bool) -> list[Any]:
    """A CONDITIONING. ComfyUI reads (weights:1.2) and embeddings, and drops nothing, unless `official`."""
    prompt = prompts.checked(prompt)
    conditioning = clip.encode_from_tokens_scheduled(cut_literally(clip, prompt) if official else clip.tokenize(prompt))
    for embedding, _ in conditioning:
        sampling.finite(embedding, "The text encoder")
    return conditioning


def cut_literally(clip: CLIP, prompt: str) -> dict[str, list[list[tuple[int, float]]]]:
    """The authors' reading: brackets are text, and the prompt ends at the encoder's own length."""
    padded = clip.tokenize("")
    if list(padded) == ["l"]:
        return {"l": [[(token, 1.0) for token in text.tokenize(prompt, official=True)[0].tolist()]]}
    tokens = clip.tokenize(prompt, disable_weights=True)
    return {name: [rows[0][: len(padded[name][0]) - 1] + rows[0][-1:]] for name, rows in tokens.items()}
