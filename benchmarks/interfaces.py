"""The sampler node in a running ComfyUI: beside the command, and beside ComfyUI's own forward pass."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from magictime_core.generation import ModelChoice, load_generator
from magictime_core.weights.kinds import ADAPTER_KINDS
from tests.conformance import kit
from tests.harness.comfyui import FLOAT32, NEWEST, PACK, Graph, serve

from .measure import Row, Timing, time_calls

GPU = torch.cuda.is_available()
PROMPT = "a red flower blooms"
RUNS = 3
SEEDS = itertools.count()  # ComfyUI would answer a repeated workflow from its cache


@dataclass(frozen=True)
class Job:
    model: str
    side: int
    steps: int
    cfg: float = 8.0
    hosted: bool = False  # on ComfyUI's own forward pass and decoder
    strengths: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.model}, 16×{self.side}×{self.side}, {self.steps} steps"


def workflow(job: Job) -> Graph:
    graph, files = Graph(), ["motion_module", *(f"{kind}_adapter" for kind in ADAPTER_KINDS)]
    if job.model == "mini":
        model, clip, vae = graph.add("MagicModelLoader", 3, name="mini")
    else:
        model, clip, vae = graph.add("CheckpointLoaderSimple", 3, ckpt_name=kit.weights()["checkpoint"].name)
    inputs = dict.fromkeys(files, job.model) | {
        f"{kind}_strength": job.strengths.get(kind, 1) for kind in ADAPTER_KINDS
    }
    model, clip = graph.add("MagicAdapterLoader", 2, model=model, clip=clip, **inputs)
    if job.hosted:  # a patch that never acts, but makes the tuned pass give way
        idle = {"block_number": 3, "downscale_factor": 2, "start_percent": 1, "end_percent": 1}
        idle |= {"downscale_after_skip": True, "downscale_method": "bicubic", "upscale_method": "bicubic"}
        model = graph.add("PatchModelAddDownscale", model=model, **idle)
    prompts = {"prompt": PROMPT, "negative_prompt": "", "tags": "auto", "official": False}
    positive, negative = graph.add("MagicTextEncode", 2, clip=clip, **prompts)
    settings = {"width": job.side, "height": job.side, "frames": 16, "steps": job.steps, "cfg": job.cfg}
    links = {"model": model, "positive": positive, "negative": negative, "vae": vae}
    frames, _ = graph.add("MagicTimeSampler", 2, **links, **settings, seed=next(SEEDS))
    graph.add("PreviewAny", source=graph.add("GetImageSize", 3, image=frames)[0])
    return graph


def time_node(server: Any, jobs: list[Job]) -> Timing:
    """The first job warms up, and the others are timed."""
    queue = iter(jobs)
    timing = time_calls(lambda: server.run(workflow(next(queue))), runs=len(jobs) - 1)
    return replace(timing, peak=None)


def time_command(job: Job) -> Timing:
    """What `magictime generate` does for each prompt once the model is loaded, short of writing the file."""
    choice = ModelChoice("mini")
    if job.model == "release":
        files = kit.weights()
        adapters = files["adapter_s"].parents[1]
        choice = ModelChoice("sd15", None, files["checkpoint"], files["motion_module"], adapters=adapters)
    generator = load_generator(choice)
    request = generator.request(PROMPT, steps=job.steps, cfg=job.cfg, width=job.side, height=job.side)
    return time_calls(lambda: generator.generate(request), RUNS)


def offer_synthetic_release(models: Path) -> None:
    files = kit.weights()
    (models / "checkpoints").mkdir(exist_ok=True)
    (models / "checkpoints" / files["checkpoint"].name).symlink_to(files["checkpoint"])
    for folder in files["motion_module"].parents[1], files["adapter_s"].parents[1]:
        (models / "magictime" / folder.name).symlink_to(folder)


def rows(quick: bool) -> Iterator[Row]:
    if not (NEWEST / "main.py").is_file():
        yield Row("the nodes", "node", note="needs a ComfyUI: run `make test`, or set COMFYUI_PATH")
        return
    full_size = Job("release", 512, 25) if GPU else Job("release", 64, 1)
    jobs = [Job("mini", 96, 10, cfg=2), *([] if quick else [full_size])]
    with tempfile.TemporaryDirectory() as folder, serve(NEWEST, Path(folder), [] if GPU else FLOAT32) as server:
        seconds = float(re.findall(rf"([\d.]+) seconds: .*{PACK}", server.log)[0])
        yield Row("the pack's share of ComfyUI's start, to 0.1 s", "node", Timing(seconds, seconds))
        if not quick:
            offer_synthetic_release(server.models)
        for job in jobs:
            node = time_node(server, [job] * (RUNS + 1))
            yield Row(str(job), "node", node, "the command", time_command(job))
            hosted = time_node(server, [replace(job, hosted=True)] * (RUNS + 1))
            yield Row(str(job), "node", node, "ComfyUI's forward pass", hosted)
        step = replace(jobs[-1], steps=1)
        unchanged = time_node(server, [step] * 2)
        for kind in ADAPTER_KINDS:
            changed = time_node(server, [replace(step, strengths={kind: strength}) for strength in (0.9, 0.8)])
            yield Row(f"{step.model}, one step after a new {kind} strength", "node", changed, "no change", unchanged)
