"""A Wan or CogVideoX workflow on a small model: through ComfyUI's own executor, and through diffusers' pipeline."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock, patch

import diffusers
import torch
from PIL import Image

from magictime_core.backbones.catalogue import TRANSFORMERS
from magictime_core.weights.adapter import Adapter, LoRA
from magictime_core.weights.adapter_files import write_adapter
from magictime_core.weights.kinds import ADAPTER_KINDS

from .host_transformers import HostTransformer

LATENT_CHANNELS = 16


class Step(NamedTuple):
    """What the network receives."""

    timestep: float
    latents: torch.Tensor  # [channels, frames, height, width]
    mask: torch.Tensor  # which frames are given, for a model that takes pictures


def record(network, steps, unpack):
    def note(_, given, named):
        x, timestep = unpack(*given, **named)
        if not steps or steps[-1].timestep != timestep[0]:  # both halves of a guided step are alike
            steps.append(Step(float(timestep[0]), x[0, :LATENT_CHANNELS], x[0, LATENT_CHANNELS : LATENT_CHANNELS + 4]))

    return network.register_forward_pre_hook(note, with_kwargs=True)


def sampler_of(graph):
    return inputs_of(graph, "KSampler") or inputs_of(graph, "MagicInfill") or inputs_of(graph, "MagicTimeSampler")


def inputs_of(graph, kind):
    return next((node["inputs"] for node in graph.values() if node["class_type"] == kind), None)


class SmallTransformer:
    SIDE, FRAMES, STEPS = 32, 9, 10

    def __init__(self, host, variant, folder):
        self.host, self.family, self.from_pictures = host, variant[:3].replace("cog", "cogvideox"), "flf" in variant
        self.small, self.defaults = HostTransformer(variant, folder), TRANSFORMERS[variant].defaults
        kinds = {"wan": diffusers.WanPipeline, "cogvideox": diffusers.CogVideoXPipeline}
        kind = diffusers.WanImageToVideoPipeline if self.from_pictures else kinds[self.family]
        self.pipeline = kind(**self.parts(folder))
        self.pipeline.set_progress_bar_config(disable=True)
        # One colour, since the host and diffusers round differently as they resize a picture for CLIP.
        self.picture = Image.new("RGB", (self.SIDE, self.SIDE), (200, 90, 30))

    def parts(self, folder):
        import transformers

        if self.family == "wan":
            kinds = diffusers.WanTransformer3DModel, diffusers.AutoencoderKLWan, transformers.UMT5EncoderModel
            kinds += (diffusers.UniPCMultistepScheduler,)
        else:
            kinds = diffusers.CogVideoXTransformer3DModel, diffusers.AutoencoderKLCogVideoX, transformers.T5EncoderModel
            kinds += (diffusers.CogVideoXDDIMScheduler,)
        parts = dict(
            zip(("transformer", "vae", "text_encoder", "scheduler"), kinds), tokenizer=transformers.T5Tokenizer
        )
        if self.from_pictures:
            parts |= {
                "image_encoder": transformers.CLIPVisionModel,
                "image_processor": transformers.CLIPImageProcessorPil,
            }
        return {name: kind.from_pretrained(folder / name) for name, kind in parts.items()}

    def workflow(self, graph):
        """The saved video, and each step. Only the file loaders, the size and the step count are replaced."""
        import execution
        import folder_paths

        import nodes

        self.host.load_extras("nodes_video", "nodes_hunyuan", "nodes_wan", "nodes_model_advanced")
        self.write_inputs(graph)
        small = {"width": self.SIDE, "height": self.SIDE, "length": self.FRAMES, "frames": self.FRAMES}
        small["steps"] = min(self.STEPS, sampler_of(graph)["steps"] or self.STEPS)

        def shrunk(inputs):
            return {
                name: value if isinstance(value, list) else small.get(name, value) for name, value in inputs.items()
            }

        graph = {key: node | {"inputs": shrunk(node["inputs"])} for key, node in graph.items()}
        experts, steps = self.small.experts, []
        loaded = {
            "UNETLoader": lambda unet_name, **_: experts["low_noise" in unet_name],
            "LoraLoaderModelOnly": lambda model, **_: model,
            "CLIPLoader": lambda **_: self.small.clip,
            "VAELoader": lambda **_: self.small.vae,
            "CLIPVisionLoader": lambda **_: self.small.clip_vision,
        }
        executor = execution.PromptExecutor(Mock(), execution.CacheType.CLASSIC, {"ram": 0, "ram_inactive": 0})
        (saver,) = (key for key, node in graph.items() if node["class_type"] == "SaveVideo")
        with ExitStack() as stack:
            for name, load in loaded.items():
                loader = nodes.NODE_CLASS_MAPPINGS[name]
                stack.enter_context(
                    patch.object(loader, loader.FUNCTION, lambda _, load=load, **given: (load(**given),))
                )
            for network in (expert.model.diffusion_model for expert in experts):
                stack.enter_context(record(network, steps, lambda x, timestep, **_: (x, timestep)))
            thread = stack.enter_context(ThreadPoolExecutor())  # Playwright owns this thread's event loop
            thread.submit(executor.execute, graph, "test", {}, [saver]).result()
        assert executor.success, executor.status_messages[-1]
        (video,) = executor.history_result["outputs"][saver]["images"]
        return Path(folder_paths.get_output_directory(), video["subfolder"], video["filename"]), steps

    def write_inputs(self, graph):
        """The pictures, and adapters that change nothing: other tests compare what they do."""
        for name in "first.png", "last.png":
            self.picture.save(self.host.input / name)
        wan, config = self.family == "wan", self.pipeline.transformer.config
        width = config.num_attention_heads * config.attention_head_dim
        attention, encoder = ("self_attn.", "umt5xxl") if wan else ("", "t5xxl")
        layers = {
            "spatial": (f"diffusion_model.blocks.1.{attention}q", width, width),
            "temporal": (f"diffusion_model.blocks.0.{attention}q", width, width),
            "text": (f"text_encoders.{encoder}.transformer.encoder.block.0.layer.0.SelfAttention.q", 32, 16),
        }
        for kind in (
            ADAPTER_KINDS if inputs_of(graph, "MagicAdapterLoader") and not inputs_of(graph, "MagicInfill") else ()
        ):
            name, inputs, outputs = layers[kind]
            path = self.host.models / "magictime" / inputs_of(graph, "MagicAdapterLoader")[f"{kind}_adapter"]
            path.parent.mkdir(exist_ok=True)
            write_adapter(
                path, Adapter(kind, {name: LoRA(torch.ones(1, inputs), torch.zeros(outputs, 1))}, self.family)
            )

    def reference(self, graph, noise, shift):
        """Each step of diffusers' pipeline, from the same noise, prompts and guidance."""
        wan, steps = self.family == "wan", []
        axes = (0, 1, 2, 3, 4) if wan else (0, 2, 1, 3, 4)
        if wan:
            self.pipeline.scheduler = self.pipeline.scheduler.from_config(
                self.pipeline.scheduler.config, flow_shift=shift
            )
        pictures = {"image": self.picture, "last_image": self.picture} if self.from_pictures else {}
        network = self.pipeline.transformer
        with (
            patch("diffusers.pipelines.wan.pipeline_wan_i2v.prompt_clean", str),  # which needs ftfy
            record(network, steps, lambda hidden_states, timestep, **_: (hidden_states.permute(axes), timestep)),
        ):
            self.pipeline(
                prompt=inputs_of(graph, "MagicTextEncode")["prompt"],
                negative_prompt=self.defaults.negative,
                guidance_scale=sampler_of(graph)["cfg"] or self.defaults.cfg,
                latents=noise[None].permute(axes).clone(),
                width=self.SIDE,
                height=self.SIDE,
                num_frames=self.FRAMES,
                num_inference_steps=self.STEPS,
                output_type="latent",
                **pictures,
            )
        return steps
