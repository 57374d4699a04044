"""A real ComfyUI to test against: as a server, or imported into this process."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEWEST = Path(os.environ.get("COMFYUI_PATH") or ROOT / ".venv/ComfyUI").absolute()
OLDEST = NEWEST.with_name(NEWEST.name + "-oldest")
PACK = "ComfyUI-MagicTime"
FLOAT32 = ["--cpu", "--fp32-unet", "--fp32-vae", "--fp32-text-enc"]


def unavailable(reason):
    """Skip on a developer's machine; in CI a skipped test would pass unseen."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(source):
    if not (source / "main.py").is_file():
        unavailable(f"There is no ComfyUI in {source}. Run `make test`, or set COMFYUI_PATH.")


class Graph(dict):
    """A workflow in ComfyUI's API format: `model, clip, vae = graph.add("MagicModelLoader", 3, name="mini")`."""

    def add(self, node, outputs=1, /, **inputs):
        """Returns the link to the node's output, or a list of links if more than one is asked for."""
        key = str(len(self) + 1)
        self[key] = {"class_type": node, "inputs": inputs}
        return [key, 0] if outputs == 1 else [[key, slot] for slot in range(outputs)]


@dataclass
class Run:
    """What became of one queued workflow."""

    outputs: dict  # node id -> what the node showed in the browser
    files: list[Path]  # everything that it saved or previewed, in order
    error: str | None  # why it was refused, failed or stopped
    log: str


class Server:
    def __init__(self, base, port):
        self.base, self.url = base, f"http://127.0.0.1:{port}"
        self.input, self.models, self.output = base / "input", base / "models", base / "output"
        self.pid = None

    @property
    def log(self):
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def read(self, route, body=None):
        request = urllib.request.Request(self.url + route, body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return response.read()

    def request(self, route, document=None):
        """GET, or POST if there is a document. Returns the parsed answer, if it has one."""
        return json.loads(self.read(route, None if document is None else json.dumps(document).encode()) or "null")

    def queue(self, graph):
        return self.request("/prompt", {"prompt": graph})["prompt_id"]

    def wait(self, job, log_from=0):
        entry = until(lambda: self.request(f"/history/{job}").get(job), "the workflow to finish")
        events = dict(entry["status"]["messages"])
        error = events.get("execution_error", {}).get("exception_message")
        shown = [item for output in entry["outputs"].values() for items in output.values() for item in items]
        saved = [item for item in shown if isinstance(item, dict) and "filename" in item]
        files = [self.base / item["type"] / item["subfolder"] / item["filename"] for item in saved]
        error = "Interrupted" if "execution_interrupted" in events else error
        return Run(entry["outputs"], files, error, self.log[log_from:])

    def attempt(self, graph):
        """Run a workflow that may be refused or fail."""
        log_from = len(self.log)
        try:
            job = self.queue(graph)
        except urllib.error.HTTPError as refusal:
            return Run({}, [], refusal.read().decode(), self.log[log_from:])
        return self.wait(job, log_from)

    def run(self, graph):
        """Run a workflow that must succeed."""
        run = self.attempt(graph)
        assert run.error is None, f"{run.error}\n{run.log}"
        return run


def until(condition, what, seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return result


def install_pack(folder):
    """Copy what a clone would hold for ComfyUI."""
    folder.mkdir(parents=True)
    for part in "__init__.py", "pyproject.toml":
        shutil.copy(ROOT / part, folder)
    for part in "nodes", "magictime_core", "web", "example_workflows":
        if (ROOT / part).is_dir():
            shutil.copytree(ROOT / part, folder / part)


@contextmanager
def serve(source, base, flags=FLOAT32, python=sys.executable):
    """Start the ComfyUI in `source` with all its folders under `base`, and this pack unless one is there already."""
    require(source)
    if not (base / "custom_nodes").exists():
        install_pack(base / "custom_nodes" / PACK)
    for folder in "input", "output", "models/magictime":
        (base / folder).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(base, port)
    command = [python, source / "main.py", "--listen", "127.0.0.1", "--port", str(port), *flags]
    command += ["--base-directory", base, "--database-url", "sqlite:///:memory:"]
    command += ["--disable-api-nodes", "--disable-auto-launch"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=base, env=environment, stdout=log, stderr=log)
    server.pid = process.pid
    try:
        until(lambda: process.poll() is not None or "To see the GUI go to" in server.log, "ComfyUI to start")
        assert process.poll() is None, server.log
        assert "(IMPORT FAILED)" not in server.log, server.log
        yield server
    finally:
        process.kill()
        process.wait()


class Host:
    """ComfyUI imported into this process, in float32 on the CPU. `import comfy` works once this exists."""

    def __init__(self, base, source=NEWEST, flags=FLOAT32):
        require(source)
        sys.path.insert(0, str(source))  # first, so that `nodes` is ComfyUI's and not ours
        from comfy.cli_args import args, parser

        parser.parse_args([*flags, "--base-directory", str(base)], args)
        self.input, self.models = base / "input", base / "models"
        for folder in self.input, self.models / "magictime":
            folder.mkdir(parents=True, exist_ok=True)
        self.source = source
        self._load(ROOT)

    def _load(self, path):
        import nodes

        with ThreadPoolExecutor() as thread:  # Playwright may own this thread's event loop
            loaded = thread.submit(asyncio.run, nodes.load_custom_node(str(path))).result()
        assert loaded, f"ComfyUI could not load {path}."

    def load_extras(self, *names):
        """Register stock nodes from comfy_extras, such as "nodes_freelunch"."""
        for name in names:
            self._load(self.source / "comfy_extras" / f"{name}.py")

    def call(self, node, /, **inputs):
        """Run one node by its id, as the server would, and return its outputs. Widgets left out keep their defaults."""
        import torch

        import nodes

        kind = nodes.NODE_CLASS_MAPPINGS[node]
        widgets = {name: spec[1] for name, spec in kind.INPUT_TYPES()["required"].items() if len(spec) > 1}
        defaults = {name: options["default"] for name, options in widgets.items() if "default" in options}
        with torch.inference_mode():
            result = getattr(kind(), kind.FUNCTION)(**defaults | inputs)
        return getattr(result, "result", result)
