"""The tuned forward pass against ComfyUI's own, under everything that people combine with it."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from magictime_core.errors import MagicTimeError
from tests.harness.workflows import NO_FILES, error, on_host_route

SAME, DIFFERENT = 2e-4, 2e-3


@pytest.fixture
def both_routes(mini, notices):
    """Runs a sampler by each route, checks that they ran and agree, and returns the latents."""

    def route_notices():
        return [line for line in notices() if "learned clips of 16 frames" not in line]

    def run(sampler, model=None, **inputs):
        tuned = sampler(model, **inputs)
        assert route_notices() == []
        hosted = sampler(on_host_route(model or mini.model), **inputs)
        (notice,) = route_notices()
        assert "ComfyUI's forward pass" in notice and "attn2_patch" in notice
        assert error(tuned, hosted) < SAME
        return tuned

    return run


@pytest.fixture(scope="module")
def with_lora(host, mini):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in mini.base.model_state_dict("diffusion_model.").items():
        if name.endswith(("to_v.weight", "in_layers.2.weight")):
            key = "lora_unet_" + name.removeprefix("diffusion_model.").removesuffix(".weight").replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = 0.05 * torch.randn(2, weight[0].numel(), generator=generator)
            tensors[f"{key}.lora_up.weight"] = 0.05 * torch.randn(len(weight), 2, generator=generator)
    (host.models / "loras").mkdir(exist_ok=True)
    save_file(tensors, host.models / "loras/style.safetensors")
    return lambda model, clip: host.call("LoraLoader", model=model, clip=clip, lora_name="style.safetensors")


@pytest.fixture(scope="module")
def controlnet(mini):
    import comfy.cldm.cldm
    import comfy.controlnet

    network = comfy.cldm.cldm.ControlNet(**copy.deepcopy(mini.base.model.model_config.unet_config), hint_channels=3)
    generator = torch.Generator().manual_seed(0)
    for parameter in network.requires_grad_(False).parameters():
        parameter.normal_(0, 0.1, generator=generator)
    return comfy.controlnet.ControlNet(network, load_device=torch.device("cpu"))


def offloaded(model):
    """On a CPU the host never offloads by itself."""

    def unload(executor, patcher, *rest, **named):
        prepared = executor(patcher, *rest, **named)
        for each in patcher, *patcher.get_nested_additional_models():
            each.partially_unload(each.offload_device, 1e20)
            assert each.model.model_lowvram and each.lowvram_patch_counter() > 0
        return prepared

    model = model.clone()
    model.add_wrapper("prepare_sampling", unload)
    return model


@pytest.mark.parametrize(
    "settings",
    [{}, {"cfg": 1.0}, {"frames": 1}, {"frames": 32}, {"width": 72, "height": 104}],
    ids=str,
)
def test_our_sampler(mini, both_routes, settings):
    both_routes(mini.latents, **settings)


@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m", "euler_ancestral"])
def test_stock_sampler(mini, both_routes, sampler):
    both_routes(mini.stock_latents, sampler_name=sampler)


def test_stock_sampler_uses_the_motion_module(mini):
    stills, _ = mini.adapted(motion_module="none", temporal_adapter="none")
    moving, _ = mini.adapted(temporal_adapter="none")
    assert error(mini.stock_latents(moving), mini.stock_latents(stills)) > DIFFERENT


def test_lora_before_or_after_the_loader(mini, both_routes, with_lora):
    before, _ = mini.adapted(*with_lora(mini.base, mini.base_clip))
    after, clip = with_lora(mini.model, mini.clip)
    latents = both_routes(mini.latents, before)
    assert error(both_routes(mini.latents, after), latents) < SAME
    assert error(mini.latents(), latents) > DIFFERENT
    assert torch.equal(mini.encode(clip=clip)[0][0][0], mini.positive[0][0])  # the tags came through


def test_controlnet(host, mini, both_routes, controlnet):
    hints = torch.rand(4, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    texts = {"positive": mini.positive, "negative": mini.negative}
    positive, negative = host.call("ControlNetApplyAdvanced", **texts, control_net=controlnet, image=hints)
    assert error(both_routes(mini.latents, positive=positive, negative=negative), mini.latents()) > DIFFERENT


def test_a_prompt_for_each_frame(mini, both_routes):
    rows = [mini.encode(f"a {colour} flower blooms")[0][0][0] for colour in ("red", "blue", "pink", "yellow")]
    assert (
        error(both_routes(mini.latents, positive=[[torch.cat(rows), mini.positive[0][1]]]), mini.latents()) > DIFFERENT
    )


def test_areas_and_unbatched_conditions(host, mini, both_routes):
    area = {"width": 32, "height": 64, "x": 0, "y": 0}
    (left,) = host.call("ConditioningSetArea", conditioning=mini.encode("a blue tower is built")[0], **area)
    both_routes(mini.latents, positive=mini.positive + left)


def test_long_prompt_with_an_empty_negative(mini, both_routes):
    positive, _ = mini.encode("a red flower blooms " * 100)
    assert positive[0][0].shape[1] == 6 * 77  # too unlike the negative for the host to batch them
    both_routes(mini.latents, positive=positive)


def test_offloaded_weights_keep_their_adapters(mini, both_routes, with_lora):
    model, _ = with_lora(mini.model, mini.clip)
    resident = mini.latents(model)
    assert error(both_routes(mini.latents, offloaded(model)), resident) < SAME


def test_weights_lent_in_a_reused_buffer(mini, monkeypatch):
    """A GPU's transfer buffers are overwritten once a layer has given its weights back."""
    import comfy.ops

    expected, cast = mini.run(), comfy.ops.cast_bias_weight

    def lend(*arguments, **named):
        weight, bias, loan = cast(*arguments, **named)
        return weight.clone(), None if bias is None else bias.clone(), loan

    def take_back(layer, weight, bias, loan):
        for tensor in weight, bias:
            if tensor is not None:
                tensor.fill_(torch.nan)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lend)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", take_back)
    assert all(map(torch.equal, mini.run(), expected))


def test_context_windows_let_the_stock_sampler_run_past_the_frame_limit(host, mini, both_routes):
    with pytest.raises(MagicTimeError, match="1 to 32 frames, not 40"):
        mini.stock_latents(frames=40)
    host.load_extras("nodes_context_windows")
    windows = {"context_length": 16, "context_overlap": 4, "context_schedule": "standard_static"}
    (model,) = host.call("ContextWindowsManual", model=mini.model, **windows)
    both_routes(mini.stock_latents, model, frames=40)


def wrapped(host, model):
    model.add_wrapper("diffusion_model", lambda executor, *rest, **named: 1.1 * executor(*rest, **named))
    return model


def replaced_layer(host, model):
    model.add_object_patch("diffusion_model.out.1", torch.nn.Tanh())
    return model


def layer_handler(host, model):
    from comfy.ldm.modules.attention import SpatialTransformer

    model.set_model_patch((SpatialTransformer, lambda layer, x, *rest: x), "forward_timestep_embed_patch")
    return model


def other_attention(host, model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **k: 0.5 * f(*a, **k)
    return model


def perturbed_attention(host, model):
    host.load_extras("nodes_pag")
    return host.call("PerturbedAttentionGuidance", model=model)[0]


@pytest.mark.parametrize("patch", [wrapped, replaced_layer, layer_handler, other_attention, perturbed_attention])
def test_other_nodes_patches_are_honoured_with_one_notice(host, mini, notices, patch):
    plain, model = mini.latents(), patch(host, mini.model.clone())
    patched = mini.latents(model)
    assert len(notices()) == 1
    assert error(patched, plain) > DIFFERENT
    assert error(patched, mini.latents(on_host_route(model))) < SAME
    notices()
    assert torch.equal(mini.latents(), plain) and notices() == []


def test_a_hook_on_a_layer_is_honoured(mini, notices):
    plain = mini.latents()
    with mini.base.model.diffusion_model.out.register_forward_hook(lambda layer, inputs, output: 1.1 * output):
        assert error(mini.latents(), plain) > DIFFERENT
    assert "diffusion_model.out has its own forward pass" in notices()[0]


def test_compiled_model_follows_a_change_of_guidance(mini):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model = mini.model.clone()
    set_torch_compile_wrapper(model, "eager", options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    for settings in {"cfg": 2.0, "frames": 2}, {"cfg": 1.0, "frames": 4}:
        assert error(mini.latents(model, **settings), mini.latents(**settings)) < SAME


def test_a_forward_pass_that_skips_the_motion_modules_is_an_error(mini):
    model = mini.model.clone()
    model.add_wrapper("diffusion_model", lambda executor, x, *rest, **named: x)
    with pytest.raises(MagicTimeError, match="skipped the motion modules"):
        mini.latents(model)


def test_the_input_model_is_untouched(mini):
    before = mini.stock_latents(mini.base)
    mini.latents()
    assert torch.equal(mini.stock_latents(mini.base), before)
    assert torch.equal(mini.stock_latents(mini.adapted(**NO_FILES)[0]), before)


def test_motion_activations_are_in_the_memory_estimate(mini, monkeypatch):
    import comfy.model_management

    asked, load = [], comfy.model_management.load_models_gpu

    def recording(models, memory_required, **named):
        asked.append((len(models), memory_required))
        load(models, memory_required, **named)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", recording)
    mini.stock_latents(mini.base)
    mini.stock_latents()
    assert asked[1][0] == 2 and asked[1][1] > asked[0][1]


def test_a_cpu_rearranges_only_the_weights_that_changed_since_the_last_run(mini, monkeypatch):
    from magictime_core.comfyui.layers import HostWeights

    reads, read = [], HostWeights.read
    monkeypatch.setattr(HostWeights, "read", lambda self, layer: reads.append(layer) or read(self, layer))

    def rearranged(model):
        reads.clear()
        latents = mini.latents(model)
        return latents, {type(layer).__name__ for layer in reads} & {"Linear", "Conv2d"}

    first, _ = rearranged(mini.model)
    assert rearranged(mini.model)[1] == set()
    weaker, kinds = rearranged(mini.adapted(temporal_strength=0.5)[0])
    assert kinds == {"Linear"} and error(weaker, first) > 1e-3
    assert torch.equal(rearranged(mini.model)[0], first)
