"""The progress token: a learned embedding that tells each frame how far the change has come."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import MagicTimeError
from .curves import EVEN, Curve, parse_curve

Embed = Callable[[Tensor], Tensor]  # progress [...] to tokens [..., width]
CLIP_TOKENS = 77
T_IN_LINKS = 0.5  # an adapter T with no token shows a whole change in any clip, so between keyframes it is turned down
NO_PROGRESS = -1.0  # lies outside the table, so its token is zeros


def chosen_curve(text: str | None, tags: str, directed: bool) -> Curve | None:
    """None is no token. A clip is `directed` by stages or by footage, which say by themselves where each frame is."""
    curve = parse_curve(text) if text is not None else None if directed else EVEN
    return curve if tags else None


def look_up(table: Tensor, progress: Tensor) -> Tensor:
    """Interpolate in a table [knots, width], whose rows are the tokens at equal steps from 0 to 1."""
    knots = torch.arange(len(table), device=progress.device)
    shares = (1 - (progress[..., None] * (len(table) - 1) - knots).abs()).clamp(min=0)
    return shares @ table.to(shares)


@dataclass(frozen=True)
class ProgressToken:
    """The tables of the adapters T in use. Their mean counts, so a weaker adapter still asks for the same progress."""

    tables: tuple[tuple[Tensor, float], ...] = ()  # each with its adapter's strength

    def joined(self, table: Tensor, strength: float) -> "ProgressToken":
        return ProgressToken((*self.tables, (table, strength)))

    @property
    def strength(self) -> float:
        return sum(strength for _, strength in self.tables)

    def __bool__(self) -> bool:
        return self.strength > 0

    def __call__(self, progress: Tensor) -> Tensor:
        return torch.stack([look_up(table, progress) * share for table, share in self.tables]).sum(0) / self.strength


def tokens_for(embed: Embed, curve: Curve, frames: int, device: torch.device) -> Tensor:
    """[1, frames, width], for a clip of so many latent frames."""
    return embed(torch.from_numpy(curve.sample(frames)).float().to(device)[None])


def in_text(text: Tensor, tokens: Tensor | None) -> Tensor:
    """CLIP's text for each clip or frame, as [clips · frames, length, width] with tokens [clips, frames, width] in it.

    The token is added to the padding that ends each chunk. The text so keeps its length, and a token of zeros is none.
    """
    if tokens is None:
        return text
    rows = tokens.flatten(0, 1).to(text)
    last = torch.arange(text.shape[1], device=text.device) % CLIP_TOKENS == CLIP_TOKENS - 1
    return text.repeat_interleave(len(rows) // len(text), 0) + last[:, None] * rows[:, None]


@contextmanager
def in_patches(layers: Iterable[nn.Module], tokens: Tensor | None) -> Iterator[None]:
    """Add each frame's token to its patches, as a transformer's patch embedding makes them.

    Unlike a token in the text, this needs no mask, and also serves a model with one attention over text and video.
    """

    def add(_: nn.Module, inputs: tuple[Tensor, ...], patches: Tensor) -> Tensor:
        assert tokens is not None
        own = tokens.to(patches)
        if patches.ndim == 5:  # Wan: [clips, width, frames, rows, columns]
            if patches.shape[2] != own.shape[1]:
                raise MagicTimeError("Adapters that learned progress need the whole clip, not context windows of it.")
            return patches + own.transpose(1, 2)[..., None, None]
        if len(inputs) == 1:  # Open-Sora-Plan: [clips · frames, patches, width]
            return patches + own.flatten(0, 1)[:, None]
        text_length = inputs[0].shape[1]  # CogVideoX: [clips, text + frames · patches, width]
        each = (patches.shape[1] - text_length) // own.shape[1]
        return patches + nn.functional.pad(own.repeat_interleave(each, 1), (0, 0, text_length, 0))

    with ExitStack() as hooks:
        for layer in () if tokens is None else layers:
            hooks.enter_context(layer.register_forward_hook(add))
        yield
