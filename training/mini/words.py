"""Mini's text encoder while it learns: CLIP's layers, on a token table of low rank."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from magictime_core.backbones.sd15 import text
from magictime_core.ops.weights import Layer
from magictime_core.weights.card import Architecture

RANK = 8
CAPTION_DROPOUT = 0.1
FILLERS = ", , , , a the of in"
LONGEST_PREFIX, LONGEST_SUFFIX = 14, 60


@cache
def token_row(caption: str) -> Tensor:
    return text.tokenize([(caption, 1.0)], cut=True)[0][0]


def token_rows(captions: Sequence[str]) -> Tensor:
    return torch.stack([token_row(caption) for caption in captions])


class Words(nn.Module):
    """Every token has a short code. Those of `known` tokens are learnt; the rest stay random, and so distinct."""

    codes: Tensor
    known: Tensor
    fillers: Tensor

    def __init__(self, sizes: Architecture, known: Tensor) -> None:
        super().__init__()
        clip: Layer = text.TextEncoder(sizes)
        del clip.embeddings.token_embedding
        nn.init.normal_(clip.embeddings.position_embedding.weight, std=0.1)
        self.clip = clip
        self.learnt = nn.Parameter(1.5 * torch.randn(len(known), RANK))
        self.right = nn.Parameter(torch.randn(RANK, sizes.text_width) / RANK)
        self.register_buffer("codes", (0.4 * torch.randn(text.END + 1, RANK)).index_fill(0, known, 0))
        self.register_buffer("known", known)
        self.register_buffer("fillers", token_row(FILLERS)[1 : 1 + len(FILLERS.split())])

    def left(self, tokens: Tensor) -> Tensor:
        return self.codes[tokens] + (tokens[..., None] == self.known).float() @ self.learnt

    def forward(self, tokens: Tensor) -> Tensor:
        return self.clip.read(self.left(tokens) @ self.right)

    def roughened(self, tokens: Tensor) -> Tensor:
        """Captions [n, variants, 77] as people write them: some dropped, some among words that mean nothing here."""

        def sometimes(share: float, longest: int) -> Tensor:
            chance, length = torch.rand(2, len(tokens), 1, 1, device=tokens.device)
            return (chance < share) * (1 + length * longest).long()

        words = tokens[..., 1:-1].masked_fill(sometimes(CAPTION_DROPOUT, 0) > 0, text.END)
        source = torch.arange(text.CHUNK, device=tokens.device) - sometimes(0.5, LONGEST_PREFIX)
        moved = words.gather(2, source.clamp(min=0).expand_as(words))
        end = (words != text.END).sum(2, keepdim=True) + sometimes(0.25, LONGEST_SUFFIX)
        unknown = torch.randint_like(source, text.START)
        filler = self.fillers[unknown % len(self.fillers)]
        padding = torch.where(torch.rand_like(source, dtype=torch.float32) < 0.3, filler, unknown)
        words = torch.where((source < 0) | ((moved == text.END) & (source < end)), padding, moved)
        return torch.cat([tokens[..., :1], words, tokens[..., -1:]], dim=2)

    def tensors(self) -> dict[str, Tensor]:
        """Under the names that follow `text_model.` in a checkpoint."""
        left = self.codes.index_copy(0, self.known, self.learnt)
        table = {"embeddings.token_embedding.left": left, "embeddings.token_embedding.right": self.right}
        return {**self.clip.state_dict(), **table}
