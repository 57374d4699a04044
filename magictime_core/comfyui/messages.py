"""The core's errors and warnings as a ComfyUI user should get them: on the node, and naming inputs, not flags."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..errors import MagicTimeError

WARNING_EVENT = "magictime.warning"  # web/js/warnings.js listens for it
FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z0-9-]*")

# What stands for each flag. `name_inputs` adds those that have an input of the same name.
SETTINGS = {
    "--adapters": "MagicAdapter Loader",
    "--checkpoint": "Load Checkpoint",
    "--infill": "Magic Infill",
    "--keyframe": "keyframe",
    "--lora": "Load LoRA",
    "--motion-lacks-temporal": "motion_has_temporal to no",
    "--negative": "negative_prompt",
    "--seconds": "seconds in Magic Video Length",
    "--size": "width and height",
    "--vae": "Load VAE",
}


def name_inputs(names: Iterable[str]) -> None:
    for name in names:
        SETTINGS.setdefault("--" + name.replace("_", "-"), name)


def reworded(message: str) -> str:
    """Unknown flags stay, since they may be ComfyUI's own."""
    return FLAG.sub(lambda flag: SETTINGS.get(flag[0], flag[0]), message)


class NodeWarnings(logging.Handler):
    """Collects warnings, and sends each to the browser at once, so that a long run can still be cancelled."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = reworded(record.getMessage())
        if message in self.messages:
            return
        self.messages.append(message)
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server and server.client_id:  # a script that imports ComfyUI has no server, and an API call no browser
            server.send_sync(WARNING_EVENT, {"node": server.last_node_id, "message": message}, server.client_id)


@contextmanager
def on_node() -> Iterator[list[str]]:
    """Around our code in any node, ours or a stock sampler. Yields the warnings so far."""
    logger, handler = logging.getLogger("magictime_core"), NodeWarnings()
    logger.addHandler(handler)
    try:
        yield handler.messages
    except MagicTimeError as error:
        error.args = (reworded(str(error)),)
        raise
    finally:
        logger.removeHandler(handler)
