"""Cross-fades: stretches in which each frame is a mixture of two unrelated pictures."""

import numpy as np

from .resemblance import Looks, products

HALF_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
LEAST_SHARE = 0.25  # of each end in the middle frame
LEAST_EXPLAINED = 0.6  # of the middle frame by the two ends; motion within the shots accounts for the rest
MOST_CONTRAST = 0.3  # of the middle frame, from 0 for a true mixture to 1 for a frame as sharp as the ends
CAUTION = 0.6  # a shot changes more over many frames than over one, so a fade's ends must be still less alike


def find_fades(looks: Looks, similarity: float) -> list[tuple[int, int]]:
    """The first and last mixed frame of each cross-fade."""
    proposals = [proposal for half in HALF_LENGTHS for proposal in _mixtures(looks, half, similarity)]
    taken = np.zeros(len(looks.detail), bool)
    fades = []
    for _, before, after in sorted(proposals, reverse=True):
        if not taken[before + 1 : after].any() and _lasts(looks, before, after, CAUTION * similarity):
            first, last = _extent(looks, before, after)
            taken[first : last + 1] = True
            fades.append((first, last))
    return sorted(fades)


def _mixtures(looks: Looks, half: int, similarity: float) -> list[tuple[float, int, int]]:
    """Spans whose middle frame is a mixture of their ends, each with how clearly it is one.

    Mixing unrelated pictures lowers their contrast. Growth and camera motion also lead from one picture to another,
    but keep every frame as sharp as the ends.
    """
    span = 2 * half
    if len(looks.detail) <= span:
        return []
    energy, near = looks.strength**2, products(looks.detail[:-half], looks.detail[half:])
    aa, mm, bb = energy[:-span], energy[half:-half], energy[span:]
    am, mb, ab = near[:-half], near[half:], products(looks.detail[:-span], looks.detail[span:])
    alike = products(looks.structure[:-span], looks.structure[span:])
    with np.errstate(all="ignore"):
        of_a, of_b = np.array([am * bb - mb * ab, mb * aa - am * ab]) / (aa * bb - ab**2)  # least squares
        explained = (of_a * am + of_b * mb) / mm
        mixture = (of_a**2 * aa + 2 * of_a * of_b * ab + of_b**2 * bb) / (of_a + of_b) ** 2
        contrast = (mm - mixture) / ((of_a * aa + of_b * bb) / (of_a + of_b) - mixture)
        mixed = (np.minimum(of_a, of_b) > LEAST_SHARE) & (explained > LEAST_EXPLAINED) & (contrast < MOST_CONTRAST)
    shown = ~(looks.flat | looks.blank)
    found = np.flatnonzero(mixed & (alike < similarity) & shown[:-span] & shown[span:])
    return [(float(explained[start] * (1 - alike[start])), int(start), int(start) + span) for start in found]


def _lasts(looks: Looks, before: int, after: int, similarity: float) -> bool:
    """Whether the pictures stay unrelated a little further out, which flicker and passing shadows do not."""
    ends = [(max(before - step, 0), min(after + step, len(looks.detail) - 1)) for step in range(3)]
    return all(looks.unrelated(*pair, similarity) for pair in ends)


def _extent(looks: Looks, before: int, after: int) -> tuple[int, int]:
    """Fit a ramp to the way from one end to the other. Its foot and its top are the last and first pure frames."""
    details = looks.detail[before : after + 1] - looks.detail[before]
    progress = products(details, details[-1]) / products(details[-1], details[-1])
    frames = np.arange(len(progress))
    feet, tops = np.triu_indices(len(progress), 2)
    ramps = ((frames - feet[:, None]) / (tops - feet)[:, None]).clip(0, 1)
    ramps -= ramps.mean(1, keepdims=True)
    best = np.argmax(ramps @ progress / np.linalg.norm(ramps, axis=1))
    return before + int(feet[best]) + 1, before + int(tops[best]) - 1
