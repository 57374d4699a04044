"""Generating clips with any backbone: from pictures or footage, the best of several seeds, and chapter on chapter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..backbones.base import Backbone, Images, as_bytes
from ..backbones.spec import ModelSpec
from ..diffusion.keyframes import Keyframes, corrected, with_keyframes
from ..diffusion.solvers import SOLVERS, Denoiser, Observer, solve
from ..diffusion.steps import Step
from ..util.devices import if_memory_runs_out
from ..video.score.measure import measure
from .inputs import as_pixels, with_frames
from .options import Request, with_seed
from .settings import prompts_for, settings_for, steps_for


@dataclass(frozen=True)
class Generated:
    """One clip, as it leaves the model."""

    latents: Tensor
    frames: np.ndarray  # bytes [frames, height, width, 3]


AnyClip = TypeVar("AnyClip", bound=Generated)


def as_frames(pixels: Tensor) -> np.ndarray:
    return as_bytes(pixels).movedim(1, -1).contiguous().cpu().numpy()


def unobserved(*_: Tensor) -> None:
    pass


def draw_noise(spec: ModelSpec, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """On the CPU, so that a seed means the same on any device."""
    if spec.noise_by_frame:
        return torch.randn(shape[1], shape[0], *shape[2:], generator=generator).transpose(0, 1)
    return torch.randn(shape, generator=generator)


@torch.no_grad()
def sample(
    backbone: Backbone,
    request: Request,
    previous: Generated | None = None,
    observe: Observer = unobserved,
    noise: Tensor | None = None,
) -> Tensor:
    """The latents of one clip, which starts where `previous` ends. A plain request gives the paper's sampler."""
    spec, settings, experts = backbone.spec, settings_for(request, backbone.spec), steps_for(request, backbone.spec)
    shape, generator = spec.latent_shape(settings.frames, settings.width, settings.height), torch.Generator()
    generator.manual_seed(request.seed)

    def new_noise() -> Tensor:
        return draw_noise(spec, shape, generator).to(backbone.device)

    request, sigma = with_frames(request, settings), experts[0][0].sigma
    images, keyframes = encode_pictures(backbone, request, previous)
    x = new_noise() if noise is None else noise.to(backbone.device)
    if request.restyle is not None or keyframes:
        guess = torch.zeros_like(x) if request.restyle is None else backbone.encode(as_pixels(request.restyle)).to(x)
        x = corrected(guess, keyframes) + sigma * x
    else:
        x = x / spec.schedule.input_scale(sigma)  # the network's first input is pure noise

    conditions = backbone.condition(prompts_for(request, spec, backbone.tags), images, shape[1])
    solver = SOLVERS[settings.solver](new_noise)

    def run_expert(x: Tensor, steps: list[Step]) -> Tensor:
        return backbone.with_denoiser(
            conditions, x, steps, lambda denoise: solve(held(denoise, keyframes), x, steps, solver, observe)
        )

    x = reduce(run_expert, experts, x)
    return with_keyframes(x, {0: images["first_frame"][0, :, 0]}) if "first_frame" in images else x


def held(denoise: Denoiser, keyframes: Keyframes) -> Denoiser:
    return lambda x, step: corrected(denoise(x, step), keyframes)


def encode_pictures(backbone: Backbone, request: Request, previous: Generated | None) -> tuple[Images, Keyframes]:
    """A model that learned to take pictures is given them. Any other is held to them as keyframes."""
    spec, frames = backbone.spec, settings_for(request, backbone.spec).frames
    start, end = (as_pixels(each) if each is not None else None for each in (request.start_image, request.end_image))
    start = as_pixels(previous.frames[-1]) if previous and spec.temporal_ratio > 1 else start
    if spec.image_input:
        return {} if start is None else backbone.encode_images(start, end, frames), {}
    pictures = {number: picture for number, picture in ((0, start), (frames - 1, end)) if picture is not None}
    keyframes = {number: backbone.encode(picture[None])[:, 0] for number, picture in pictures.items()}
    if previous and start is None:  # each frame has a latent of its own, which spares a round trip through the VAE
        keyframes = {0: previous.latents[:, -1], **keyframes}
    return {}, {number: latent.to(backbone.device, torch.float32) for number, latent in keyframes.items()}


def generate_clip(
    backbone: Backbone, request: Request, previous: Generated | None = None, observe: Observer = unobserved
) -> Generated:
    own = settings_for(request, backbone.spec)
    size = f"{own.frames} frames of {own.width}x{own.height}"
    with if_memory_runs_out(f"The device {backbone.device} ran out of memory for {size}. Choose a smaller size."):
        latents = sample(backbone, request, previous, observe)
        return Generated(latents, as_frames(backbone.decode(latents)))


def best_clip(
    backbone: Backbone, request: Request, previous: Generated | None = None, observe: Observer = unobserved
) -> tuple[Generated, dict[int, float]]:
    request = with_frames(request, settings_for(request, backbone.spec))  # files are read once for all seeds
    return best_of(request, lambda rival: generate_clip(backbone, rival, previous, observe))


def best_of(request: Request, generate: Callable[[Request], AnyClip]) -> tuple[AnyClip, dict[int, float]]:
    """The best of `best_of` seeds, from the request's upwards, and each one's score if there was a choice."""
    if request.best_of == 1:
        return generate(request), {}
    scores = {}
    for rival in (with_seed(request, offset) for offset in range(request.best_of)):
        clip = generate(rival)
        scores[rival.seed] = measure(clip.frames).score
        if winning_seed(scores) == rival.seed:
            winner = clip
    return winner, scores


def winning_seed(scores: dict[int, float]) -> int:
    return max(scores, key=scores.__getitem__)


def describe_scores(scores: dict[int, float]) -> str:
    listed = ", ".join(f"seed {seed}: {score:.3f}" for seed, score in scores.items())
    return f"Scores: {listed}. Seed {winning_seed(scores)} is kept."


def chapters_of(request: Request) -> Iterator[Request]:
    """The start picture opens the first chapter, the end picture closes the last, and each has seeds of its own."""
    for number, prompt in enumerate((request.prompt, *request.then)):
        yield replace(
            with_seed(request, number * request.best_of),
            prompt=prompt,
            then=(),
            start_image=request.start_image if number == 0 else None,
            end_image=request.end_image if number == len(request.then) else None,
        )
