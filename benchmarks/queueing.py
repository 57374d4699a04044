"""Timing workflows in a running ComfyUI."""

import statistics
from collections.abc import Sequence

from tests.harness.comfyui import Graph, Server, until

from .measure import Timing

NO_COMFYUI = "needs a ComfyUI: run `make test`, or set COMFYUI_PATH"


def time_workflows(server: Server, graphs: Sequence[Graph]) -> Timing:
    return timing_of([seconds_of(server, graph) for graph in graphs])


def timing_of(times: Sequence[float]) -> Timing:
    """The first warms up, unless it is alone."""
    return Timing(statistics.median(times[1:] or times), times[0])


def seconds_of(server: Server, graph: Graph) -> float:
    """By the server's own clock. Asking it whether it has finished would slow it down, so its log is watched."""
    logged, job = len(server.log), server.queue(graph)
    until(lambda: "Prompt executed" in server.log[logged:], "the workflow to finish")
    if error := server.wait(job).error:
        raise RuntimeError(error)
    events = dict(server.request(f"/history/{job}")[job]["status"]["messages"])
    return (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000
