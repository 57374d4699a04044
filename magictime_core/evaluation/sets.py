"""The sets of clips that are scored or compared, and the prompts that they were made from."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..diffusion.prompts import TAGS
from ..errors import MagicTimeError
from ..pipeline.prompt_lists import Prompt
from ..video.choice import even_frames
from ..video.clips import Clip
from ..video.read import probe, size_within, stream_frames
from ..video.recordings import find_clips, find_recordings
from ..video.score.measure import FRAMES
from ..video.write import read_settings

WITHOUT, WITH = "base", "adapters"  # the folders that `evaluate --out` writes for one set of adapters
RUN = r"\d{1,2}"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClipSet:
    """Clips by name: the path within the folder, less its suffix. Sets are paired by these names."""

    name: str
    clips: dict[str, Clip]


def find_sets(sources: Sequence[Path]) -> list[ClipSet]:
    """Each folder is a set, and the loose files together are one more."""
    sources = list({side.resolve(): side for source in sources for side in _sides(source)}.values())
    folders = [source for source in sources if source.is_dir()]
    sets = [_folder_set(name, folder) for name, folder in zip(distinct_names(folders), folders)]
    if files := [clip for source in sources if source not in folders for clip in find_clips(source)]:
        sets.append(ClipSet("(files)", dict(zip(distinct_names([clip.path for clip in files]), files))))
    return sets


def subject(name: str) -> str:
    """A clip's name without its run. In ChronoMagic-Bench's layout, 1/rose and 2/rose are runs of one prompt."""
    return re.sub(f"^{RUN}/", "", name)


def prompts_of(clips: ClipSet, prompts: Sequence[Prompt]) -> dict[str, str]:
    """Each clip's prompt, where known: the list's by name, else the one recorded in the clip, else by position."""
    named = {prompt.name: prompt.text for prompt in prompts if prompt.name}
    subjects = list(dict.fromkeys(map(subject, clips.clips)))
    in_order = not named and len(subjects) == len(prompts)
    placed = {name: prompt.text for name, prompt in zip(subjects, prompts) if in_order}
    found = {
        name: named.get(name.rpartition("/")[2]) or _recorded_prompt(clip) or placed.get(subject(name))
        for name, clip in clips.clips.items()
    }
    return {name: text for name, text in found.items() if text}


def warn_of_unused(prompts: Sequence[Prompt], sets: Sequence[ClipSet]) -> None:
    used = {text for clips in sets if prompts for text in prompts_of(clips, prompts).values()}
    if unused := [prompt.name or prompt.text for prompt in prompts if prompt.text not in used]:
        log.warning(
            "%d of the %d in --prompts belong to no clip, such as %r. To match one, give the clip's name as videoid.",
            *(len(unused), len(prompts), unused[0]),
        )


def sample_frames(clip: Clip, longest: int) -> np.ndarray:
    """The frames that are scored: at most sixteen, from the first to the last, uncropped."""
    info = probe(clip)
    if info.frames < 2:
        raise MagicTimeError(f"{clip} has only one frame, so nothing in it can change.")
    chosen = even_frames(info.times, min(FRAMES, info.frames))
    return np.stack(list(stream_frames(clip, size_within(info, longest), chosen, rough=True)))


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them all apart."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    for depth in range(1, max(map(len, parts), default=0)):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]


def _sides(source: Path) -> list[Path]:
    """Each method in a folder of METHOD/RUN/CLIP is a set. A mean over them all would say nothing about any."""
    folders = sorted(_subfolders(source), key=lambda folder: (folder.name != WITHOUT, folder.name))
    methods = [folder for folder in folders if folder.name in (WITHOUT, WITH) or _holds_runs(folder)]
    if len(methods) < 2:
        return [source]
    for clip in find_recordings(source, one_scene=False).clips:
        if not any(clip.path.is_relative_to(method) for method in methods):
            log.warning("%s is left out: it belongs to none of the methods in %s.", clip, source)
    return methods


def _holds_runs(folder: Path) -> bool:
    runs = _subfolders(folder)
    return (folder / "1") in runs and all(re.fullmatch(RUN, run.name) for run in runs)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*") if path.is_dir()]


def _folder_set(name: str, folder: Path) -> ClipSet:
    clips = find_clips(folder, one_scene=False)
    if not clips:
        raise MagicTimeError(f"{folder} holds no videos.")
    paths = [Path(name) if clip.path == folder else clip.path.relative_to(folder) for clip in clips]
    return ClipSet(name, dict(zip(_without_suffixes(paths), clips)))


def _without_suffixes(paths: Sequence[Path]) -> list[str]:
    """A suffix stays where it is all that tells two clips apart."""
    short = [(path.parent / path.stem).as_posix() for path in paths]
    uses = Counter([*short, *(path.as_posix() for path in paths)])
    return [name if uses[name] == 1 else path.as_posix() for name, path in zip(short, paths)]


def _recorded_prompt(clip: Clip) -> str | None:
    try:
        text = (read_settings(clip.path) or {}).get("prompt")
    except MagicTimeError:
        return None  # it is reported as unreadable where it is scored
    return text.removeprefix(f"{TAGS}, ") if isinstance(text, str) else None
