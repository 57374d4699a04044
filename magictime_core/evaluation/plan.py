"""Which of the paper's metrics to measure, decided before anything slow is loaded."""

from pathlib import Path
from typing import NamedTuple

from ..errors import MagicTimeError


class Wanted(NamedTuple):
    metric: str  # FID, FVD or CLIPSIM
    network: str | Path | None  # None for the standard one
    by_name: bool  # asked for by name, so that failing to measure it is an error


def plan_metrics(
    names: str | None, reference: bool, prompts: bool, image: str | None, video: Path | None, text: str | None
) -> list[Wanted]:
    """Those in `names`, or else all that the inputs allow."""
    networks = {"FID": image, "FVD": video, "CLIPSIM": text}
    possible = {"FID": reference, "FVD": reference, "CLIPSIM": prompts}
    named = set((names or "").upper().replace(",", " ").split()) - {"NONE", "SCORE", "AMPLITUDE", "COHERENCE"}
    if unknown := named - set(networks):
        raise MagicTimeError(f"There is no metric called {min(unknown).lower()}. Choose from fid, fvd, clipsim, none.")
    named |= {metric for metric, network in networks.items() if network}
    if named & {"FID", "FVD"} and not reference:
        raise MagicTimeError("FID and FVD measure the distance to real clips. Name a folder of them with --reference.")
    return [
        Wanted(metric, network, metric in named)
        for metric, network in networks.items()
        if metric in named or (names is None and possible[metric])
    ]
