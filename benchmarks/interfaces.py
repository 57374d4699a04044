"""The sampler node in a running ComfyUI: beside the command, and beside ComfyUI's own forward pass."""

import gc
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from magictime_core import Pipeline
from magictime_core.weights.kinds import ADAPTER_KINDS
from magictime_core.weights.models import locate
from tests.conformance import kit
from tests.harness.comfyui import FLOAT32, NEWEST, PACK, Graph, Server, serve

from .measure import Row, Timing, time_calls
from .queueing import NO_COMFYUI, time_workflows, timing_of

GPU = torch.cuda.is_available()
PROMPT, STAGED = "a red flower blooms", "a red flower: a bud -> half open -> in bloom"
FEATURES = ("a LoRA", "a start picture", "stages", "the draft preset")
RUNS = 7
SEEDS = itertools.count()  # ComfyUI would answer a repeated workflow from its cache


@dataclass(frozen=True)
class Job:
    model: str
    side: int
    steps: int
    cfg: float = 8.0
    feature: str = ""
    hosted: bool = False  # on ComfyUI's own forward pass
    strengths: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.model}, 16×{self.side}×{self.side}, {self.steps} steps" + (self.feature and f", {self.feature}")

    @property
    def prompt(self) -> str:
        return STAGED if self.feature == "stages" else PROMPT

    @property
    def sampling(self) -> dict[str, Any]:
        preset = "draft" if self.feature == "the draft preset" else "standard"
        return {"frames": 16, "steps": self.steps, "cfg": self.cfg, "preset": preset}


def workflow(job: Job) -> Graph:
    graph, files = Graph(), ["motion_module", *(f"{kind}_adapter" for kind in ADAPTER_KINDS)]
    if job.model == "mini":
        model, clip, vae = graph.add("MagicModelLoader", 3, name="mini")
    else:
        model, clip, vae = graph.add("CheckpointLoaderSimple", 3, ckpt_name=kit.weights()["checkpoint"].name)
    if job.feature == "a LoRA":  # merged as it loads, so the command is timed without
        model = graph.add("LoraLoaderModelOnly", model=model, lora_name="style.safetensors", strength_model=0.5)
    strengths = {f"{kind}_strength": job.strengths.get(kind, 1) for kind in ADAPTER_KINDS}
    model, clip = graph.add(
        "MagicAdapterLoader", 2, model=model, clip=clip, **dict.fromkeys(files, job.model), **strengths
    )
    if job.hosted:  # a patch that never acts, but makes the tuned pass give way
        idle = {"block_number": 3, "downscale_factor": 2, "start_percent": 1, "end_percent": 1}
        idle |= {"downscale_after_skip": True, "downscale_method": "bicubic", "upscale_method": "bicubic"}
        model = graph.add("PatchModelAddDownscale", model=model, **idle)
    prompts = {"prompt": job.prompt, "negative_prompt": "", "tags": "auto", "official": False}
    positive, negative = graph.add("MagicTextEncode", 2, clip=clip, **prompts)
    links = {"model": model, "positive": positive, "negative": negative, "vae": vae}
    if job.feature == "a start picture":
        links["start_image"] = graph.add("EmptyImage", width=1024, height=768, batch_size=1, color=0x80A060)
    frames, _ = graph.add(
        "MagicTimeSampler", 2, **links, **job.sampling, width=job.side, height=job.side, seed=next(SEEDS)
    )
    graph.add("PreviewAny", source=graph.add("GetImageSize", 3, image=frames)[0])
    return graph


def pipeline_for(job: Job) -> Pipeline:
    if job.model == "mini":
        return Pipeline.from_pretrained("mini")
    files = kit.weights()
    parts = {name: files[name] for name in ("checkpoint", "motion_module")}
    return Pipeline.from_pretrained("sd15", **parts, adapters=files["adapter_s"].parents[1])


def command_seconds(pipeline: Pipeline, job: Job) -> float:
    """What `magictime generate` does for each prompt once the model is loaded, short of writing the file."""
    picture = np.full((768, 1024, 3), 128, np.uint8) if job.feature == "a start picture" else None
    return time_calls(lambda: pipeline(job.prompt, size=job.side, start_image=picture, **job.sampling), runs=0).seconds


def offer_synthetic_release(models: Path) -> None:
    files = kit.weights()
    (models / "checkpoints").mkdir(exist_ok=True)
    (models / "checkpoints" / files["checkpoint"].name).symlink_to(files["checkpoint"])
    for folder in files["motion_module"].parents[1], files["adapter_s"].parents[1]:
        (models / "magictime" / folder.name).symlink_to(folder)


def job_rows(server: Server, job: Job, features: tuple[str, ...], runs: int) -> Iterator[Row]:
    """Each side has the memory to itself: short of it, the node would rearrange its weights in every step."""

    def node(job: Job) -> Timing:
        return time_workflows(server, [workflow(job) for _ in range(runs + 1)])

    def command(job: Job) -> Timing:
        pipeline = pipeline_for(job)
        return timing_of([command_seconds(pipeline, job) for _ in range(runs + 1)])

    for each in (replace(job, feature=feature) for feature in ("", *features)):
        peer, logged = command(each), len(server.log)
        gc.collect()
        ours = node(each)
        path = "left the tuned path" if "not the tuned one" in server.log[logged:] else "tuned path"
        yield Row(str(each), "node", ours, "the command", peer, path)
        if not each.feature:
            yield Row(str(job), "node", ours, "ComfyUI's forward pass", node(replace(job, hosted=True)), path)


def strength_rows(server: Server, job: Job) -> Iterator[Row]:
    step = replace(job, steps=1)
    unchanged = time_workflows(server, [workflow(step) for _ in range(2)])
    for kind in ADAPTER_KINDS:
        changed = time_workflows(server, [workflow(replace(step, strengths={kind: each})) for each in (0.9, 0.8)])
        yield Row(f"{step.model}, one step after a new {kind} strength", "node", changed, "no change", unchanged)


def rows(quick: bool) -> Iterator[Row]:
    if not (NEWEST / "main.py").is_file():
        yield Row("the sampler", "node", note=NO_COMFYUI)
        return
    with tempfile.TemporaryDirectory() as folder, serve(NEWEST, Path(folder), [] if GPU else FLOAT32) as server:
        seconds = float(re.findall(rf"([\d.]+) seconds: .*{PACK}", server.log)[0])
        yield Row("the pack's share of ComfyUI's start, to 0.1 s", "node", Timing(seconds, seconds))
        (server.models / "loras").mkdir(exist_ok=True)
        shutil.copy(locate("mini").adapters["spatial"], server.models / "loras/style.safetensors")
        job = Job("mini", 96, 10, cfg=2)
        yield from job_rows(server, job, FEATURES, 1 if quick else RUNS)
        if not quick:
            offer_synthetic_release(server.models)
            job = Job("release", 512, 25) if GPU else Job("release", 64, 4)
            yield from job_rows(server, job, FEATURES[1:] if GPU else (), RUNS if GPU else 1)
        yield from strength_rows(server, job)
