"""The nodes. Each declares its schema, converts its inputs, calls the core and wraps the result."""

from comfy_api.v0_0_2 import ComfyExtension, io

from .adapter_loader import MagicAdapterLoader
from .caption import MagicCaptionVideo
from .common import with_common_behaviour
from .extractor import MagicFrameExtractor
from .infill import MagicInfill
from .length import MagicVideoLength
from .model_loader import MagicModelLoader
from .sampler import MagicTimeSampler
from .score import MagicScoreClips
from .text_encode import MagicTextEncode

NODES: list[type[io.ComfyNode]] = [
    MagicModelLoader,
    MagicAdapterLoader,
    MagicTextEncode,
    MagicTimeSampler,
    MagicInfill,
    MagicVideoLength,
    MagicFrameExtractor,
    MagicCaptionVideo,
    MagicScoreClips,
]


class MagicTimeExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [with_common_behaviour(node) for node in NODES]


def comfy_entrypoint() -> ComfyExtension:
    return MagicTimeExtension()
