"""From samples to the denoising loss (the paper's eq. 3)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magictime_core.backbones.base import Images
from magictime_core.backbones.local import Conditioning, LocalBackbone
from magictime_core.backbones.sd15.text import stack_texts
from magictime_core.diffusion.progress import NO_PROGRESS
from magictime_core.util.threads import ahead

from .cache import Cache, digest, share_out
from .cuda_graphs import GraphedLoss
from .footage import Footage
from .meter import counted
from .samples import Batch

# The weight of the error that all frames of a clip share. It is mostly the guess at which scene this is, and would
# drown what a clip has to teach: how its frames differ. The best prediction is the same at any weight.
SHARED_ERROR = 0.05


class Embeddings:
    """The output of a frozen text encoder. `encoder` identifies it, and the adapter in it."""

    def __init__(self, cache: Cache, encoder: str) -> None:
        self.cache, self.encoder = cache, encoder

    def missing(self, captions: Sequence[str]) -> list[str]:
        return [caption for caption in captions if digest(self.encoder, caption) not in self.cache]

    @torch.no_grad()
    def prepare(self, backbone: LocalBackbone, captions: Sequence[str]) -> None:
        def encode(share: Sequence[str]) -> None:
            missing = self.missing(share)
            for caption in counted("Encoding captions", missing, len(missing)):  # singly: no neighbour can matter
                self.cache[digest(self.encoder, caption)] = backbone.encode_text([caption])[0]

        share_out(encode, captions)

    def __getitem__(self, captions: Sequence[str]) -> Tensor:
        return stack_texts([self.cache[digest(self.encoder, caption)] for caption in captions])


class Inputs(NamedTuple):
    latents: Tensor
    noise: Tensor
    levels: Tensor
    text: Tensor | list[str]
    progress: Tensor
    images: Images
    weight: float


@dataclass(frozen=True)
class Objective:
    backbone: LocalBackbone
    footage: Footage
    embeddings: Embeddings | None  # None while the text encoder learns
    temporal: bool
    high_noise: float = 1.0
    autocast: bool = False
    weighted: bool = False  # by the schedule's `loss_weights` and `SHARED_ERROR`, which the paper does not use

    def losses(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        alone = self.backbone.device.type == "mps"  # torch can crash if two threads use Apple's GPU at once
        return map(self.loss, map(self.load, batches) if alone else ahead(self.load, batches))

    def load(self, batch: Batch) -> Inputs:
        views = [sample.view for sample in batch.samples]
        latents = self.footage.latents(views)
        images = self.footage.images(views) if self.backbone.spec.start_image == "required" else {}
        noise = np.empty(latents.shape, np.float32)
        for row, sample in zip(noise, batch.samples):
            np.random.default_rng(sample.noise_seed).standard_normal(dtype=np.float32, out=row)
        levels = torch.tensor([sample.level for sample in batch.samples]).clamp(max=1 - 2**-24)
        levels = self.backbone.spec.schedule.noisier(levels, self.high_noise)
        progress = torch.tensor([sample.progress or (NO_PROGRESS,) * latents.shape[2] for sample in batch.samples])
        captions = [sample.caption for sample in batch.samples]
        text = captions if self.embeddings is None else self.sent(self.embeddings[captions])
        tensors = self.sent(latents), self.sent(torch.from_numpy(noise)), self.sent(levels)
        images = {name: self.sent(each) for name, each in images.items()}
        return Inputs(*tensors, text, self.sent(progress), images, batch.weight)

    def sent(self, tensor: Tensor) -> Tensor:
        """A copy from pinned memory queues behind the GPU's work, where any other would wait for it."""
        device = self.backbone.device
        if device.type == "cuda" and tensor.is_cpu:
            with torch.cuda.device(device):  # a new thread starts on the first GPU
                return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    def loss(self, inputs: Inputs) -> Tensor:
        text = inputs.text if isinstance(inputs.text, Tensor) else self.backbone.encode_text(inputs.text)
        noisy, timesteps, target = self.backbone.spec.schedule.add_noise(
            inputs.latents.float(), inputs.noise, inputs.levels
        )
        # A graph works out its gradients before the loss is scaled, and in float16 they would vanish.
        graphable = self.backbone.cuda_graphs and self.backbone.dtype != torch.float16
        if graphable and noisy.is_cuda and torch.is_grad_enabled():
            return inputs.weight * self.graphed(noisy, timesteps, text, inputs.progress, target)
        return inputs.weight * self.error(noisy, timesteps, text, inputs.progress, target, **inputs.images)

    def error(
        self, noisy: Tensor, timesteps: Tensor, text: Tensor, progress: Tensor, target: Tensor, **images: Tensor
    ) -> Tensor:
        embed = self.backbone.embed_progress
        conditioning = Conditioning(text, **images, progress=embed(progress) if embed else None)
        with torch.autocast("cpu", torch.bfloat16, self.autocast):
            prediction = self.backbone.predict(noisy, timesteps, conditioning, self.temporal)
        error, weights = prediction.float() - target.float(), timesteps.new_ones(())
        if self.weighted:
            weights = self.backbone.spec.schedule.loss_weights(timesteps)
            if error.shape[2] > 1:
                error = error - (1 - SHARED_ERROR**0.5) * error.mean(2, keepdim=True)
        return (error.square().flatten(1).mean(1) * weights).mean()

    @cached_property
    def graphed(self) -> GraphedLoss:
        return GraphedLoss(self.error)
