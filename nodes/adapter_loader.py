"""MagicAdapter Loader: the motion module and the three adapters, on clones of any model and text encoder."""

from typing import Any

from comfy_api.v0_0_2 import io

from magictime_core.comfyui import folders
from magictime_core.weights.kinds import ADAPTER_KINDS

PURPOSES = {
    "spatial": "Adapter S, which gives each frame the look of time-lapse footage.",
    "temporal": "Adapter T, which makes the subject change over the clip, or a camera motion LoRA.",
    "text": "The text adapter, which helps the text encoder read prompts that describe a change.",
}
SOURCES = "auto is the model's own, downloaded on first use; in a second loader, or for Wan or CogVideoX, none."
ANSWERS = {"auto": None, "no": False, "yes": True}


class MagicAdapterLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [
            io.Combo.Input(
                f"{kind}_adapter",
                folders.choices(kind),
                default=folders.AUTO,
                tooltip=f"{PURPOSES[kind]} {SOURCES} Other files come from models/magictime.",
            )
            for kind in ADAPTER_KINDS
        ]
        strengths = [
            io.Float.Input(
                f"{kind}_strength",
                default=1.0,
                min=-4.0,
                max=4.0,
                step=0.05,
                round=0.001,
                tooltip=f"1 is the strength that the {kind} adapter was trained or released at; 0 leaves it out.",
            )
            for kind in ADAPTER_KINDS
        ]
        scales = [
            io.Float.Input(
                f"{kind}_scale",
                default=0.0,
                min=0.0,
                max=1024.0,
                step=1e-7,  # the browser shows only as many decimals as this has, and 1/128 needs seven
                round=False,
                optional=True,
                advanced=True,
                tooltip=f"Leave at 0 unless an error asks for it: the {kind} adapter's alpha divided by its rank.",
            )
            for kind in ADAPTER_KINDS
        ]
        return io.Schema(
            node_id="MagicAdapterLoader",
            display_name="MagicAdapter Loader",
            category="MagicTime",
            description="Turns a model into one that makes time-lapses. Works with any sampler and with LoRA loaders.",
            inputs=[
                io.Model.Input("model", tooltip="Any SD1.5 model, mini, Wan or CogVideoX."),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.Combo.Input(
                    "motion_module",
                    folders.choices("motion_module"),
                    default=folders.AUTO,
                    tooltip=f"Makes SD1.5 a video model. {SOURCES}",
                ),
                *files,
                *strengths,
                *scales,
                io.Combo.Input(
                    "motion_has_temporal",
                    list(ANSWERS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="Leave at auto unless an error asks: is adapter T already merged into the motion module?",
                ),
            ],
            outputs=[io.Model.Output(), io.Clip.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, motion_module: str | None = None, **inputs: Any) -> list[str]:
        """Run again when a chosen file has been replaced. Inputs that come from other nodes arrive as None."""
        chosen: dict[folders.Slot, str | None] = {"motion_module": motion_module}
        chosen |= {kind: inputs.get(f"{kind}_adapter") for kind in ADAPTER_KINDS}
        listed = {slot: name for slot, name in chosen.items() if name and name not in folders.BUILT_IN}
        return [folders.stamp(folders.listed_file(slot, name)) for slot, name in listed.items()]

    @classmethod
    def execute(
        cls, model: Any, clip: Any, motion_module: str, motion_has_temporal: str = "auto", **inputs: Any
    ) -> io.NodeOutput:
        from magictime_core.comfyui.loader import AdapterChoice, patched

        choices = [
            AdapterChoice(
                kind, inputs[f"{kind}_adapter"], inputs[f"{kind}_strength"], inputs.get(f"{kind}_scale") or None
            )
            for kind in ADAPTER_KINDS
        ]
        return io.NodeOutput(*patched(model, clip, motion_module, ANSWERS[motion_has_temporal], choices))
