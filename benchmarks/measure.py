"""Timers, and the row that every benchmark reports."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A child's peak memory is never reported as less than its parent's, so its parent must be small.
STOPWATCH = """
import subprocess, sys, time
start, peak = time.perf_counter(), 0
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds = time.perf_counter() - start
if sys.platform != "win32":
    import resource
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print([seconds, peak])
"""


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of the calls after the first
    first: float
    peak: int | None = None  # bytes: the GPU's for work on it, else the process's


@dataclass(frozen=True)
class Row:
    work: str
    interface: str  # node, command, trainer or library
    ours: Timing | None = None
    peer_name: str = ""
    peer: Timing | None = None
    note: str = ""  # without `ours`, why the row was skipped

    @property
    def ratio(self) -> float | None:
        return self.peer.seconds / self.ours.seconds if self.ours and self.peer else None


def time_calls(call: Callable[[], object], runs: int = 3, warm_up: int = 1) -> Timing:
    """Time `runs` calls after `warm_up` others. With no runs, the first call is the measure."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    cuda = cuda if cuda and cuda.is_initialized() else None
    times = []
    if cuda:
        cuda.synchronize()
        cuda.reset_peak_memory_stats()
    for _ in range(warm_up + runs):
        start = time.perf_counter()
        call()
        if cuda:
            cuda.synchronize()
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times[warm_up:] or times), times[0], cuda.max_memory_allocated() if cuda else None)


def time_process(command: Sequence[str | Path], runs: int = 0) -> Timing:
    """Time a whole process from the repository's root, with its peak memory where the system reports it."""
    readings = []
    for _ in range(runs + 1):
        result = subprocess.run([sys.executable, "-S", "-c", STOPWATCH, *command], cwd=ROOT, capture_output=True)
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stderr.decode(errors='replace')[-2000:]}")
        readings.append(json.loads(result.stdout))
    times, peaks = zip(*readings)
    return Timing(statistics.median(times[1:] or times), times[0], max(peaks) or None)


def time_command(*arguments: str | Path, runs: int = 0) -> Timing:
    """Time `magictime ARGUMENTS`, start-up included."""
    return time_process([sys.executable, "-m", "magictime_core.cli", *arguments], runs)
