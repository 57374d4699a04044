"""The paper's own cascade (eq. 4 to 7): grey difference proposes a cut, and CLIP confirms it."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageChops, ImageStat

from ..errors import MagicTimeError
from .cuts import SIMILARITY, Scan

PAPER_DIFFERENCE = 40.0  # θ; the paper's ϑ is the same as SIMILARITY
CLIP_MODEL = "openai/clip-vit-base-patch32"

Embedder = Callable[[np.ndarray], np.ndarray]


def find_paper_cuts(
    frames: Iterable[np.ndarray], embed: Embedder, difference: float = PAPER_DIFFERENCE, similarity: float = SIMILARITY
) -> Scan:
    """Both votes are needed, so embedding only the proposed frames gives the same cuts as embedding all."""
    scan = Scan()
    previous = None
    for number, frame in enumerate(frames):
        grey, embedding = Image.fromarray(frame).convert("L"), None
        previous_frame, previous_grey, previous_embedding = previous or (frame, grey, None)
        scan.scores.append(ImageStat.Stat(ImageChops.difference(previous_grey, grey)).mean[0])
        if scan.scores[-1] > difference:
            embedding = embed(frame)
            if embedding @ (embed(previous_frame) if previous_embedding is None else previous_embedding) < similarity:
                scan.cuts.append(number)
        previous = frame, grey, embedding
    return scan


@lru_cache(maxsize=1)
def clip_embedder(name: str = CLIP_MODEL) -> Embedder:
    """Unit-length embeddings from CLIP or another image model, given its name on the hub or its folder."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    try:
        processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise MagicTimeError(
            f"Cannot load the image model {name}: {str(error).splitlines()[0]} The default cascade needs no model."
        ) from error

    @torch.inference_mode()
    def embed(frame: np.ndarray) -> np.ndarray:
        pixels = processor(images=Image.fromarray(frame), return_tensors="pt").pixel_values.to(model.dtype)
        features = getattr(model, "get_image_features", model)(pixel_values=pixels)
        pooled = features if isinstance(features, torch.Tensor) else features.pooler_output
        return torch.nn.functional.normalize(pooled.float().flatten(), dim=0).numpy()

    return embed
