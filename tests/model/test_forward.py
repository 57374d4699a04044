"""Our forward pass against diffusers' on the same weights, and the shortcuts that it takes against the long way."""

import pytest
import torch

from benchmarks.peer import RandomSD15, normalise_per_frame, peer_step, peer_unet, peer_vae
from magictime_core.backbones.sd15.forward import Forward
from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.backbones.sd15.text import stack_texts
from magictime_core.errors import MagicTimeError
from magictime_core.ops import torch_ops, winograd
from magictime_core.util.devices import if_memory_runs_out
from magictime_core.weights.card import Architecture

SIZES = Architecture((32, 64, 64), 2, 1, 2, (32, 32, 64, 64), 1, 32, 1, 2)
CPU, STEP = torch.device("cpu"), torch.tensor([500])


@pytest.fixture(scope="module")
def backbone():
    return RandomSD15(SIZES, CPU, torch.float32)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def predict(backbone, latents, timesteps, text, frames, **options):
    networks = backbone.denoiser.diffusion_model, backbone.denoiser.motion_module
    return Forward().unet(*networks, latents, timesteps, text, frames, **options)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(("frames", "height", "width"), [(4, 8, 8), (3, 9, 14), (1, 11, 8)])
def test_a_guided_step_is_diffusers(backbone, frames, height, width):
    peer = normalise_per_frame(peer_unet(SIZES, CPU))
    latents, text = torch.randn(frames, 4, height, width), torch.randn(2, 7, 32)
    for _ in range(2):  # the second time on kept weights
        assert_close(backbone.predictor(True)(latents, STEP, text, frames, 2), peer_step(peer, latents, STEP, text))


def test_the_vae_is_diffusers(backbone):
    peer, scale = peer_vae(SIZES, CPU), backbone.card.latent_scale
    pictures = torch.rand(2, 3, 24, 40) * 2 - 1
    latents = peer.encode(pictures).latent_dist.mode()
    assert_close(backbone.encode(pictures).transpose(0, 1), latents * scale)
    assert_close(backbone.decode(latents.transpose(0, 1) * scale), peer.decode(latents).sample)


def test_clips_in_a_batch_do_not_meet(backbone):
    latents, steps, text = torch.randn(6, 4, 8, 8), torch.tensor([10, 900]), torch.randn(2, 7, 32)
    alone = [predict(backbone, *each, 3) for each in zip(latents.split(3), steps.split(1), text.split(1))]
    assert_close(predict(backbone, latents, steps, text, 3), torch.cat(alone))


def test_copies_equal_repeated_inputs_with_a_timestep_and_a_text_for_each_frame(backbone):
    latents, steps, text = torch.randn(3, 4, 8, 8), torch.tensor([10, 500, 900]), torch.randn(6, 7, 32)
    repeated = predict(backbone, latents.repeat(2, 1, 1, 1), steps.repeat(2), text, 3)
    assert_close(predict(backbone, latents, steps, text, 3, copies=2), repeated)


def test_a_text_reads_the_same_beside_a_longer_one(backbone):
    latents, short, long = torch.randn(2, 4, 8, 8), torch.randn(4, 32), torch.randn(6, 32)
    both = predict(backbone, latents, STEP, stack_texts([short, long]), 2, copies=2)
    assert_close(both, torch.cat([predict(backbone, latents, STEP, text[None], 2) for text in (short, long)]))


def test_frame_attention_in_parts(monkeypatch):
    qkv = torch.randn(6, 5, 3 * 16)
    whole = torch_ops.frame_attention(qkv, 3, 2)
    monkeypatch.setattr(torch_ops, "MAX_HEADS", 4)
    assert_close(torch_ops.frame_attention(qkv, 3, 2), whole)


def test_kept_weights_do_not_outlive_a_change():
    backbone, inputs = RandomSD15(SIZES, CPU, torch.float32), (torch.randn(2, 4, 8, 8), STEP, torch.randn(1, 7, 32), 2)
    before = backbone.predictor(True)(*inputs)
    for layer in backbone.targets("temporal").values():
        layer.weight.mul_(2)
    after = backbone.predictor(True)(*inputs)
    assert_close(after, predict(backbone, *inputs))
    assert not torch.allclose(before, after, atol=1e-2)


def test_attention_in_slices_is_attention(monkeypatch):
    monkeypatch.setattr(torch_ops, "MAX_SCORES", 2 * 3 * 7 * 4)
    q, k, v = torch.randn(2, 3, 10, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 8)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(torch_ops.attention_in_slices(q, k, v), wanted)


@pytest.mark.parametrize("seed", range(6))
def test_every_way_to_convolve_agrees(seed, monkeypatch):
    monkeypatch.setattr(winograd, "BATCH", 5 + 20 * seed)
    frames, height, width = torch.randint(1, 24, (3,), generator=torch.Generator().manual_seed(seed)).tolist()
    x, weight = torch.randn(1 + frames // 4, height, width, 192), torch.randn(224, 192, 3, 3) / 64
    wanted = torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1)
    for least in 0, float("inf"):
        monkeypatch.setattr(winograd, "MIN_PIXELS", least)
        assert_close(torch_ops.convolve(x, weight), wanted)


@pytest.mark.parametrize("values", [1, 5000, 11_000])
@pytest.mark.parametrize("texts", [2, 6])
def test_working_in_pieces_changes_nothing(backbone, monkeypatch, values, texts):
    inputs = torch.randn(3, 4, 9, 8), STEP, torch.randn(texts, 7, 32), 3
    monkeypatch.setattr("magictime_core.backbones.sd15.forward.PIECE_VALUES", values)
    monkeypatch.setattr("magictime_core.backbones.sd15.forward.PIECE_ROWS_PER_THREAD", 0)
    assert_close(backbone.predictor(True)(*inputs, 2), predict(backbone, *inputs, copies=2))


def test_more_frames_than_the_motion_module_has_positions_for(backbone):
    unet, motion = backbone.denoiser.diffusion_model, MotionNetwork(SIZES, max_frames=24)
    with pytest.raises(MagicTimeError, match="1 to 24 frames, not 25"):
        Forward().unet(unet, motion, torch.randn(25, 4, 8, 8), STEP, torch.randn(1, 7, 32), 25)


def test_running_out_of_main_memory_is_one_message():
    with pytest.raises(MagicTimeError, match="Too large"), if_memory_runs_out("Too large."):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="shape"), if_memory_runs_out("Too large."):
        torch.ones(2).view(3)
