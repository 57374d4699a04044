"""What the base learns with is what the product later loads."""

import random

import pytest
import torch

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.sd15 import text
from magictime_core.backbones.sd15.autoencoder import Autoencoder
from magictime_core.backbones.sd15.forward import Forward
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.unet import UNet
from training.mini.autoencoder import standardise
from training.mini.base import CARD, captioned_still, write_base
from training.mini.captions import STAGES
from training.mini.optimise import Budget, optimise
from training.mini.words import Words, token_rows

SIZES = CARD.architecture
CAPTIONS = ["a red flower blooms", "a blue tower is built, half built"]


@pytest.fixture
def words():
    torch.manual_seed(0)
    return Words(SIZES, token_rows(CAPTIONS).unique())


@pytest.mark.slow
def test_the_product_reads_prompts_as_training_did(words, tmp_path):
    write_base(tmp_path, Autoencoder(SIZES), words, UNet(SIZES), MotionNetwork(SIZES))
    prompts = [*CAPTIONS, "an unknown zebra"]
    loaded = load_backbone(str(tmp_path), device="cpu").encode_text(prompts)
    torch.testing.assert_close(loaded, words(token_rows(prompts)), atol=0.02, rtol=0)


def test_roughened_captions_are_whole_or_dropped(words):
    tokens = token_rows(CAPTIONS).expand(400, -1, -1)
    rough = words.roughened(tokens)

    def holds(row, original):
        return " ".join(map(str, original[1:][original[1:] != text.END].tolist())) in " ".join(map(str, row.tolist()))

    kept = torch.tensor([[holds(*pair) for pair in zip(rows, tokens[0])] for rows in rough])
    assert (kept[:, 0] == kept[:, 1]).all()
    assert kept.float().mean().item() == pytest.approx(0.9, abs=0.05)
    assert 0.2 < (rough == tokens).all(2).float().mean() < 0.5
    assert (rough[..., 0] == text.START).all() and (rough[..., -1] == text.END).all()


@torch.no_grad()
def test_standardising_the_latents_changes_no_picture():
    torch.manual_seed(0)
    vae, forward, pictures = Autoencoder(SIZES), Forward(), torch.randn(4, 3, 32, 32)
    latents = forward.encode(vae, pictures)[0]
    before = forward.decode(vae, latents)
    standardise(vae, latents, 3.0)
    latents = forward.encode(vae, pictures)[0]
    torch.testing.assert_close(torch.std_mean(latents, (0, 2, 3)), (torch.full((4,), 3.0), torch.zeros(4)))
    torch.testing.assert_close(forward.decode(vae, latents), before, atol=1e-4, rtol=0)


def test_a_still_is_at_the_stage_that_its_captions_blend_to():
    chance = random.Random(0)
    for _ in range(200):
        progress, pair, blend = captioned_still("flower", "red", chance.random(), chance)
        named = [[stage for stage, name in enumerate(STAGES["flower"]) if name in caption] for caption in pair]
        if len(named[0]) == 1:
            assert 2 * progress == pytest.approx((1 - blend) * named[0][0] + blend * named[1][0])
        elif named[0]:
            assert named[0][0] <= 2 * progress <= named[0][1]


def test_the_step_loop_finds_a_minimum():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimise("test", [weight], lambda: (weight - 1).square().sum(), Budget(steps=400, batch=1, learning_rate=0.05))
    assert weight.tolist() == pytest.approx([1, 1], abs=0.02)
