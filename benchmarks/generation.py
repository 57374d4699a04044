"""Sampling beside diffusers' AnimateDiff, on the same random weights at SD1.5's size."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from magictime_core.ops import torch_ops
from magictime_core.pipeline.clips import best_clip, generate_clip
from magictime_core.pipeline.options import Request
from magictime_core.util.devices import choose_device
from magictime_core.weights.card import Architecture

from .measure import Row, Timing, time_calls
from .peer import RandomSD15, normalise_per_frame, peer_pipeline, peer_step

Shape = tuple[int, int, int]  # frames, width, height

DEVICE = choose_device()
GPU = DEVICE.type == "cuda"
DTYPE = torch.float16 if GPU else torch.float32
PAPER = Request("a red flower blooms", "worst quality", seed=0, steps=25, cfg=8, frames=16, size=512)
FRAMES, SIDE = (16, 512) if GPU else (4, 128)
VIDEO = replace(PAPER, frames=FRAMES, size=SIDE)
DRAFT = replace(VIDEO, preset="draft")
STEPS: list[Shape] = [(16, 512, 512), (16, 256, 256), (24, 512, 768), (16, 1024, 1024), (13, 648, 360)]
CPU_STEPS: list[Shape] = [(16, 128, 128), (16, 256, 256), (2, 512, 512)]
CALLS = {"runs": 3} if GPU else {"runs": 0}  # a CPU has nothing to compile, and takes a minute over a call
CAPS = {"4 GiB": (4, {}), "8 GiB at 1024 pixels": (8, {"size": 1024}), "8 GiB with --upscale 2": (8, {"upscale": 2})}


def label(shape: Shape) -> str:
    return "×".join(map(str, shape))


def step_inputs(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    frames, width, height = shape
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    latents, text = random(frames, 4, height // 8, width // 8), random(2, 77, 768)
    return latents.to(DEVICE, DTYPE), torch.tensor([500], device=DEVICE), text.to(DEVICE, DTYPE)


def free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def our_figures(shapes: list[Shape], videos: dict[str, Request]) -> tuple[dict[Any, Timing], Tensor]:
    """Each side is timed with the device to itself, so that its peak memory is its own."""
    backbone, timings = RandomSD15(Architecture(), DEVICE, DTYPE), {}
    for part in "denoiser", "text_encoder", "vae":
        getattr(backbone, part)
    for name, request in videos.items():
        timings[name] = time_calls(partial(generate_clip, backbone, request), **CALLS)
    for shape in shapes:
        step = partial(backbone.predictor(keep=True), *step_inputs(shape), shape[0], copies=2)
        timings[shape] = time_calls(step, **CALLS, warm_up=2 if GPU else 1)
    prediction = backbone.predictor(keep=True)(*step_inputs(shapes[0]), shapes[0][0], copies=2)
    if GPU:
        backbone.kept = None
        del step  # it holds derived weights and a CUDA graph
        without_triton = {"best_ops": lambda *_: torch_ops}
        with (
            patch.multiple("magictime_core.backbones.sd15.predictor", **without_triton),
            patch.multiple("magictime_core.backbones.sd15.backbone", **without_triton),
        ):
            timings["torch"] = time_calls(partial(generate_clip, backbone, PAPER), runs=1)
        timings |= {name: capped(backbone, *cap) for name, cap in CAPS.items()}
    return timings, prediction


def capped(backbone: RandomSD15, gibibytes: int, options: dict[str, Any]) -> Timing:
    backbone.kept = None
    free()
    torch.cuda.set_per_process_memory_fraction(min(1, gibibytes * 2**30 / torch.cuda.mem_get_info()[1]))
    try:
        return time_calls(partial(best_clip, backbone, replace(PAPER, steps=2, **options)), runs=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def peer_video(pipeline: Any) -> Tensor:
    """The prompts come already encoded, which favours the peer by a few milliseconds."""
    negative, positive = step_inputs(STEPS[0])[2].split(1)
    settings = {"num_inference_steps": VIDEO.steps, "guidance_scale": VIDEO.cfg, "decode_chunk_size": 4}
    size = {"num_frames": FRAMES, "width": SIDE, "height": SIDE}
    video = pipeline(prompt_embeds=positive, negative_prompt_embeds=negative, output_type="pt", **settings, **size)
    return video.frames.mul(255).byte().cpu()


def errors(unet: nn.Module, ours: Tensor, shape: Shape) -> str:
    inputs = step_inputs(shape)
    theirs = exact = peer_step(normalise_per_frame(unet), *inputs)
    if GPU:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = peer_step(unet.float(), *(tensor.float() for tensor in inputs))
    found = [((each.float() - exact).norm() / exact.norm()).item() for each in (ours, theirs)]
    return "error against diffusers in float32: ours {:.1e}, diffusers {:.1e}".format(*found)


@torch.no_grad()
def rows(quick: bool) -> Iterator[Row]:
    shapes = (STEPS if GPU else CPU_STEPS)[: 1 if quick else None]
    videos = {"whole video": VIDEO, "whole video, draft": DRAFT} if GPU or not quick else {}
    ours, prediction = our_figures(shapes, videos)
    free()
    pipeline = peer_pipeline(Architecture(), DEVICE, DTYPE)
    for shape in shapes:
        peer = time_calls(partial(peer_step, pipeline.unet, *step_inputs(shape)), **CALLS)
        yield Row(f"{label(shape)}, guided step", "library", ours[shape], "diffusers", peer)
    size = label((FRAMES, SIDE, SIDE))
    if videos:
        peer = time_calls(partial(peer_video, pipeline), runs=int(GPU))
        yield from (Row(f"{size}, {name}", "library", ours[name], "diffusers", peer) for name in videos)
    yield Row(
        f"{label(shapes[0])}, guided step",
        "library",
        ours[shapes[0]],
        note=errors(pipeline.unet, prediction, shapes[0]),
    )
    if not GPU:
        yield Row("full-size videos, torch.compile and memory caps", "library", note="needs an NVIDIA GPU")
        return
    video = f"{size}, whole video"
    yield Row(f"{video}, without Triton", "library", ours["torch"], "diffusers", peer)
    for name in CAPS:
        yield Row(f"two steps and decode, capped at {name}", "library", ours[name])
    del pipeline
    free()
    if quick:
        yield Row(f"{video}, beside torch.compile", "library", note="left out of a quick run")
    else:
        yield Row(video, "library", ours["whole video"], "diffusers, compiled", time_calls(compiled_peer(), runs=1))


def compiled_peer() -> Any:
    pipeline = peer_pipeline(Architecture(), DEVICE, DTYPE)
    pipeline.unet.compile()
    pipeline.vae.decoder.compile()
    return partial(peer_video, pipeline)
