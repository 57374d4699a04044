"""The kinds of weight file."""

from typing import Literal, get_args

AdapterKind = Literal["spatial", "temporal", "text"]
ADAPTER_KINDS: tuple[AdapterKind, ...] = get_args(AdapterKind)

FileKind = Literal[AdapterKind, "checkpoint", "motion_module", "lora", "training_state", "unsupported"]
