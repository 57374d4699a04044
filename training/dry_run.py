"""What a run would learn from, clip by clip."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from magictime_core.video.choice import PROBABILITY, Strategy, likelier_strategy

from .config import Config
from .footage import Clip
from .model import Model
from .recipe import open_footage
from .samples import clip_views, held_out_clips

BUILT_IN_SHOWN = 3


def describe(number: int, clip: Clip, config: Config, frames: int) -> dict[str, Any]:
    strategy: Strategy = likelier_strategy(len(clip.cuts)) if clip.timelapse else "window"
    chance = PROBABILITY if clip.timelapse else 1.0
    if config.frame_choice != "dynamic":
        strategy, chance = config.frame_choice, 1.0
    return {
        "name": clip.name,
        "kind": "timelapse" if clip.timelapse else "ordinary",
        "frames": clip.frames,
        "cuts": list(clip.cuts),
        "size": list(clip.size),
        "strategy": strategy,
        "chance": chance,
        "indices": list(clip_views(number, clip, strategy, config, frames)[0].frames),
        "caption": clip.title if config.captions == "title" else clip.caption,
    }


def plan(config: Config) -> dict[str, Any]:
    """Checks everything that a run checks, but downloads no weights and writes nothing."""
    model = Model(config, torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        footage = open_footage(config, model, Path(scratch))
    held_out = held_out_clips(footage.clips, config)
    clips = [
        {**describe(number, clip, config, model.frames), "held_out": number in held_out}
        for number, clip in enumerate(footage.clips)
    ]
    return {
        "config": config.model_dump(mode="json"),
        "clips": clips,
        "skipped": getattr(footage, "skipped", {}),
        "cut_captions": model.cut_captions(footage.clips),
    }


def report(document: dict[str, Any]) -> str:
    config, clips, lines = document["config"], document["clips"], []
    for clip in clips if config["data"] else clips[:BUILT_IN_SHOWN]:
        notes = [
            f"{clip['kind']}, {clip['frames']} frames",
            f"cuts at {' '.join(map(str, clip['cuts']))}" if clip["cuts"] else "no cuts",
            "held out" if clip["held_out"] else "trains at {}x{}".format(*clip["size"]),
        ]
        repeats = " (some repeat, as the clip is short)" if len(clip["indices"]) > clip["frames"] else ""
        lines += [
            f"{clip['name']}: {', '.join(notes)}",
            f"  {clip['strategy']} ({clip['chance']:.0%}): {' '.join(map(str, clip['indices']))}{repeats}",
            f"  {clip['caption']}",
        ]
    lines += [f"{name}: skipped. {reason}" for name, reason in document["skipped"].items()]
    lines += [f"{name}: {note}" for name, note in document["cut_captions"].items()]
    counts = Counter(clip["strategy"] for clip in clips)
    counts.update({"held out": sum(clip["held_out"] for clip in clips), "skipped": len(document["skipped"])})
    lines.append(f"Clips: {len(clips)} ({', '.join(f'{name}: {count}' for name, count in counts.items())}).")
    stages = ", ".join(f"{kind} {config[kind]['steps']} steps of {config[kind]['batch']}" for kind in config["stages"])
    return "\n".join([*lines, f"Model {config['model']}, preset {config['preset']}: {stages}."])
