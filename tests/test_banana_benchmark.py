"""The measure of the benchmark on photographs. The rest of it takes minutes, and a real VAE."""

import numpy as np
import pytest

from benchmarks.bananas import figures, fruit_colours

GREEN, YELLOW, BROWN = (130, 160, 50), (220, 190, 70), (70, 45, 30)


def clip(colours, length):
    frames = np.full((len(colours), 32, 64, 3), 255, np.uint8)
    frames[:, 12:20, :length] = np.array(colours)[:, None, None]
    return frames


@pytest.mark.parametrize(
    ("colours", "curve", "change", "wobble", "off"),
    [
        ([GREEN, YELLOW, BROWN], "even", 1, 0, 0),
        ([BROWN, YELLOW, GREEN], "reverse", -1, 0, 0),
        ([YELLOW] * 3, "0.5", 0, 0, 0),
        ([GREEN, BROWN, YELLOW], "even", 0.5, 0.5, 1 / 3),
    ],
)
def test_ripeness_is_read_from_the_fruit_whatever_its_size(colours, curve, change, wobble, off):
    reference = fruit_colours(clip([GREEN, YELLOW, BROWN], length=60))
    found = figures(clip(colours, length=20), curve, reference)
    assert [found[name] for name in ("Change", "Wobble", "Off")] == pytest.approx([change, wobble, off], abs=1e-6)
    assert (found["Colour error"] < 0.01) == (off == 0)
