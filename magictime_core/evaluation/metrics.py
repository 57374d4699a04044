"""The paper's metrics: FID and FVD against a reference set, and CLIPSIM against the prompts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import MagicTimeError
from ..pipeline.prompt_lists import Prompt
from ..util.devices import choose_device
from ..video.score.measure import FRAMES
from .features import Features, cached_features
from .frechet import RESAMPLES, frechet
from .networks import Network, image_network, text_network, video_network
from .plan import Wanted
from .scores import Report, Scored, Track
from .sets import ClipSet, prompts_of

LOADERS: dict[str, Callable[..., Network]] = {"FID": image_network, "FVD": video_network, "CLIPSIM": text_network}


def add_metrics(
    report: Report,
    plan: Sequence[Wanted],
    prompts: Sequence[Prompt],
    device: str | None,
    cache: Path | None,
    track: Track,
) -> None:
    """A metric that cannot be had, offline for instance, is listed as skipped unless it was asked for by name."""
    target, cache = choose_device(device), cache or Path(torch.hub.get_dir()) / "magictime-features"
    for metric, source, by_name in plan:
        try:
            if metric == "CLIPSIM":
                texts = _all_prompts(report, prompts)
                _add_similarity(report, LOADERS[metric](source, target), texts, cache, track)
            else:
                _check_sizes(report)
                _add_distance(report, LOADERS[metric](source, target), cache, track)
        except MagicTimeError as error:
            if by_name:
                raise
            report.skipped[metric] = str(error)


def _add_distance(report: Report, network: Network, cache: Path, track: Track) -> None:
    assert report.reference
    reference = _features(report.reference, network, cache, track)
    sets = [(scored, _features(scored, network, cache, track)) for scored in report.sets]
    for scored, features in track(sets, f"{network.metric} and its interval"):
        scored.scores[network.metric] = frechet(features, reference)
    report.protocol[network.metric] = _protocol(network) | {
        "reference_clips": len(reference),
        "interval": f"1.96 standard errors, from {RESAMPLES} resamples of the clips of both sets",
    }


def _check_sizes(report: Report) -> None:
    for scored in filter(None, [*report.sets, report.reference]):
        if len(scored.clips) < 2:
            raise MagicTimeError(f"FID and FVD compare sets, and {scored.name} has only one readable clip.")


def _all_prompts(report: Report, prompts: Sequence[Prompt]) -> list[dict[str, str]]:
    """Each set's prompts by clip name. A clip without one is refused, as leaving it out would bias the mean."""
    found = [prompts_of(ClipSet(scored.name, scored.clips), prompts) for scored in report.sets]
    for scored, texts in zip(report.sets, found):
        if missing := [clip for name, clip in scored.clips.items() if name not in texts]:
            raise MagicTimeError(f"No prompt belongs to {missing[0]}. Give --prompts a table with its name as videoid.")
    return found


def _add_similarity(
    report: Report, network: Network, prompts: Sequence[dict[str, str]], cache: Path, track: Track
) -> None:
    assert network.embed_text
    values = []
    for scored, texts in zip(report.sets, prompts):
        features = zip(scored.clips, _features(scored, network, cache, track))
        with torch.inference_mode():
            values.append(
                {name: float((rows @ network.embed_text(texts[name]).cpu().numpy()).mean()) for name, rows in features}
            )
    protocol = _protocol(network) | {"text": "cut at the network's length; cosine, unscaled"}
    report.add(network.metric, values, protocol, lowest=-1)


def _features(scored: Scored, network: Network, cache: Path, track: Track) -> Features:
    clips = track(list(scored.clips.values()), f"{network.metric} features of {scored.name}")
    return Features([cached_features(network, clip, cache) for clip in clips])


def _protocol(network: Network) -> dict[str, Any]:
    return {
        "network": network.name,
        "weights": network.digest,
        "frames": f"{FRAMES}, evenly spaced over the whole clip, repeated if it is shorter",
        "size": f"{network.side}x{network.side}, from the central square",
    }
