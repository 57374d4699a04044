from pathlib import Path

import pytest
import torch

from magictime_core.backbones.sd15.motion import MotionNetwork
from magictime_core.errors import MagicTimeError
from magictime_core.weights.motion_files import read_motion_module, require_no_temporal, write_motion_module
from magictime_core.weights.summary import summarise
from tests.weights.samples import FOUR_LEVELS, MOTION_LAYER, SMALL, motion_tensors, save

FIXTURES = Path(__file__).parents[1] / "fixtures/formats"


@pytest.mark.parametrize("middle", [False, True], ids=["v3", "v2"])
def test_animatediff_files_read_through_a_trainers_wrapping(tmp_path, middle):
    tensors = motion_tensors(middle=middle)
    wrapped = {f"module.{key}": tensor for key, tensor in tensors.items()} | {"animatediff_config": {}}
    motion = read_motion_module(save(tmp_path / "a.ckpt", {"state_dict": wrapped, "global_step": 7}))
    torch.testing.assert_close(motion.tensors, dict(tensors))
    assert motion.objective == "noise"


@pytest.mark.slow
def test_diffusers_motion_adapter_reads_under_animatediffs_names(tmp_path):
    from diffusers import MotionAdapter
    from diffusers.loaders.single_file_utils import convert_animatediff_checkpoint_to_diffusers

    theirs = MotionAdapter(FOUR_LEVELS.widths, motion_layers_per_block=1)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    theirs.save_pretrained(tmp_path)
    tensors = read_motion_module(tmp_path / "diffusion_pytorch_model.safetensors").tensors
    MotionNetwork.shaped_for(tensors, FOUR_LEVELS).load_state_dict(tensors)
    torch.testing.assert_close(convert_animatediff_checkpoint_to_diffusers(tensors), dict(theirs.named_parameters()))


@pytest.mark.parametrize("middle", [False, True], ids=["AnimateDiff today", "AnimateLCM"])
def test_position_tables_that_a_file_leaves_out_are_computed(tmp_path, middle):
    tensors = motion_tensors(middle=middle)
    path = save(tmp_path / "a.ckpt", {key: tensor for key, tensor in tensors.items() if not key.endswith(".pe")})
    torch.testing.assert_close(read_motion_module(path).tensors, dict(tensors))
    assert summarise(path)["max_frames"] == 32


def test_motion_modules_are_taken_out_of_a_whole_unet_with_a_word(tmp_path, caplog):
    spatial = {"conv_in.weight": torch.ones(32, 4, 3, 3), "time_embedding.linear_1.weight": torch.ones(128, 32)}
    tensors = motion_tensors()
    unet = tensors | spatial | {"mid_block.resnets.0.norm1.weight": torch.ones(32)}
    path = save(tmp_path / "a.ckpt", {"epoch": 1, "state_dict": {f"module.{key}": each for key, each in unet.items()}})
    torch.testing.assert_close(read_motion_module(path).tensors, dict(tensors))
    assert "Only its motion modules" in caplog.text and "v3, inside a whole UNet" in summarise(path)["description"]
    with pytest.raises(MagicTimeError, match="PIA"):
        read_motion_module(save(tmp_path / "b.ckpt", unet | {"conv_in.weight": torch.ones(32, 9, 3, 3)}))


def test_our_own_format_reads_back(tmp_path):
    tensors = motion_tensors(SMALL)
    write_motion_module(tmp_path / "a.safetensors", tensors, "velocity")
    torch.testing.assert_close(read_motion_module(tmp_path / "a.safetensors").tensors, dict(tensors))
    for path in tmp_path / "a.safetensors", FIXTURES / "motion-module-1.safetensors":
        motion = read_motion_module(path)
        assert (motion.objective, motion.contains_temporal) == ("velocity", False)


@pytest.mark.parametrize(
    ("frames", "left_out", "message"),
    [
        (24, "nothing", "AnimateDiff v1"),
        (32, "_blocks.3", "SDXL"),
        (32, "attention_blocks.1.pos_encoder", r"lacks .*pos_encoder"),
        (32, f"{MOTION_LAYER}.bias", r"lacks .*proj_in\.bias"),
    ],
)
def test_other_motion_modules_are_refused_by_name(tmp_path, frames, left_out, message):
    tensors = {key: tensor for key, tensor in motion_tensors(max_frames=frames).items() if left_out not in key}
    with pytest.raises(MagicTimeError, match=message):
        read_motion_module(save(tmp_path / "a.safetensors", tensors))


def test_an_unmatched_key_is_an_error(tmp_path):
    tensors = motion_tensors(SMALL) | {f"{MOTION_LAYER}.gate": torch.ones(1)}
    with pytest.raises(MagicTimeError, match=r"matches no part .*proj_in\.gate"):
        read_motion_module(save(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize(
    ("name", "answer", "refusal"),
    [
        ("motion_module.ckpt", None, None),
        ("v3_sd15_mm (2).ckpt", None, None),
        ("motion_module.ckpt", True, "applied twice"),
        ("v3_sd15_mm_magictime_fp16.safetensors", None, "applied twice"),
        ("v3_sd15_mm_magictime_fp16.safetensors", False, "applied twice"),
        ("renamed.safetensors", None, "--motion-lacks-temporal"),
        ("AnimateLCM_sd15_t2v.ckpt", None, None),
        ("animatediff_lightning_4step_comfyui.safetensors", None, None),
        ("AnimateLCM_with_magictime.safetensors", None, "Nothing says"),
        ("renamed.safetensors", False, None),
        ("renamed.safetensors", True, "applied twice"),
    ],
)
def test_adapter_t_is_never_applied_twice(tmp_path, name, answer, refusal):
    motion = read_motion_module(save(tmp_path / name, motion_tensors(SMALL)))
    if refusal:
        with pytest.raises(MagicTimeError, match=refusal):
            require_no_temporal(motion, answer)
    else:
        require_no_temporal(motion, answer)


def test_metadata_outranks_a_name(tmp_path):
    write_motion_module(tmp_path / "v3_sd15_mm.safetensors", motion_tensors(SMALL), "noise", contains_temporal=True)
    assert read_motion_module(tmp_path / "v3_sd15_mm.safetensors").contains_temporal
