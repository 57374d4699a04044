"""Check a graphics card: every test and benchmark that needs one, the most important first.

python -m benchmarks.gpu [--minutes 10] [--out gpu-results.md] [--rehearse]
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import psutil
import typer

from magictime_core.cli.output import run
from magictime_core.errors import MagicTimeError
from magictime_core.util.files import require_replaceable
from magictime_core.util.ownership import BLANK_SEAL, seal

from .measure import ROOT
from .report import hardware

PYTEST, BENCHMARK = ("-m", "pytest", "-q", "--tb=line", "--no-header"), ("benchmarks/run.py",)


class Step(NamedTuple):
    title: str
    arguments: tuple[str, ...]
    share: float  # the most of the whole time that it may take, so that one which hangs leaves some for the others


STEPS = (
    Step("The kernels agree with torch", (*PYTEST, "tests/model/kernel_checks.py"), 0.2),
    Step(
        "Generating and training are right",
        (*PYTEST, "tests/model/test_device.py", "tests/model/test_cuda_graphs.py"),
        0.2,
    ),
    Step("Generating, beside diffusers", (*BENCHMARK, "generation", "--quick"), 0.25),
    Step("Training, beside peft", (*BENCHMARK, "trainer", "--quick"), 0.2),
    Step("Training the video transformers", (*BENCHMARK, "backbones", "--quick"), 0.2),
    Step("The nodes, beside the command", (*BENCHMARK, "interfaces", "--quick"), 0.2),
    Step("Other sizes, and torch.compile", (*BENCHMARK, "generation"), 1),
)


def outcome(step: Step, seconds: float, results: TextIO, environment: dict[str, str]) -> str:
    """Its output goes straight to the file, so a crash or a lost machine keeps what was found so far."""
    if seconds < 5:
        return "not run, for lack of time"
    streams = {"stdout": results, "stderr": subprocess.STDOUT}
    process = psutil.Popen([sys.executable, "-u", *step.arguments], cwd=ROOT, env=environment, **streams)
    try:
        return "failed" if process.wait(seconds) else "done"
    except psutil.TimeoutExpired:
        return "stopped, for lack of time"
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in *process.children(recursive=True), process:
                each.kill()


def check(
    minutes: Annotated[float, typer.Option(min=0.1, help="It stops by then.")] = 9.5,
    out: Annotated[Path, typer.Option(help="Written as it goes.")] = Path("gpu-results.md"),
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Without a GPU: the same steps, on small inputs.")
    ] = False,
) -> None:
    import torch

    deadline, has_gpu = time.monotonic() + 60 * minutes, torch.cuda.is_available()
    if not (has_gpu or rehearse):
        raise MagicTimeError("torch finds no NVIDIA GPU. To try the steps on the CPU, add --rehearse.")
    require_replaceable(out, overwrite=True)
    environment, outcomes = os.environ | {"TRITON_INTERPRET": str(int(not has_gpu))}, []
    out.write_text(f"# {hardware()}\n\n<!-- {BLANK_SEAL} -->\n", encoding="utf-8")
    try:
        with out.open("a", encoding="utf-8") as results:
            for step in STEPS:
                print(f"\n## {step.title}\n\n```", file=results, flush=True)
                started = time.monotonic()
                outcomes.append(outcome(step, min(60 * minutes * step.share, deadline - started), results, environment))
                summary = f"{step.title}: {outcomes[-1]}, in {time.monotonic() - started:.0f} s."
                print(f"```\n\n{summary}", file=results, flush=True)
                print(summary, flush=True)
    finally:
        seal(out)
    print(f"The figures are in {out}.")
    raise typer.Exit("failed" in outcomes)


if __name__ == "__main__":
    run(lambda: typer.run(check))
