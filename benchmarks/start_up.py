"""How long commands take to start, what the pack adds to ComfyUI's start, and loading weights."""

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


def rows(quick: bool) -> Iterator[Row]:
    yield Row("--help", "command", time_command("--help", runs=3))
    yield Row("inspect, safetensors", "command", time_command("inspect", MINI / "checkpoint.safetensors", runs=3))
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, "clip.mp4")
        demo = time_command("generate", "a red flower blooms", "--model", "mini", "--out", clip)
        yield Row("the demo, start to finish", "command", demo)
        yield Row("extract, on that clip", "command", time_command("extract", clip, runs=3))
        if not quick:
            yield loading()
