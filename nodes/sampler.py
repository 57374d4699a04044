"""MagicTime Sampler: from conditioning to frames, as the official code samples them."""

from typing import Any

from comfy_api.v0_0_2 import io

from magictime_core.model.card import Defaults
from magictime_core.sampling import MAX_SEED, MAX_SIDE, MIN_SIDE, SIDE_STEP, draw_noise
from magictime_core.schedule import TRAINING_STEPS


def side(name: str, default: int) -> io.Int.Input:
    tooltip = f"The {name} in pixels. The release was trained at 512, and mini at 96."
    return io.Int.Input(name, default=default, min=MIN_SIDE, max=MAX_SIDE, step=SIDE_STEP, tooltip=tooltip)


class MagicTimeSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicTimeSampler",
            display_name="MagicTime Sampler",
            category="MagicTime",
            description="Generates a time-lapse with the paper's sampler, and decodes it.",
            inputs=[
                io.Model.Input("model", tooltip="The model from MagicAdapter Loader."),
                io.Conditioning.Input("positive", tooltip="What the clip should show."),
                io.Conditioning.Input("negative", tooltip="What the clip should not show."),
                io.Vae.Input("vae", tooltip="The model's VAE, which turns latents into frames."),
                side("width", Defaults.width),
                side("height", Defaults.height),
                io.Int.Input(
                    "frames",
                    default=Defaults.frames,
                    min=1,
                    max=4096,  # the model has a lower limit, and its message says what to do instead
                    tooltip="The adapters fit the whole change into 16 frames. For a longer video, interpolate them.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    control_after_generate=True,
                    tooltip="One seed gives one clip, here and on the command line.",
                ),
                io.Int.Input(
                    "steps", default=Defaults.steps, min=1, max=TRAINING_STEPS - 1, tooltip="The number of DDIM steps."
                ),
                io.Float.Input(
                    "cfg",
                    default=Defaults.cfg,
                    min=1.0,
                    max=30.0,
                    step=0.1,
                    round=0.01,
                    tooltip="How closely to follow the prompt. 1 ignores the negative prompt and is twice as fast.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The frames. Play them at 8 a second."), io.Latent.Output()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        negative: Any,
        vae: Any,
        width: int,
        height: int,
        frames: int,
        seed: int,
        steps: int,
        cfg: float,
    ) -> io.NodeOutput:
        from magictime_core.comfyui.pictures import check_vae, decode
        from magictime_core.comfyui.sampler import check_model, sample

        check_model(model, frames, width, height)
        check_vae(vae, model)
        latents = sample(model, positive, negative, draw_noise(seed, frames, width, height), seed, steps, cfg)
        return io.NodeOutput(decode(vae, latents), {"samples": latents})
