"""Generating clips with any backbone: from pictures or footage, the best of several seeds, and in two passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..backbones.base import Backbone, Images, as_bytes
from ..backbones.spec import ModelSpec
from ..diffusion.keyframes import Keyframes, corrected, with_keyframes
from ..diffusion.solvers import SOLVERS, Denoiser, Observer, solve
from ..diffusion.steps import Step
from ..util.devices import if_memory_runs_out
from ..video.choice import distinct
from ..video.score.measure import measure
from ..video.seams import with_detail
from .inputs import as_pixels, with_frames
from .options import Keyframe, Request, with_seed
from .settings import prompts_for, second_pass, settings_for, steps_for


@dataclass(frozen=True)
class Generated:
    """One clip, as it leaves the model."""

    latents: Tensor
    frames: np.ndarray  # bytes [frames, height, width, 3]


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

    if previous and spec.temporal_ratio > 1:
        request = replace(request, start_image=previous.frames[-1])
    request, sigma = with_frames(request, settings), experts[0][0].sigma
    images, keyframes = encode_pictures(backbone, request, previous)
    keep = keeper(backbone, request, keyframes)
    x = new_noise() if noise is None else noise.to(backbone.device)
    if request.restyle is not None or keyframes:
        guess = torch.zeros_like(x) if request.restyle is None else backbone.encode(as_pixels(request.restyle)).to(x)
        x = corrected(guess, keyframes) + sigma * x
    else:
        x = x / spec.schedule.input_scale(sigma)  # the network's first input is pure noise

    conditions = backbone.condition(prompts_for(request, spec, backbone.tags), images, shape[1])
    solver = SOLVERS[settings.solver](new_noise)

    def held(denoise: Denoiser) -> Denoiser:
        return lambda x, step: keep(corrected(denoise(x, step), keyframes))

    def run_expert(x: Tensor, steps: list[Step]) -> Tensor:
        return backbone.with_denoiser(
            conditions, x, steps, lambda denoise: solve(held(denoise), x, steps, solver, observe)
        )

    x = reduce(run_expert, experts, x)
    return with_keyframes(x, {0: images["first_frame"][0, :, 0]}) if "first_frame" in images else x


def encode_pictures(backbone: Backbone, request: Request, previous: Generated | None) -> tuple[Images, Keyframes]:
    """A model that learned to take pictures is given them. Any other is held to them as keyframes."""
    spec, frames = backbone.spec, settings_for(request, backbone.spec).frames
    pictures = {number: as_pixels(each.picture) for number, each in numbered(request, frames).items()}
    if spec.image_input:
        return backbone.encode_images(pictures[0], pictures.get(frames - 1), frames) if pictures else {}, {}
    keyframes = {number: backbone.encode(picture[None])[:, 0] for number, picture in pictures.items()}
    if previous and 0 not in keyframes:  # each frame has a latent of its own, which spares a trip through the VAE
        keyframes = {0: previous.latents[:, -1], **keyframes}
    return {}, {number: latent.to(backbone.device, torch.float32) for number, latent in keyframes.items()}


def numbered(request: Request, frames: int) -> dict[int, Keyframe]:
    """Each picture by the number of its frame. Only the start and the end picture get the ends."""
    nearest = np.array([round(each.moment * (frames - 1)) for each in request.keyframe], int).clip(1, None)
    inner = dict(zip((np.array(distinct(nearest - 1, frames - 2)) + 1).tolist(), request.keyframe))
    ends = {0: Keyframe(request.start_image, 0.0), frames - 1: Keyframe(request.end_image, 1.0)}
    return inner | {number: each for number, each in ends.items() if each.picture is not None}


def keeper(backbone: Backbone, request: Request, keyframes: Keyframes) -> Callable[[Tensor], Tensor]:
    """What puts the kept part of the start picture into every frame of an estimate, so the rest is drawn to fit."""
    if request.keep is None or (request.start_image is None and not keyframes):
        return lambda denoised: denoised
    spec, frames = backbone.spec, settings_for(request, backbone.spec).frames
    if spec.temporal_ratio > 1:
        still = backbone.encode(as_pixels(request.start_image).expand(frames, -1, -1, -1)).to(backbone.device)
    else:  # a reversed film starts on its end picture
        still = keyframes[min(keyframes)][:, None]
    mask = -functional.max_pool2d(-torch.tensor(request.keep)[None].float() / 255, spec.spatial_ratio)
    return lambda denoised: denoised.lerp(still.to(denoised), mask.to(denoised))


def generate_clip(
    backbone: Backbone, request: Request, previous: Generated | None = None, observe: Observer = unobserved
) -> Generated:
    own = settings_for(request, backbone.spec)
    size = f"{own.frames} frames of {own.width}x{own.height}"
    with if_memory_runs_out(f"The device {backbone.device} ran out of memory for {size}. Choose a smaller size."):
        latents = sample(backbone, request, previous, observe)
        return Generated(latents, as_frames(backbone.decode(latents)))


def best_clip(
    backbone: Backbone,
    request: Request,
    previous: Generated | None = None,
    observe: Observer = unobserved,
    generate: Callable[[Backbone, Request, Generated | None, Observer], Generated] | None = None,
) -> tuple[Generated, dict[int, float]]:
    """The best of the request's seeds, upscaled if it asks for that, and each seed's score."""
    generate = generate or generate_clip
    small = with_frames(request, settings_for(request, backbone.spec))  # files are read once for all seeds
    clip, scores = best_of(small, lambda rival: generate(backbone, rival, previous, observe))
    if larger := second_pass(request, backbone.spec, clip.frames):
        seed = winning_seed(scores) if scores else request.seed
        larger = replace(larger, seed=seed, start_image=previous.frames[-1] if previous else request.start_image)
        redrawn = generate(backbone, larger, None, observe).frames
        clip = Generated(clip.latents, np.stack(list(with_detail(clip.frames, redrawn))))
    return clip, scores


def best_of(request: Request, generate: Callable[[Request], Generated]) -> tuple[Generated, dict[int, float]]:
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
