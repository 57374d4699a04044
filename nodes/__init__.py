"""The nodes. Each declares its schema, converts its inputs, calls the core and wraps the result."""

from comfy_api.v0_0_2 import ComfyExtension, io

NODES: list[type[io.ComfyNode]] = []


class MagicTimeExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


def comfy_entrypoint() -> ComfyExtension:
    return MagicTimeExtension()
