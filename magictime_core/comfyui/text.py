"""Prompts through ComfyUI's text encoders."""

from typing import Any

from comfy.sd import CLIP

from .. import prompts, sampling
from ..model import text

TAGS_KEY = "magictime_tags"


def remember_tags(clip: CLIP, tags: str) -> None:
    """The tags travel with a clone of the text encoder, through any LoRA loaders after ours."""
    clip.patcher.set_attachments(TAGS_KEY, tags)


def tagged(clip: CLIP, prompt: str, choice: prompts.TagChoice) -> str:
    return prompts.with_tags(prompt, prompts.chosen_tags(choice, clip.patcher.get_attachment(TAGS_KEY) or ""))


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
