"""The kinds of weight file, and how they are named."""

import re
from typing import Literal, get_args

AdapterKind = Literal["spatial", "temporal", "text"]
ADAPTER_KINDS: tuple[AdapterKind, ...] = get_args(AdapterKind)

FileKind = Literal[AdapterKind, "checkpoint", "motion_module", "vae", "lora", "training_state", "unsupported"]

WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".bin", ".pt", ".pth")
MODEL_PARTS = CHECKPOINT_FILE, MOTION_FILE = "checkpoint.safetensors", "motion_module.safetensors"  # in a model folder
CARD_FILE = "model.json"  # likewise
TABLE_FRAMES = 32  # the frames that a motion module covers if its file has no table of positions
HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")
TOKEN_KEY = "progress_token"  # in an adapter file, beside its LoRAs
