"""A stage's state in one safetensors file. There is no random state or data order to keep: the step decides both."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.amp import GradScaler

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import check_version
from magictime_core.weights.container import open_weights, write_weights

FORMAT = 1
MOMENTS = "exp_avg", "exp_avg_sq"


def save_checkpoint(
    path: Path, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer, scaler: GradScaler, step: int
) -> None:
    tensors = {f"weight/{name}": parameter.data for name, parameter in parameters.items()}
    for moment in MOMENTS:
        tensors |= {
            f"{moment}/{name}": optimiser.state[parameter][moment]
            for name, parameter in parameters.items()
            if parameter.requires_grad
        }
    updates = int(next(iter(optimiser.state.values()))["step"])  # a step whose gradients overflow makes none
    counts = {"step": str(step), "updates": str(updates), "scaler": json.dumps(scaler.state_dict())}
    write_weights(path, tensors, {"kind": "training state", "format_version": str(FORMAT), **counts})


def saved_step(path: Path) -> int:
    """0 where there is no checkpoint."""
    return int(open_weights(path).metadata["step"]) if path.exists() else 0


def restore_checkpoint(
    path: Path, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer, scaler: GradScaler
) -> int:
    """Load the weights and the optimiser in place, and return how many steps were done."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_version(path, metadata["format_version"], FORMAT)
            step = int(metadata["step"])
            updates = float(metadata.get("updates", step))
            if scaling := json.loads(metadata.get("scaler", "{}")):
                scaler.load_state_dict(scaling)
            for name, parameter in parameters.items():
                parameter.data.copy_(file.get_tensor(f"weight/{name}"))
                if not parameter.requires_grad:
                    continue
                state = {
                    moment: torch.empty_like(parameter).copy_(file.get_tensor(f"{moment}/{name}")) for moment in MOMENTS
                }
                optimiser.state[parameter] = {**state, "step": torch.tensor(updates, device=parameter.device)}
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise MagicTimeError(
            f"{path} is damaged, or belongs to another run ({error}). Delete it to start this stage again."
        ) from error
    return step
