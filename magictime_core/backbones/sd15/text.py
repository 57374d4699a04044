"""CLIP's tokenizer, from the bundled vocabulary, and its text encoder."""

import gzip
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...diffusion.prompts import Segment
from ...weights.card import Architecture

START, END, CHUNK = 49406, 49407, 75
UNBROKEN = 8  # a weighted phrase of fewer tokens stays within one chunk


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_buffer(gzip.decompress((Path(__file__).parent / "vocabulary/clip.json.gz").read_bytes()))


def tokenize(segments: Sequence[Segment], cut: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and weights, each [chunks, 77]. A long prompt continues in further chunks, divided as ComfyUI divides it."""
    chunks: list[list[tuple[int, float]]] = [[]]
    for text, weight in segments:
        ids = tokenizer().encode(text, add_special_tokens=False).ids
        for place, token in enumerate(ids):
            wanted = len(ids) if place == 0 and len(ids) < UNBROKEN else 1
            if len(chunks[-1]) + wanted > CHUNK:
                chunks.append([])
            chunks[-1].append((token, weight))
    rows = [[(START, 1.0), *chunk] + [(END, 1.0)] * (CHUNK + 1 - len(chunk)) for chunk in chunks[: 1 if cut else None]]
    pairs = torch.tensor(rows)
    return pairs[..., 0].long(), pairs[..., 1]


def text_encoder(sizes: Architecture) -> nn.Module:
    """CLIP's text transformer, whose names follow `text_model.` in a checkpoint."""
    with torch.device("cpu"):  # on torch 2.6 this import computes, which the callers' meta device cannot
        from transformers import CLIPTextConfig, CLIPTextModel  # seconds to import, and ComfyUI has its own

    config = CLIPTextConfig(
        hidden_size=sizes.text_width,
        intermediate_size=4 * sizes.text_width,
        num_hidden_layers=sizes.text_layers,
        num_attention_heads=sizes.text_heads,
    )
    model = CLIPTextModel(config)
    encoder = getattr(model, "text_model", model)  # transformers 4 wraps it
    encoder.embeddings.position_ids = torch.arange(CHUNK + 2, device="cpu")[None]  # on the CPU, since no file loads it
    return encoder


def encode(encoder: nn.Module, chunks: list[Tensor]) -> Tensor:
    """Each prompt's ids to [prompts, tokens, width]: the last layer after its norm, with no padding mask."""
    states = encoder(input_ids=torch.cat(chunks).to(next(encoder.parameters()).device)).last_hidden_state
    return stack_texts([state.flatten(0, 1) for state in states.split([len(ids) for ids in chunks])])


def stack_texts(texts: Sequence[Tensor]) -> Tensor:
    """Stack embeddings [..., tokens, width], repeating each to one length. Repeats do not change attention's result."""
    length = math.lcm(*(text.shape[-2] for text in texts))
    return torch.stack([torch.cat([text] * (length // text.shape[-2]), -2) for text in texts])
