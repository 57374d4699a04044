"""The step loop: any parameters, any loss, any number of processes."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor, nn
from torch.amp import GradScaler

from magictime_core.errors import MagicTimeError

from .checkpoints import restore_checkpoint, save_checkpoint
from .config import Schedule
from .meter import Meter, Reading

Losses = Callable[[int], Iterable[Tensor]]  # a step's loss, in parts that add up over all processes
READ_EVERY = 10  # reading the loss makes the CPU wait for the GPU, so most steps do not
MAX_UNSAVED_SECONDS = 600
UNSCALED = GradScaler("cpu", enabled=False)


def learning_rate(schedule: Schedule, step: int, began: int = 0) -> float:
    """An extended stage joins the longer schedule where it stands. Its optimiser is new, so it warms up again."""
    rising = min(1.0, (step - began + 1) / (schedule.warmup + 1))
    falling = 1 - step / schedule.steps if schedule.decay == "linear" else 1.0
    return schedule.learning_rate * rising * falling


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def sum_over_processes(parameters: list[nn.Parameter], loss: Tensor) -> Tensor:
    """Add up the gradients and the loss in one message. A layer that this process did not use counts as zero."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    if PartialState().num_processes == 1:
        return loss
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    total = reduce(torch.cat([*(gradient.flatten() for gradient in gradients), loss[None]]), "sum")
    for parameter, gradient in zip(parameters, total[:-1].split([parameter.numel() for parameter in parameters])):
        parameter.grad = gradient.view_as(parameter)
    return total[-1]


def take_step(
    optimiser: torch.optim.Optimizer,
    parts: Iterable[Tensor],
    schedule: Schedule,
    step: int,
    scaler: GradScaler = UNSCALED,
    began: int = 0,
) -> Tensor:
    """One update. Returns the loss, or NaN if the gradients were not finite and no smaller scale can mend that."""
    (group,) = optimiser.param_groups
    loss = torch.zeros((), device=group["params"][0].device)
    for part in parts:
        scaler.scale(part).backward()
        loss += part.detach()
        del part  # a CUDA graph cannot be recorded while an earlier pass still holds the parameters
    loss = sum_over_processes(group["params"], loss)
    scaler.unscale_(optimiser)
    norm = nn.utils.clip_grad_norm_(group["params"], schedule.max_gradient_norm)
    group["lr"] = learning_rate(schedule, step, began)
    scaler.step(optimiser)
    scaler.update()
    optimiser.zero_grad()
    return loss if scaler.get_scale() > 1 else loss + 0 * norm


def fit(
    name: str,
    parameters: Mapping[str, nn.Parameter],
    losses: Losses,
    schedule: Schedule,
    checkpoint: Path | None = None,
    checkpoint_every: int = 0,
    watch: Callable[[int, Reading | None], None] = lambda step, reading: None,
    scaler: GradScaler = UNSCALED,
    began: int = 0,
) -> None:
    """Train to the end of the schedule: from `checkpoint` if it exists, or else from step `began`.

    `watch` is told of that step, and then of each one that is taken. Frozen parameters are only checkpointed.
    """
    learning = [parameter for parameter in parameters.values() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(learning, weight_decay=schedule.weight_decay, fused=True)
    first = began
    if checkpoint and checkpoint.exists():
        first = restore_checkpoint(checkpoint, parameters, optimiser, scaler)
    if first > schedule.steps:
        raise MagicTimeError(f"Stage {name} has taken {first} steps already, so steps cannot be {schedule.steps}.")
    watch(first, None)
    meter = Meter(name, first, schedule.steps, next(iter(parameters.values())).device)
    saved, saved_at, unread = first, time.monotonic(), []
    for step in range(first + 1, schedule.steps + 1):
        unread.append(take_step(optimiser, losses(step - 1), schedule, step - 1, scaler, began))
        # Several processes would not agree on the time.
        overdue = PartialState().num_processes == 1 and time.monotonic() - saved_at > MAX_UNSAVED_SECONDS
        saving = checkpoint is not None and checkpoint_every > 0 and (overdue or is_due(step, checkpoint_every))
        saving |= began > 0 and step == schedule.steps  # the files that it began from are about to be replaced
        reading = None
        if saving or step - first <= 3 or step == schedule.steps or is_due(step, READ_EVERY) or meter.is_slow():
            loss, unread = torch.stack(unread).mean().item(), []
            if not math.isfinite(loss):
                kept = f"The state after step {saved} is kept in {checkpoint}. " if saved > began else ""
                raise MagicTimeError(
                    f"Stage {name}: the loss or its gradient stopped being finite by step {step}. {kept}"
                    "Lower learning_rate, or set precision to float32, and run again."
                )
            reading = meter.read(step, loss)
        if checkpoint and saving:
            if PartialState().is_main_process:
                save_checkpoint(checkpoint, parameters, optimiser, scaler, step)
            saved, saved_at = step, time.monotonic()
        with meter.paused():
            watch(step, reading)
