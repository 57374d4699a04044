"""What every node of the pack does, without its own class having to say so."""

from typing import Any

from comfy_api.v0_0_2 import io

from magictime_core.comfyui import messages

SEARCH_ALIASES = ["time-lapse", "timelapse", "MagicTime", "metamorphic"]


def with_common_behaviour(node: Any) -> type[io.ComfyNode]:
    """A subclass that shows the core's warnings, names inputs in its errors, and is found by the pack's subject."""
    messages.name_inputs(each.id for each in node.define_schema().inputs)

    class Node(node):
        @classmethod
        def define_schema(cls) -> io.Schema:
            schema: io.Schema = super().define_schema()
            schema.search_aliases = [*schema.search_aliases, *SEARCH_ALIASES]
            schema.has_intermediate_output = True  # the host then sends a cached result's warnings again
            return schema

        @classmethod
        def execute(cls, **inputs: Any) -> io.NodeOutput:
            with messages.on_node() as warnings:
                output: io.NodeOutput = super().execute(**inputs)
            if warnings:
                shown = output.ui.as_dict() if hasattr(output.ui, "as_dict") else output.ui or {}
                output.ui = {**shown, "magictime_warnings": warnings}
            return output

    Node.__name__ = node.__name__
    return Node
