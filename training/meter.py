"""Seconds per step, peak memory and time left, from the first steps on."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
from accelerate import PartialState

T = TypeVar("T")

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Reading:
    """The steps since the last reading."""

    loss: float
    seconds_per_step: float
    peak_gib: float


def say(message: str) -> None:
    """Log once, however many processes there are."""
    if PartialState().is_main_process:
        log.info(message)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but holds on to what it has been given
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Prints plain lines, which read as well in a cluster's log as in a terminal."""

    def __init__(self, name: str, first: int, steps: int, device: torch.device) -> None:
        self.name, self.first, self.steps, self.device = name, first, steps, device
        self.step = first
        self.read_at = self.printed_at = time.perf_counter()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        if first:
            say(f"{name}: resuming after step {first} of {steps}")

    def is_slow(self) -> bool:
        """Whether a line is overdue. Only for a lone process, since several must agree on when they read the loss."""
        return PartialState().num_processes == 1 and time.perf_counter() - self.read_at > SECONDS_BETWEEN_LINES

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.read_at += time.perf_counter() - start

    def read(self, step: int, loss: float) -> Reading:
        now = time.perf_counter()
        reading = Reading(loss, (now - self.read_at) / (step - self.step), peak_bytes(self.device) / 2**30)
        self.step, self.read_at = step, now
        if step - self.first <= 3 or step == self.steps or now - self.printed_at > SECONDS_BETWEEN_LINES:
            self.printed_at = now
            left = timedelta(seconds=round(reading.seconds_per_step * (self.steps - step)))
            say(
                f"{self.name} {step}/{self.steps}  loss {loss:.4f}  {reading.seconds_per_step:.3f} s/step  "
                f"peak {reading.peak_gib:.1f} GiB  {left} left"
            )
        return reading


def counted(label: str, items: Iterable[T], total: int) -> Iterator[T]:
    """Pass the items on, saying now and then how many are done. A quick job says nothing."""
    printed_at = time.perf_counter()
    for done, item in enumerate(items, 1):
        yield item
        if time.perf_counter() - printed_at > SECONDS_BETWEEN_LINES:
            printed_at = time.perf_counter()
            say(f"{label} {done}/{total}")
