"""HDR video (ITU-R BT.2100), as phones record it, mapped to an ordinary screen."""

from functools import cache

import numpy as np

PQ, HLG = HDR_TRANSFERS = 16, 18  # H.273 codes
WHITE_NITS = 203  # diffuse white, from BT.2408
PEAK_NITS = 1000
KNEE = 0.5  # light below this share of white is shown as it is; the rest is compressed to leave room for highlights
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """16-bit BT.2020 RGB to 8-bit BT.709 RGB, a band of rows at a time to bound memory."""
    bands = np.array_split(pixels, 1 + pixels.size // 2**18)
    return np.concatenate([_to_screen(_nits(band, transfer) / WHITE_NITS) for band in bands])


def _nits(pixels: np.ndarray, transfer: int) -> np.ndarray:
    light = _linear_light(transfer)[pixels]
    return light if transfer == PQ else PEAK_NITS * light * (light @ BT2020_LUMA)[..., None] ** 0.2


@cache
def _linear_light(transfer: int) -> np.ndarray:
    """For each 16-bit level: PQ's light in nits, or HLG's scene light from 0 to 1."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        light = 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)


def _to_screen(light: np.ndarray) -> np.ndarray:
    light = (light @ BT2020_TO_BT709.T).clip(0)
    brightest = light.max(-1, keepdims=True).clip(KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    compressed = KNEE + (1 - KNEE) * excess / (1 + excess)
    return (255 * (light * compressed / brightest) ** (1 / 2.4)).round().astype(np.uint8)  # one gain keeps the hue
