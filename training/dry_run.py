"""What a run would learn from, clip by clip."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from magictime_core.dataset.location import source_folder, without_paths
from magictime_core.dataset.previews import sprite_sheet
from magictime_core.util.pages import write_page
from magictime_core.util.threads import ahead
from magictime_core.video.analysis import REASONS, analyse_thumbnails
from magictime_core.video.choice import PROBABILITY, Strategy, likelier_strategy
from magictime_core.video.read import probe, read_frames

from .config import Config
from .footage import Clip
from .meter import counted
from .model import Model
from .recipe import open_footage
from .samples import clip_views, held_out_clips
from .spans import shows_one_change
from .video_footage import THREADS, VideoFootage

BUILT_IN_SHOWN = 3
SHOWN_SIDE = 256


def describe(number: int, clip: Clip, config: Config, frames: int) -> dict[str, Any]:
    strategy: Strategy = likelier_strategy(len(clip.cuts)) if clip.timelapse else "window"
    chance, analysis = PROBABILITY if clip.timelapse else 1.0, clip.analysis
    if config.frame_choice == "uniform" or config.frame_choice == "window":
        strategy, chance = config.frame_choice, 1.0
    if config.recipe == "progress":
        strategy, chance = "uniform" if shows_one_change(clip) else "window", 1.0
    return {
        "name": clip.name,
        "kind": "timelapse" if clip.timelapse else "ordinary",
        "frames": clip.frames,
        "cuts": list(clip.cuts),
        "size": list(clip.size),
        "strategy": "change" if analysis and strategy == "uniform" else strategy,
        "chance": chance,
        "indices": list(clip_views(number, clip, strategy, config, frames)[0].frames),
        "caption": clip.title if config.captions == "title" else clip.caption,
        "dropped": analysis.dropped() if analysis else {},
        "notes": analysis.summary(config.clean) if analysis else [],
        "warning": analysis.warning if analysis else "",
    }


def plan(config: Config, with_page: bool = False) -> dict[str, Any]:
    """Checks everything that a run checks, but downloads no weights. The page goes into a temporary folder."""
    model = Model(config, torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch:
        footage = open_footage(config, model, Path(scratch))
    held_out = held_out_clips(footage.clips, config)
    clips = [
        {**describe(number, clip, config, model.frames), "held_out": number in held_out}
        for number, clip in enumerate(footage.clips)
    ]
    document = {
        "config": config.model_dump(mode="json"),
        "clips": clips,
        "skipped": getattr(footage, "skipped", {}),
        "cut_captions": model.cut_captions(footage.clips),
        "page": None,
    }
    if with_page and isinstance(footage, VideoFootage):
        shown = ahead(lambda number: pictures(footage, number, clips[number]), range(len(clips)), THREADS)
        players = list(counted("Reading the chosen frames", shown, len(clips)))
        page = Path(tempfile.mkdtemp(prefix="magictime-dry-run-"), "frames.html")
        values = document | {"skipped": skipped_without_paths(footage.skipped, config.data or Path())}
        write_page(page, "dry_run.html", title="What would be learned from", players=players, **values)
        document["page"] = str(page)
    return document


def skipped_without_paths(skipped: dict[str, str], data: Path) -> dict[str, str]:
    folder = (data.parent if data.is_file() else data).absolute()
    folders = folder, folder.resolve(), source_folder(folder)
    return {name: without_paths(reason, *folders) for name, reason in skipped.items()}


def pictures(footage: VideoFootage, number: int, described: dict[str, Any]) -> dict[str, Any]:
    """A clip's chosen frames as they train, and an example of each kind that was left out."""
    scale = min(1, SHOWN_SIDE / max(described["size"]))
    width, height = (round(side * scale) for side in described["size"])
    frames, source = footage.frames(number, described["indices"], (width, height)), footage.sources[number]
    described["notes"] += probe(source).warnings
    if described["kind"] == "timelapse" and described["strategy"] != "window":
        analysis = footage.clips[number].analysis or analyse_thumbnails(frames, len(frames), {})
        described["warning"] = analysis.warning_about(frames)
    longest = {key: max(stretches, key=np.ptp) for key, stretches in described["dropped"].items() if key != "damaged"}
    examples = {sum(stretch) // 2: REASONS[key] for key, stretch in longest.items()}
    left_out = sprite_sheet(read_frames(source, list(examples), (width, height), damaged={})) if examples else ""
    return {"sheet": sprite_sheet(frames), "left_out": left_out, "examples": examples, "width": width, "height": height}


def report(document: dict[str, Any]) -> str:
    config, clips, lines = document["config"], document["clips"], []
    for clip in clips if config["data"] else clips[:BUILT_IN_SHOWN]:
        notes = [
            f"{clip['kind']}, {clip['frames']} frames",
            f"cuts at {' '.join(map(str, clip['cuts']))}" if clip["cuts"] else "no cuts",
            "held out" if clip["held_out"] else "trains at {}x{}".format(*clip["size"]),
        ]
        repeats = " (some repeat, as the clip has too few)" if len(set(clip["indices"])) < len(clip["indices"]) else ""
        lines += [
            f"{clip['name']}: {', '.join(notes)}",
            f"  {clip['strategy']} ({clip['chance']:.0%}): {' '.join(map(str, clip['indices']))}{repeats}",
            *(f"  {note}" for note in clip["notes"]),
            *([f"  Warning: {clip['warning']}"] if clip["warning"] else []),
            f"  {clip['caption']}",
        ]
    lines += [f"{name}: skipped. {reason}" for name, reason in document["skipped"].items()]
    lines += [f"{name}: {note}" for name, note in document["cut_captions"].items()]
    counts = Counter(clip["strategy"] for clip in clips)
    counts.update({"held out": sum(clip["held_out"] for clip in clips), "skipped": len(document["skipped"])})
    counts.update("with a warning" for clip in clips if clip["warning"])
    lines.append(f"Clips: {len(clips)} ({', '.join(f'{name}: {count}' for name, count in counts.items())}).")
    stages = ", ".join(f"{kind} {config[kind]['steps']} steps of {config[kind]['batch']}" for kind in config["stages"])
    lines.append(f"Model {config['model']}, preset {config['preset']}: {stages}.")
    return "\n".join([*lines, *([f"See the frames: {Path(document['page']).as_uri()}"] if document["page"] else [])])
