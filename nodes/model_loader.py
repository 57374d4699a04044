"""MagicTime Model: the bundled model, one of the release's checkpoints, or a model's folder."""

from comfy_api.v0_0_2 import io

from magictime_core.comfyui import folders
from magictime_core.weights.release import DEFAULT_STYLE, STYLES


class MagicModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="MagicModelLoader",
            display_name="MagicTime Model",
            category="MagicTime",
            description="Loads the small bundled model, one of the paper's three checkpoints, or a model's folder.",
            inputs=[
                io.Combo.Input(
                    "name",
                    [*STYLES, folders.MINI, *folders.model_choices()],
                    default=DEFAULT_STYLE,
                    tooltip="A style of the release, downloaded on first use; mini, which runs anywhere in seconds; "
                    "or a model's folder in models/magictime.",
                ),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None) -> list[str]:
        """Run again when a file in the model's folder has been replaced. A name from another node arrives as None."""
        folder = folders.listed_model(name or "")
        return [folders.stamp(path) for path in sorted(folder.iterdir())] if folder else []

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        from magictime_core.comfyui.models import load

        return io.NodeOutput(*load(name))
