"""Whole commands: how long they take to start and to load weights, and how they grow with the job."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from magictime_core.weights.models import MINI

from .measure import Row, time_calls, time_command


def loading() -> Row:
    import torch

    from magictime_core.backbones.loading import load_backbone
    from tests.conformance import kit

    files = kit.weights()
    paths = files["checkpoint"], files["motion_module"]

    def load() -> None:
        backbone = load_backbone("sd15", checkpoint=paths[0], motion_module=paths[1], dtype=torch.float16)
        for part in "denoiser", "text_encoder", "vae":
            getattr(backbone, part)

    read = time_calls(lambda: [len(path.read_bytes()) for path in paths], runs=1)
    return Row("loading 3.8 GB of weights, cached", "library", time_calls(load, runs=1), "reading the files", read)


def scaling(folder: Path) -> Iterator[Row]:
    """The usual job, and ten times it."""
    draft = "--model", "mini", "--preset", "draft"
    for count in 5, 50:
        listing = folder / f"{count}.txt"
        listing.write_text("".join(f"flower number {number} blooms\n" for number in range(count)), encoding="utf-8")
        timing = time_command("generate", "--prompts", listing, "--out", folder / str(count), *draft)
        yield Row(f"mini, {count} drafts from a list", "command", timing)
    for seconds in "10", "100":
        timing = time_command("generate", "a flower", "--seconds", seconds, "--out", folder / f"{seconds}.mp4", *draft)
        yield Row(f"mini, a draft stretched to {seconds} s", "command", timing)


def films(folder: Path, clip: Path) -> Iterator[Row]:
    """The client's order, and a short and a long film from one clip."""
    order = "--model", "mini", "--size", "1080x1920", "--seconds", "10", "--progress", "0 -> 1 @80% -> 1"
    for suffix in ".mp4", ".mov":
        timing = time_command("generate", "a red flower blooms", *order, "--out", folder / f"order{suffix}")
        yield Row(f"mini, ten seconds of 1080×1920 as {suffix}", "command", timing)
    for seconds in "10", "100":
        timing = time_command(
            "retime", clip, "--seconds", seconds, "--size", "512", "--out", folder / f"r{seconds}.mp4"
        )
        yield Row(f"retime to {seconds} s of 512×512", "command", timing)


def rows(quick: bool) -> Iterator[Row]:
    yield Row("--help", "command", time_command("--help", runs=3))
    yield Row("inspect, safetensors", "command", time_command("inspect", MINI / "checkpoint.safetensors", runs=3))
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        demo = time_command("generate", "a red flower blooms", "--model", "mini", "--out", clip, "--overwrite", runs=3)
        yield Row("the demo, start to finish", "command", demo)
        yield Row("extract, on that clip", "command", time_command("extract", clip, runs=3))
        if not quick:
            yield loading()
            yield from films(Path(folder), clip)
            yield from scaling(Path(folder))
