"""Procedural pictures of a subject in a landscape, whose true progress is known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .shapes import Canvas, ellipse, ramp, shade
from .subjects import PAINTERS

SIZE = 96
FRAMES = 16
HORIZON = -0.72  # where subjects stand
SUBJECTS = tuple(PAINTERS)
COLOURS = {"red": (0.93, 0.17, 0.17), "yellow": (1.0, 0.80, 0.10), "blue": (0.16, 0.56, 1.0), "pink": (1.0, 0.40, 0.76)}

# Zenith, middle sky, horizon, sun, far hills, near hills, ground. The base sees blends of all looks but the
# last. Dusk is the look of the adapters' footage alone, so that stage S has something to learn.
LOOKS = {
    "noon": ("8fc4dc", "bfe0e8", "eef6ec", "ffffff", "a2c8bc", "74a892", "46785f"),
    "mist": ("a9adb5", "cbced2", "e9e8e4", "f8f8f4", "b0b4b4", "8a9492", "59635f"),
    "night": ("0d1428", "1b2a48", "3e5670", "dfe6ee", "293a54", "1b2a3e", "121c28"),
    "desert": ("7fa8b4", "d4cdb8", "f8dcb4", "fffaec", "c4a48c", "96786c", "5e4c48"),
    "lilac": ("4a4478", "8e88b4", "d0c8e0", "f8f4ff", "7c749c", "555078", "34324e"),
    "dusk": ("232a5c", "6f5f96", "fcc49c", "fff6dc", "84648a", "4a4470", "222c48"),
}
PALETTES = torch.tensor([[list(bytes.fromhex(colour)) for colour in look] for look in LOOKS.values()]) / 255


@dataclass(frozen=True)
class Scenes:
    """A batch of pictures to draw. Every field has one row for each."""

    subject: Tensor  # index into SUBJECTS
    colour: Tensor  # index into COLOURS
    progress: Tensor  # 0 to 1
    size: Tensor
    position: Tensor  # of the subject, from the picture's centre
    view: Tensor  # which stretch of the hills is behind it
    sun: Tensor
    palette: Tensor  # [n, 7, 3]

    def __len__(self) -> int:
        return len(self.subject)

    def __getitem__(self, rows: Tensor | slice) -> "Scenes":
        return Scenes(**{name: values[rows] for name, values in vars(self).items()})

    def to(self, device: torch.device) -> "Scenes":
        return Scenes(**{name: values.to(device) for name, values in vars(self).items()})

    def panned(self, travel: Tensor) -> "Scenes":
        """As seen by a camera that has moved to the right. The hills are further off, and move less."""
        return replace(self, position=self.position - travel, view=self.view + 0.6 * travel)


def joined(batches: Sequence[Scenes]) -> Scenes:
    return Scenes(**{name: torch.cat([vars(batch)[name] for batch in batches]) for name in vars(batches[0])})


def random_scenes(count: int, generator: torch.Generator, dusk: float = 1.0) -> Scenes:
    """`dusk` is the share of scenes that have the adapters' look."""

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, generator=generator)

    blend = torch.softmax(3 * torch.randn(count, len(LOOKS) - 1, generator=generator), dim=1)
    others = torch.einsum("nl,lpc->npc", blend, PALETTES[:-1])
    return Scenes(
        subject=torch.randint(len(SUBJECTS), (count,), generator=generator),
        colour=torch.randint(len(COLOURS), (count,), generator=generator),
        progress=uniform(-0.06, 1.06).clamp(0, 1),
        size=uniform(0.94, 1.04),
        position=uniform(-0.16, 0.16),
        view=uniform(-1.5, 1.5),
        sun=uniform(0.52, 0.72) * uniform(-1, 1).sign(),
        palette=torch.where(uniform(0, 1).view(-1, 1, 1) < dusk, PALETTES[-1], others),
    )


def landscape(canvas: Canvas, scenes: Scenes) -> None:
    zenith, middle, horizon, sun, far, near, ground = scenes.palette[..., None, None].unbind(1)
    x, y = canvas.x, canvas.y
    sky = torch.lerp(torch.lerp(horizon, middle, ramp(y, -0.42, 0.38)), zenith, ramp(y, 0.1, 1.05))
    canvas.pixels = sky.expand_as(canvas.pixels)
    disc = torch.hypot(x - scenes.sun.view(-1, 1, 1, 1), y + 0.17) - 0.15
    canvas.paint(disc - 0.08, sun, 0.35, blur=0.55)
    canvas.paint(disc, sun)
    along = x + scenes.view.view(-1, 1, 1, 1)
    canvas.paint(y + 0.34 - 0.07 * (3.1 * along).sin() - 0.03 * (6.3 * along + 1).sin(), far)
    canvas.paint(y + 0.50 - 0.06 * (2.3 * along + 2).sin(), near)
    canvas.paint(y - HORIZON - 0.10 + 0.07 * (x - scenes.position.view(-1, 1, 1, 1)) ** 2, ground)


def draw(scenes: Scenes, size: int = SIZE) -> Tensor:
    """Pictures [n, 3, size, size] in -1..1, on the scenes' device."""
    device = scenes.size.device
    axis = (torch.arange(size, device=device) + 0.5) * 2 / size - 1
    canvas = Canvas(
        torch.empty(len(scenes), 3, size, size, device=device), axis.view(1, 1, 1, -1), -axis.view(1, 1, -1, 1)
    )
    landscape(canvas, scenes)
    colours = torch.tensor(list(COLOURS.values()), device=device)[..., None, None]
    for index in scenes.subject.unique().tolist():
        rows = (scenes.subject == index).nonzero()[:, 0]
        some = scenes[rows]
        scale, position, progress = (values.view(-1, 1, 1, 1) for values in (some.size, some.position, some.progress))
        part = Canvas(canvas.pixels[rows], (canvas.x - position) / scale, (canvas.y - HORIZON) / scale)
        part.paint(ellipse(part.x, part.y + 0.03, 0.5, 0.08), shade(part.pixels, -0.3), blur=0.08)
        PAINTERS[SUBJECTS[index]](part, colours[some.colour], progress)
        canvas.pixels[rows] = part.pixels
    return canvas.pixels.clamp(0, 1) * 2 - 1


def drawn_in_batches(scenes: Scenes, device: torch.device) -> Iterator[Tensor]:
    batch = 16 if device.type == "cpu" else 1024  # a CPU's cache, or enough to keep a GPU busy
    for start in range(0, len(scenes), batch):
        yield draw(scenes[start : start + batch].to(device))


def as_bytes(pictures: Tensor) -> Tensor:
    """[..., 3, height, width] in -1..1 to bytes [..., height, width, 3], on the CPU."""
    return ((pictures.clamp(-1, 1) + 1) * 127.5).round().byte().movedim(-3, -1).cpu()
