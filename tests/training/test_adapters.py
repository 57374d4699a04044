import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from magictime_core.backbones.loading import load_backbone
from magictime_core.backbones.local import Conditioning
from magictime_core.weights.adapter import Adapter, merge
from magictime_core.weights.names import animatediff_name, layer_name, single_file_name
from tests.training.fixtures import NARROW
from training import network
from training.adapters import attach, new_lora, store_in_eight_bits
from training.config import load_config

LAYERS = [(lambda: nn.Linear(6, 5), (3, 6)), (lambda: nn.Conv2d(6, 5, 3), (2, 6, 4, 4))]


@pytest.mark.parametrize("make, shape", LAYERS)
@pytest.mark.parametrize("on_output", [False, True])
def test_both_forms_export_to_what_was_trained(make, shape, on_output):
    torch.manual_seed(0)
    layer, x = make(), torch.randn(shape)
    plain, factors = copy.deepcopy(layer), new_lora(layer.weight, 2, on_output, "seed")
    attach(factors, layer)
    torch.testing.assert_close(layer(x), y := plain(x))
    factors.up.data.normal_()
    if on_output:  # eq. 8
        change = y.movedim(1, -1) @ factors.down.T @ factors.up.flatten(1).T
        torch.testing.assert_close(layer(x), y + change.movedim(-1, 1))
    merge(Adapter("spatial", {"layer": factors.as_lora(plain.weight, plain.bias)}), {"layer": plain})
    torch.testing.assert_close(plain(x), layer(x))
    assert not torch.allclose(layer(x), y)


def test_eight_bits_store_one_byte_a_weight_and_err_by_under_one_percent():
    torch.manual_seed(0)
    layer = nn.Linear(64, 64).requires_grad_(False)
    layer.weight[0] = 0
    layer.weight[1] *= 1000
    before = layer.weight.clone()
    store_in_eight_bits(layer)
    assert [each.dtype for each in layer.parameters() if each.ndim == 2] == [torch.int8]
    assert ((layer.weight - before).norm(dim=1) <= 0.01 * before.norm(dim=1)).all()


def our_name(module):
    if ".motion_modules." in module:
        return "motion_module." + animatediff_name(module)
    if module.startswith("conv_norm_out"):
        return "diffusion_model.out.0"
    if ".resnets." in module and ".norm" in module:
        name = single_file_name(module, NARROW)
        return "diffusion_model." + name.replace("norm1", "in_layers.0").replace("norm2", "out_layers.0")
    return layer_name(module, NARROW)


def reference_unet(weights):
    """diffusers' UNet with our weights. It normalises a motion module's input across frames, MagicTime per frame."""
    from diffusers import UNetMotionModel

    unet = UNetMotionModel(
        down_block_types=("CrossAttnDownBlockMotion", "DownBlockMotion"),
        up_block_types=("UpBlockMotion", "CrossAttnUpBlockMotion"),
        block_out_channels=NARROW.widths,
        layers_per_block=1,
        cross_attention_dim=NARROW.text_width,
        num_attention_heads=NARROW.heads,
        motion_num_attention_heads=NARROW.heads,
        use_motion_mid_block=False,
    ).requires_grad_(False)
    for name, parameter in unet.named_parameters():
        module, _, role = name.rpartition(".")
        parameter.copy_(weights[f"{our_name(module)}.{role}"].view_as(parameter))

    def per_frame(norm, arguments, _):
        return torch.stack([norm.forward(frame) for frame in arguments[0].unbind(2)], 2)

    for name, module in unet.named_modules():
        if "motion_modules" in name and isinstance(module, nn.GroupNorm):
            module.register_forward_hook(per_frame)
    return unet.eval()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_match_diffusers_with_peft(narrow, checkpointing):
    import peft

    backbone = load_backbone(str(narrow), device="cpu")
    unet = reference_unet(backbone.denoiser.state_dict())
    config = load_config(
        None, {"gradient_checkpointing": checkpointing, "spatial": {"rank": 4}, "temporal": {"rank": 4}}
    )
    learning = network.set_up(backbone, ["spatial", "temporal"], {}, config)
    ours = learning["spatial"] | learning["temporal"]
    targets = [name for name, layer in unet.named_modules() if isinstance(layer, nn.Linear) and our_name(name) in ours]
    assert len(targets) == len(ours)
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets), unet)
    torch.manual_seed(0)
    pairs = []
    for name in targets:
        layer, factors = unet.get_submodule(name), ours[our_name(name)]
        # diffusers calls proj_in(input=...), a keyword that peft's layer lacks.
        layer.register_forward_pre_hook(lambda _, given, named: ((*given, *named.values()), {}), with_kwargs=True)
        factors.up.data.normal_(std=0.1)
        pairs += [(factors.down, layer.lora_A["default"].weight), (factors.up, layer.lora_B["default"].weight)]
    for mine, theirs in pairs:
        theirs.data.copy_(mine)

    noisy, target = torch.randn(2, 2, 4, 3, 8, 8)
    timesteps, text = torch.tensor([900, 40]), torch.randn(2, 77, NARROW.text_width)
    F.mse_loss(backbone.predict(noisy, timesteps, Conditioning(text)), target).backward()
    F.mse_loss(unet(noisy, timesteps, text.repeat_interleave(3, 0)).sample, target).backward()
    worst = max(((mine.grad - theirs.grad).norm() / theirs.grad.norm()).item() for mine, theirs in pairs)
    print(f"worst relative error of a gradient: {worst:.1e}")
    assert worst < 1e-3
