"""Magic Text Encode: both prompts, with the tags that the adapters were trained with."""

from typing import Any, get_args

from comfy_api.v0_0_2 import io

from magictime_core.comfyui.folders import AUTO
from magictime_core.diffusion.prompts import TAGS, TagChoice


class MagicTextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicTextEncode",
            display_name="Magic Text Encode",
            category="MagicTime",
            description="Encodes the prompt and the negative prompt for a time-lapse.",
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder from MagicAdapter Loader."),
                io.String.Input(
                    "prompt",
                    multiline=True,
                    placeholder="Describe a change, such as: a red flower blooms",
                    dynamic_prompts=True,
                    tooltip='Describe the change, or name its stages: "a rose: a bud -> half open -> in bloom".',
                ),
                io.String.Input(
                    "negative_prompt",
                    default=AUTO,
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="What to steer away from. The word auto stands for the model's own negative prompt.",
                ),
                io.Combo.Input(
                    "tags",
                    list(get_args(TagChoice)),
                    default="auto",
                    tooltip=f'Puts "{TAGS}" before the prompt. auto does so if the adapters were trained that way.',
                ),
                io.Boolean.Input(
                    "official",
                    default=False,
                    tooltip="Read prompts as the authors' code does: as plain text, and cut if they are long.",
                ),
                io.String.Input(
                    "progress",
                    default=AUTO,
                    optional=True,
                    tooltip='How it runs: even (auto), ease, reverse, loop, or as in "0 -> 1 @80% -> 1".',
                ),
            ],
            outputs=[io.Conditioning.Output(display_name="positive"), io.Conditioning.Output(display_name="negative")],
        )

    @classmethod
    def execute(
        cls, clip: Any, prompt: str, negative_prompt: str, tags: TagChoice, official: bool, progress: str = AUTO
    ) -> io.NodeOutput:
        from magictime_core.comfyui.text import encode_negative, encode_positive

        positive = encode_positive(clip, prompt, tags, official, progress)
        return io.NodeOutput(positive, encode_negative(clip, negative_prompt, official))
