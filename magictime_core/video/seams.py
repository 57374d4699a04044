"""Making what a model drew agree with what is known better: a link with its keyframes, a second pass with the first."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .exposure import relative_light
from .flow import as_frame, as_picture, blurred, resized

CELLS = 32  # along each side of the pictures in which light is measured
NEIGHBOURHOOD = 5  # pixels over which two frames are compared
ALIKE, STEADY = 14.0, 8.0  # levels by which they may differ there: to lend each other detail, and to count as unchanged
MEMORY = 0.9  # the share of its detail that a pixel which has not changed takes from the frame before


def likeness(one: Tensor, other: Tensor, tolerance: float) -> Tensor:
    """For each pixel, 1 where two pictures show the same, falling to 0 where they do not."""
    return (-blurred((one - other).square().mean(1, keepdim=True), NEIGHBOURHOOD) / tolerance**2).exp()


def enlarged(picture: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(picture, like.shape[2:], mode="bicubic", antialias=picture.shape[3] > like.shape[3])


def between(link: np.ndarray, first: np.ndarray, last: np.ndarray) -> Iterator[np.ndarray]:
    """A link's frames without its two ends, at the size of the keyframes that those stand for.

    Each gets the light that lies between the keyframes', so no seam flashes and colour cannot drift. Wherever it still
    shows what an end shows, it also gets what that end lacks of its keyframe: the sharpness, and any shift.
    """
    keyframes = as_picture(first), as_picture(last)
    start, end = map(cells_of, keyframes)

    def levelled(number: int) -> Tensor:
        picture, wanted = as_picture(link[number]), start + (end - start) * number / (len(link) - 1)
        gains = np.exp(-relative_light(wanted, cells_of(picture)))
        return picture * torch.from_numpy(gains).float().view(1, 3, 1, 1)

    ends = levelled(0), levelled(len(link) - 1)
    errors = [keyframe - enlarged(each, keyframe) for keyframe, each in zip(keyframes, ends)]
    for number in range(1, len(link) - 1):
        picture, share = levelled(number), number / (len(link) - 1)
        alike = torch.cat([likeness(picture, each, ALIKE) for each in ends], 1)
        weights = alike * torch.tensor([1 - share, share]).view(2, 1, 1)
        weights = resized(weights * alike.amax(1) / (weights.sum(1) + 1e-9), first.shape[:2])
        yield as_frame(
            enlarged(picture, errors[0]).addcmul_(weights[:, 0], errors[0]).addcmul_(weights[:, 1], errors[1])
        )


def cells_of(picture: Tensor) -> np.ndarray:
    return F.adaptive_avg_pool2d(picture, CELLS).flatten(2).numpy()


def with_detail(small: np.ndarray, large: np.ndarray) -> Iterator[np.ndarray]:
    """The `small` frames, with only the detail that the `large` ones add. It stays put where nothing changes."""
    earlier: tuple[Tensor, Tensor] | None = None
    for picture, redrawn in zip(map(as_picture, small), map(as_picture, large)):
        shrunk = enlarged(redrawn, picture)
        # Where the second pass drew something else, its detail is that of another picture.
        detail = (redrawn - enlarged(shrunk, redrawn)) * resized(likeness(shrunk, picture, ALIKE), redrawn.shape[2:])
        if earlier:
            detail.lerp_(earlier[1], MEMORY * resized(likeness(picture, earlier[0], STEADY), detail.shape[2:]))
        earlier = picture, detail
        yield as_frame(enlarged(picture, redrawn) + detail)
