"""Raw recordings with a known truth: a clean time-lapse, spoilt in the ways that a camera left alone spoils one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

NUISANCES = "night", "infrared", "flash", "fog", "hand", "person", "flicker", "drift", "auto", "shake", "bump", "shadow"
MARGIN = 0.86  # the camera sees this much of the source, which leaves room for it to move
SKIN = (224, 172, 140), (150, 100, 70), (92, 60, 44)


def to_linear(levels: np.ndarray) -> np.ndarray:
    return np.where(levels < 10.3, levels / 3294.6, ((levels / 255 + 0.055) / 1.055) ** 2.4)


LINEAR = to_linear(np.arange(256)).astype(np.float32)


def to_srgb(light: np.ndarray) -> np.ndarray:
    return np.where(light < 0.0031, light * 3294.6, 269.025 * np.maximum(light, 0.003) ** (1 / 2.4) - 14.025)


@dataclass
class Recording:
    """`progress`, `faults` and `moves` hold the truth for each photo. A fault is empty where the photo is usable."""

    source: Sequence[Image.Image]
    nuisances: Collection[str]
    seed: int
    count: int = 320
    side: int = 256

    def __post_init__(self) -> None:
        rng, count = np.random.default_rng(self.seed), self.count
        time, width, height = np.arange(count), *self.source[0].size
        self.size = (
            round(self.side * width / max(width, height) / 2) * 2,
            round(self.side * height / max(width, height) / 2) * 2,
        )
        start, stop = rng.uniform(0.08, 0.3) * count, rng.uniform(0.7, 0.92) * count
        self.progress = ((time - start) / (stop - start)).clip(0, 1) ** rng.uniform(0.8, 1.3)

        def wanted(name: str) -> bool:
            return name in self.nuisances

        def stretch(least: float, most: float) -> np.ndarray:
            """From 0 to 1 over a random stretch of the change, and NaN elsewhere."""
            first, length = int(rng.uniform(start, stop - most)), int(rng.uniform(least, most))
            return np.where((time >= first) & (time < first + length), (time - first + 0.5) / length, np.nan)

        self.hour = (time / (count / rng.uniform(5, 8)) + rng.random()) % 1
        daylight = ((rng.uniform(0.33, 0.4) - np.abs(self.hour - 0.5)) / rng.uniform(0.04, 0.08)).clip(0, 1)
        self.daylight = daylight if wanted("night") or wanted("infrared") else np.ones(count)
        self.infrared = (self.daylight < 0.4) & wanted("infrared")
        self.flash = (rng.random(count) < 0.012) & wanted("flash")
        self.fog = (
            np.nan_to_num(np.sin(np.pi * stretch(count / 30, count / 14))) * rng.uniform(0.5, 0.8) * wanted("fog")
        )
        self.hand = np.fmax(stretch(1, 4), stretch(2, 6)) if wanted("hand") else time * np.nan
        self.person = stretch(count / 25, count / 11) if wanted("person") else time * np.nan
        self.looks = rng.random(8)

        stops = rng.normal(0, rng.uniform(0.1, 0.4), (count, 1)) + rng.normal(0, 0.03, (count, 3))
        wander = np.sin(time / count * rng.uniform(2, 9) + rng.uniform(0, 6))[:, None] * [0.3, 0, -0.35]
        self.light = 2 ** (stops * wanted("flicker") + wander * wanted("drift"))
        self.moves = rng.normal(0, rng.uniform(1, 4) / 512, (count, 3)) * wanted("shake")  # across, down, turn
        for moment in rng.uniform(start, stop, rng.integers(1, 3) * wanted("bump")):
            self.moves[time >= moment] += rng.uniform(-1, 1, 3) * [0.022, 0.015, 0.025]

        faults = {
            "infrared": self.infrared,
            "night": self.daylight < 0.7,
            "flash": self.flash,
            "fog": self.fog > 0.15,
            "hand": np.isfinite(self.hand),
            "person": np.isfinite(self.person),
        }
        self.faults = np.select(list(faults.values()), list(faults), "")

    def clean(self, number: int, move: Sequence[float] = (0, 0, 0)) -> Image.Image:
        """What the camera would have seen without any nuisance but a move."""
        place = self.progress[number] * (len(self.source) - 1)
        earlier, later = self.source[int(place)], self.source[min(int(place) + 1, len(self.source) - 1)]
        picture = Image.blend(earlier, later, place % 1 if self.seed % 2 else round(place % 1))  # or held, as in a GIF
        step = MARGIN * picture.width / self.size[0] * np.exp(1j * move[2])
        corner = complex(*picture.size) / 2 + step * (complex(*move[:2]) * self.side - complex(*self.size) / 2)
        matrix = step.real, -step.imag, corner.real, step.imag, step.real, corner.imag
        return picture.transform(self.size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)

    def photos(self) -> Iterator[np.ndarray]:
        rng, (width, height) = np.random.default_rng(self.seed), self.size
        x, y = np.linspace(-1, 1, width, dtype="f4")[:, None], np.linspace(-1, 1, height, dtype="f4")[:, None, None]
        lamp, noise = np.exp(-(x**2) - y**2), rng.standard_normal((height + 64, width + 64, 3), np.float32)
        metered = LINEAR[np.asarray(self.clean(0))].mean()
        for number in range(self.count):
            picture = self.with_visitors(self.clean(number, self.moves[number]), number, rng)
            if fog := float(self.fog[number]):
                blurred = picture.filter(ImageFilter.GaussianBlur(fog * self.side / 80))
                picture = Image.blend(blurred, Image.new("RGB", self.size, (185, 188, 192)), fog * 0.8)
            light, day = LINEAR[np.asarray(picture)], self.daylight[number]
            gain = self.light[number] * (0.002 + day**2) * np.array([1.3, 1, 0.6]) ** (1 - day)
            if "auto" in self.nuisances:  # a meter that follows the subject, in thirds of a stop
                gain *= 2 ** (np.clip(np.round(3 * np.log2(metered / light.mean())), -3, 3) / 3)
            if "shadow" in self.nuisances:  # a window frame's, which crosses the scene every day
                light = light * (1 - 0.3 * np.exp(-(((x + y / 3 - 5 * (self.hour[number] - 0.5)) / 0.25) ** 2)))
            if self.infrared[number]:  # leaves are bright, and the camera's own lamp lights the middle
                light, gain = (
                    np.sqrt(light @ [[0.3], [0.7], [0]]) * lamp,
                    [1, 0.7, 1] if self.looks[7] < 0.3 else [1] * 3,
                )
            elif self.flash[number]:
                light = light * (2 + 7 * lamp)
            down, across = rng.integers(64, size=2)
            grain = noise[down : down + height, across : across + width] * np.float32(5 - 3 * day)
            yield (to_srgb(light * np.asarray(gain, np.float32)) + grain + 0.5).clip(0, 255).astype(np.uint8)

    def with_visitors(self, picture: Image.Image, number: int, rng: np.random.Generator) -> Image.Image:
        draw, (width, height), skin = ImageDraw.Draw(picture), self.size, SKIN[int(self.looks[0] * 3)]
        if np.isfinite(self.hand[number]):
            x, y = rng.uniform(0.3, 0.7, 2) * self.size
            draw.line((width * round(self.looks[1]), height * self.looks[2], x, y), skin, height // 7)
            draw.ellipse((x - height / 9, y - height / 9, x + height / 9, y + height / 9), skin)
        if np.isfinite(self.person[number]):  # who stands there, and sways a little
            x, half = width * (0.15 + 0.7 * self.looks[3] + rng.normal(0, 0.004)), width * 0.09
            draw.rounded_rectangle(
                (x - half, height * 0.35, x + half, height * 1.2), half / 2, tuple((self.looks[4:7] * 220).astype(int))
            )
            draw.ellipse((x - half / 2, height * 0.12, x + half / 2, height * 0.36), skin)
        return picture


def some_nuisances(seed: int) -> list[str]:
    """About half of them, with one kind of night at most."""
    chosen = [name for name, draw in zip(NUISANCES, np.random.default_rng([1, seed]).random(12)) if draw < 0.55]
    return [name for name in chosen if name != "night" or "infrared" not in chosen]
