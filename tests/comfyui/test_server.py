"""The nodes in a running ComfyUI, through its API."""

import subprocess
import sys

import av
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from magictime_core.weights.card import Defaults
from magictime_core.weights.models import locate
from tests.harness.comfyui import NEWEST, PACK, ROOT, require, until
from tests.harness.workflows import PROMPT, error, mini_graph

START_UP = """
import sys
from pathlib import Path
from comfyui import Host

def libraries():
    return {name.split(".")[0] for name in sys.modules if name.split(".")[0].isidentifier()} - sys.stdlib_module_names

class Watched(Host):
    def _load(self, path):
        import comfy_api.v0_0_2, comfy_config.config_parser, nodes
        before = libraries()
        super()._load(path)
        print("Imported:", *libraries() - before)

Watched(Path(sys.argv[1]))
"""


def saved_latents(server, stock=False, foreign_patch=False, **settings):
    graph, _, latents = mini_graph(**settings)
    inputs = graph[latents[0]]["inputs"]
    if foreign_patch:
        inputs["model"] = graph.add("PerturbedAttentionGuidance", model=inputs["model"], scale=1.0)
    if stock:
        shared = {name: inputs[name] for name in ("model", "positive", "negative", "seed", "steps", "cfg")}
        empty = graph.add("EmptyLatentImage", width=64, height=64, batch_size=4)
        latents = graph.add(
            "KSampler", **shared, latent_image=empty, sampler_name="euler", scheduler="normal", denoise=1
        )
    graph.add("SaveLatent", samples=latents, filename_prefix="clip")
    return load_file(server.run(graph).files[0])["latent_tensor"]


def test_a_prompt_becomes_the_same_video_as_on_the_command_line(comfyui, magictime, tmp_path):
    graph, frames, _ = mini_graph(width=96, height=96, frames=16, seed=7, steps=4, cfg=2.0)
    graph.add("SaveImage", images=frames, filename_prefix="frame")
    video = graph.add("CreateVideo", images=frames, fps=8)
    graph.add("SaveVideo", video=video, filename_prefix="flower", format="mp4", codec="h264")
    run = comfyui.run(graph)
    assert "not the tuned one" not in run.log
    with av.open(next(path for path in run.files if path.suffix == ".mp4")) as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(96, 96)] * 16

    settings = ["--model", "mini", "--seed", 7, "--steps", 4, "--cfg", 2, "--size", "96x96", "--negative", ""]
    magictime("generate", PROMPT, *settings, "--device", "cpu", "--out", tmp_path / "frames")
    commanded = np.stack([Image.open(path) for path in sorted(tmp_path.rglob("*.png"))])
    queued = np.stack([Image.open(path) for path in run.files if path.suffix == ".png"])
    assert np.abs(commanded.astype(int) - queued).max() <= 1  # the stock node truncates where we round


@pytest.mark.parametrize("settings", [{}, {"stock": True}, {"foreign_patch": True}], ids=str)
def test_the_oldest_comfyui_gives_the_same_clip(comfyui, oldest_comfyui, settings):
    assert error(saved_latents(oldest_comfyui, **settings), saved_latents(comfyui, **settings)) < 1e-4


@pytest.mark.parametrize("version", ["comfyui", "oldest_comfyui"])
def test_every_node_has_tooltips_and_a_help_page(comfyui, request, version):
    server = request.getfixturevalue(version)
    nodes = {name: node for name, node in server.request("/object_info").items() if node["category"] == "MagicTime"}
    assert {"MagicModelLoader", "MagicAdapterLoader", "MagicTextEncode", "MagicTimeSampler"} <= nodes.keys()
    for name, node in nodes.items():
        page = server.read(f"/extensions/{PACK}/docs/{name}.md").decode()
        for widget, (_, options) in (node["input"]["required"] | node["input"].get("optional", {})).items():
            assert options["tooltip"] and f"`{widget}`" in page, f"{name}.{widget}"
        assert "|---" not in page, f"The help panel is too narrow for the table of {name}."


def test_the_samplers_defaults_are_the_models_own_and_the_releases_are_the_papers(comfyui):
    inputs = comfyui.request("/object_info/MagicTimeSampler")["MagicTimeSampler"]["input"]["required"]
    paper = {"frames": 16, "width": 512, "height": 512, "steps": 25, "cfg": 8}
    assert {name: getattr(Defaults(), name) for name in paper} == paper
    assert all(inputs[name][1]["default"] == 0 for name in paper)


def test_a_mistake_is_one_message(comfyui):
    graph, frames, _ = mini_graph(loader={"temporal_adapter": "release"})
    graph.add("PreviewImage", images=frames)
    assert (
        comfyui.attempt(graph).error.strip()
        == "temporal_adapter is release, but this model is mini. Choose mini there."
    )


def test_a_file_replaced_under_the_same_name_runs_the_workflow_again(comfyui):
    path = comfyui.models / "magictime/retrained.safetensors"
    path.write_bytes(locate("mini").adapters["text"].read_bytes())
    graph, frames, _ = mini_graph(loader={"text_adapter": path.name})
    graph.add("PreviewImage", images=frames)
    comfyui.run(graph)
    path.write_bytes(b"")
    assert "is empty" in comfyui.attempt(graph).error
    path.unlink()


def test_a_run_after_an_interruption_is_normal(comfyui):
    expected = saved_latents(comfyui, seed=11)
    graph, frames, _ = mini_graph(steps=999, frames=32, width=128, height=128)
    graph.add("PreviewImage", images=frames)
    log_from, job = len(comfyui.log), comfyui.queue(graph)
    until(lambda: "/999" in comfyui.log[log_from:], "sampling to begin")
    comfyui.request("/interrupt", {})
    assert comfyui.wait(job).error == "Interrupted"
    assert torch.equal(saved_latents(comfyui, seed=11), expected)


def test_two_hundred_prompts_take_no_more_memory_than_forty(comfyui):
    def memory_after(numbers):
        for number in numbers:
            loader = {"temporal_strength": 1 - number // 4 / 100, "spatial_strength": 1 - number // 8 / 100}
            graph, frames, _ = mini_graph(f"a red flower blooms {number}", loader, seed=number, steps=1, frames=2)
            graph.add("PreviewImage", images=frames)
            job = comfyui.queue(graph)
        assert comfyui.wait(job).error is None
        return psutil.Process(comfyui.pid).memory_info().rss / 2**20

    settled = memory_after(range(40))
    assert memory_after(range(40, 200)) - settled < 60  # MiB
    assert "memory leak" not in comfyui.log


@pytest.mark.slow
@pytest.mark.comfyui
def test_starting_imports_no_library_that_comfyui_has_not(tmp_path):
    require(NEWEST)
    started = subprocess.run(
        [sys.executable, "-c", START_UP, tmp_path], cwd=ROOT / "tests/harness", capture_output=True, text=True
    )
    assert started.stdout.splitlines()[-1:] == ["Imported: magictime_core"], started.stderr
