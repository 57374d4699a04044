"""A training step of each stage, beside diffusers with peft and cached latents, on random weights at SD1.5's size."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from magictime_core.backbones.sd15 import text
from magictime_core.video.write import write_video
from magictime_core.weights.card import Architecture
from magictime_core.weights.kinds import ADAPTER_KINDS, AdapterKind
from training import network
from training.cache import Cache, digest
from training.config import Config
from training.footage import View
from training.loop import take_step
from training.losses import Embeddings, Inputs, Objective
from training.mini.footage import example
from training.samples import Batch, Sample

from .generation import DEVICE, GPU, free
from .measure import Row, time_calls, time_process
from .peer import RandomSD15, peer_text_encoder, peer_unet

DTYPE = torch.bfloat16 if GPU else torch.float32
FRAMES, SIDE = (16, 512) if GPU else (4, 128)
CAPTION = "a red flower blooms"
STAGES = {"spatial": "S", "temporal": "T", "text": "text"}


def batch(kind: AdapterKind) -> tuple[Tensor, Tensor]:
    """Latents and text embeddings: one clip or, for stage S, as many stills."""
    clips, frames = (FRAMES, 1) if kind == "spatial" else (1, FRAMES)
    latents = torch.randn(clips, 4, frames, SIDE // 8, SIDE // 8, device=DEVICE)
    return latents, torch.randn(clips, 77, 768, device=DEVICE, dtype=DTYPE)


def our_step(kind: AdapterKind, frugal: bool = False) -> Callable[[], object]:
    backbone, config = RandomSD15(Architecture(), DEVICE, DTYPE), Config(gradient_checkpointing=frugal)
    learning = network.set_up(backbone, [kind], {}, config)
    optimiser = torch.optim.AdamW(network.named_parameters(learning).values(), fused=True)
    latents, embeddings = batch(kind)
    levels = torch.rand(len(latents), device=DEVICE)
    progress = torch.rand(len(latents), latents.shape[2], device=DEVICE)
    words = [CAPTION] if kind == "text" else embeddings
    inputs = Inputs(latents, torch.randn_like(latents), levels, words, progress, {}, 1.0)
    objective = Objective(backbone, None, None, temporal=kind != "spatial")  # type: ignore[arg-type]
    return lambda: take_step(optimiser, [objective.loss(inputs)], config.stage(kind), 0)


def with_lora(model: nn.Module, is_target: Callable[[str], bool]) -> list[nn.Parameter]:
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and is_target(name)]
    inject_adapter_in_model(LoraConfig(r=Config().temporal.rank, target_modules=names), model)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):  # diffusers calls proj_in(input=...), a keyword that peft's layer lacks
            layer.register_forward_pre_hook(lambda _, given, named: ((*given, *named.values()), {}), with_kwargs=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data = parameter.data.float()
    return parameters


class NoMotion(nn.Module):
    def forward(self, x: Tensor, **_: object) -> Tensor:
        return x


def peer_step(kind: AdapterKind) -> Callable[[], object]:
    unet = nn.Module.to(peer_unet(Architecture(), DEVICE), DTYPE)
    if kind == "text":
        encoder = peer_text_encoder(Architecture()).to(DEVICE, DTYPE)
        parameters = with_lora(encoder, lambda name: True)
    elif kind == "temporal":
        parameters = with_lora(unet, lambda name: "motion_modules" in name)
    else:
        for block in *unet.down_blocks, *unet.up_blocks:
            block.motion_modules = nn.ModuleList(NoMotion() for _ in block.motion_modules)
        parameters = with_lora(unet, lambda name: ".attn1." in name or ".attn2." in name)
    optimiser, (latents, embeddings) = torch.optim.AdamW(parameters, fused=True), batch(kind)
    timesteps, ids = torch.full((len(latents),), 500, device=DEVICE), text.tokenize([(CAPTION, 1)])[0].to(DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, DTYPE, enabled=GPU):
            context = encoder(ids).last_hidden_state if kind == "text" else embeddings
            prediction = unet(latents.to(DTYPE), timesteps, context.repeat_interleave(latents.shape[2], 0)).sample
        F.mse_loss(prediction.float(), latents).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def loader_row(folder: Path) -> Row:
    """One clip and its caption from the cache on disk, with their noise: the work that a thread does for each step."""
    cache = Cache(folder)
    cache.room = 0  # as when the clips outgrow memory
    footage = SimpleNamespace(latents=lambda views: cache["clip"][None])
    objective = Objective(RandomSD15(Architecture(), DEVICE, DTYPE), footage, Embeddings(cache, "clip"), True)
    cache["clip"], cache[digest("clip", CAPTION)] = torch.randn(4, 16, 64, 64), torch.randn(77, 768)
    load = partial(objective.load, Batch([Sample(View(0, ()), CAPTION, 0.5, 0)], 1.0))
    return Row("loading a batch of 16×512×512", "trainer", replace(time_calls(load, runs=20), peak=None))


def run_row(folder: Path, clips: int) -> Row:
    """From video files to three adapters."""
    for number in range(clips):
        write_video(folder / f"{number}.mp4", example("flower", "red", seed=number, size=96), 8)
        (folder / f"{number}.txt").write_text(CAPTION, encoding="utf-8")
    options = ["--model", "mini", "--data", folder, "--out", f"{folder}-out", "--steps", str(clips // 4)]
    timing = time_process([sys.executable, "training/run.py", *options])
    return Row(f"mini, a whole run on {clips} clips, {clips // 4} steps a stage", "trainer", timing)


def rows(quick: bool) -> Iterator[Row]:
    runs, warm_up = (5, 3) if GPU else (1, 1)
    if GPU:  # first, since it is all that a small card can run
        frugal = time_calls(our_step("temporal", frugal=True), runs, warm_up)
        yield Row("stage T step, with gradient checkpointing", "trainer", frugal)
    for kind in ("temporal",) if quick else ADAPTER_KINDS:
        timings = []
        for make in our_step, peer_step:
            free()
            timings.append(time_calls(make(kind), runs, warm_up))
        work = f"stage {STAGES[kind]} step, {FRAMES}×{SIDE}×{SIDE}"
        yield Row(work, "trainer", timings[0], "diffusers, peft", timings[1])
    if not GPU:
        yield Row("all stages at 16×512×512", "trainer", note="needs an NVIDIA GPU")
    with tempfile.TemporaryDirectory() as folder:
        yield loader_row(Path(folder))
        yield from (run_row(Path(folder, str(clips)), clips) for clips in ([] if quick else [8, 80]))
