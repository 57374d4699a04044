"""CLIP's tokenizer, from the bundled vocabulary, and its text encoder."""

import gzip
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...diffusion.prompts import Segment
from ...ops.weights import Layer
from ...weights.card import Architecture
from .layers import group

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


class TextEncoder(nn.Module):
    """CLIP's text transformer, named as after `text_model.` in a checkpoint. Importing transformers' takes seconds."""

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        width, self.heads = sizes.text_width, sizes.text_heads

        def layer() -> nn.Module:
            return group(
                layer_norm1=nn.LayerNorm(width),
                self_attn=group(**{f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}),
                layer_norm2=nn.LayerNorm(width),
                mlp=group(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width)),
            )

        def table(rows: int) -> nn.Module:  # on the meta device, nn.Embedding's own draw would import torch's compiler
            return nn.Embedding.from_pretrained(torch.empty(rows, width).uniform_(-0.035, 0.035), freeze=False)

        self.embeddings: Layer = group(token_embedding=table(END + 1), position_embedding=table(CHUNK + 2))
        self.encoder: Layer = group(layers=nn.ModuleList(layer() for _ in range(sizes.text_layers)))
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.read(self.embeddings.token_embedding(ids))

    def read(self, words: Tensor) -> Tensor:
        x = words + self.embeddings.position_embedding.weight[: words.shape[1]]
        for layer in self.encoder.layers:
            own, h = layer.self_attn, layer.layer_norm1(x)
            q, k, v = (
                part(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (own.q_proj, own.k_proj, own.v_proj)
            )
            x = x + own.out_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            h = layer.mlp.fc1(layer.layer_norm2(x))
            x = x + layer.mlp.fc2(h * torch.sigmoid(1.702 * h))  # CLIP's "quick" GELU
        return self.final_layer_norm(x)


def encode(encoder: nn.Module, chunks: list[Tensor]) -> Tensor:
    """Each prompt's ids to [prompts, tokens, width]: the last layer after its norm, with no padding mask."""
    states = encoder(torch.cat(chunks).to(next(encoder.parameters()).device))
    return stack_texts([state.flatten(0, 1) for state in states.split([len(ids) for ids in chunks])])


def stack_texts(texts: Sequence[Tensor]) -> Tensor:
    """Stack embeddings [..., tokens, width], repeating each to one length. Repeats do not change attention's result."""
    length = math.lcm(*(text.shape[-2] for text in texts))
    return torch.stack([torch.cat([text] * (length // text.shape[-2]), -2) for text in texts])
