"""MagicTime Model: the bundled model, or one of the release's checkpoints."""

from comfy_api.v0_0_2 import io

from magictime_core.comfyui.folders import MINI
from magictime_core.weights.release import DEFAULT_STYLE, STYLES


class MagicModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicModelLoader",
            display_name="MagicTime Model",
            category="MagicTime",
            description="Loads the small bundled model, or one of the three checkpoints that the paper uses.",
            inputs=[
                io.Combo.Input(
                    "name",
                    [*STYLES, MINI],
                    default=DEFAULT_STYLE,
                    tooltip="A style of the release, downloaded on first use, or mini, which runs anywhere in seconds.",
                ),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        from magictime_core.comfyui.models import load

        return io.NodeOutput(*load(name))
