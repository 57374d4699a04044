"""`progress.html`: the previews side by side, the losses and the score, and how to use any step. It holds no paths."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from magictime_core.dataset.previews import sprite_sheet
from magictime_core.errors import MagicTimeError
from magictime_core.util.pages import write_page

from .history import Snapshot
from .meter import say
from .model import Model
from .record import PAGE, Record

MAX_SHOWN = 24  # snapshots, beside those whose adapters are kept
SHOWN_FRAMES, SHOWN_SIDE = 16, 256


def write_progress_page(record: Record, model: Model, running: tuple[str, int] | None = None) -> None:
    """`running` is the stage and step that training has come to."""
    history, config = record.history, model.config
    snapshots = shown(history.snapshots)
    previews: dict[tuple[str, bool], list[dict[str, Any]]] = defaultdict(list)
    for place, snapshot in enumerate(snapshots):
        for preview in snapshot.previews:
            player = player_for(record.out / snapshot.preview_file(preview.number))
            cell = {"snapshot": snapshot, "place": place, "score": preview.score, "player": player}
            previews[preview.prompt, preview.old].append(cell)
    scores = [{cell["place"]: cell["score"] for cell in cells} for cells in previews.values()]
    planned = {"+".join(kinds): config.stage(kinds[-1]).steps for kinds in config.groups()}
    values = {
        "running": running,
        "now": time.strftime("%Y-%m-%d %H:%M"),
        "planned": planned,
        "done": {name: stage["settings"]["steps"] for name, stage in record.finished().items()},
        "model": model.base["model"],
        "snapshots": snapshots,
        "previews": previews,
        "score_chart": chart(scores, from_zero=True),
        "loss_charts": {name: chart([curve, history.held_out.get(name, {})]) for name, curve in history.losses.items()},
        "held_out": any(history.held_out.values()) and ("frames" if history.held_out_frames else "clips"),
        "kept": [each for each in snapshots if each.kept and (record.out / each.folder).is_dir()],
        "options": generate_options(model),
    }
    try:
        write_page(record.out / PAGE, "training.html", title="Training progress", **values)
    except MagicTimeError as error:  # edited, or held open
        say_once(str(error))


say_once = lru_cache(maxsize=1)(say)


def generate_options(model: Model) -> str:
    """What makes a clip like the previews, beside the prompt and the adapters."""
    spec, defaults = model.spec, model.spec.defaults
    options = {
        f"--seed {model.config.seed}": model.config.seed,
        f"--frames {model.frames}": model.frames != defaults.frames,
        "--size {}x{}".format(*model.size): model.size != (defaults.width, defaults.height),
        "--start-image first.jpg": spec.start_image == "required",
        "--end-image last.jpg": spec.end_image == "required",
    }
    return " ".join(option for option, needed in options.items() if needed)


def shown(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    places = set(np.linspace(0, len(snapshots) - 1, MAX_SHOWN).round().astype(int).tolist())
    return [each for place, each in enumerate(snapshots) if each.kept or (each.previews and place in places)]


def player_for(path: Path) -> dict[str, Any] | None:
    try:
        return read_player(path, path.stat().st_mtime_ns)
    except OSError:  # the user may have cleared the previews away
        return None


@lru_cache(maxsize=256)
def read_player(path: Path, _modified: int) -> dict[str, Any]:
    """The attributes of a `frame-player`."""
    with Image.open(path) as gif:
        scale = min(1, SHOWN_SIDE / max(gif.size))
        width, height = (round(side * scale) for side in gif.size)
        frames = np.array([frame.convert("RGB").resize((width, height)) for frame in ImageSequence.Iterator(gif)])
    numbers = np.linspace(0, len(frames) - 1, SHOWN_FRAMES).round().astype(int)
    return {
        "sheet": sprite_sheet(frames[numbers], quality=85),
        "frames": " ".join(map(str, numbers)),
        "width": width,
        "height": height,
    }


def chart(curves: Sequence[Mapping[int, float]], from_zero: bool = False) -> dict[str, Any] | None:
    """The ends of the axes, and each curve's points with both axes running from 0 to 1."""
    points = [[(x, y) for x, y in sorted(curve.items()) if math.isfinite(y)] for curve in curves]
    if not any(points):
        return None
    xs, ys = zip(*(point for curve in points for point in curve))
    last, low, high = max(xs), 0 if from_zero else min(ys), max(ys)
    lines = [[(x / (last or 1), (y - low) / (high - low or 1)) for x, y in curve] for curve in points]
    return {"last": last, "low": low, "high": high, "lines": lines}
