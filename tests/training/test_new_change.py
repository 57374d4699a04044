"""From video files of a change that `mini` has never seen, to that change in ComfyUI."""

import shutil

import numpy as np
from PIL import Image

from benchmarks.keeping import red_to_blue, repainted
from magictime_core.video.write import write_video
from magictime_core.weights.kinds import ADAPTER_KINDS
from tests.harness.workflows import mini_graph
from tests.training.fixtures import run_trainer
from training.mini.scenes import SIZE

PROMPT = "a red tower turns blue"
STEPS = ["spatial.steps=5", "temporal.steps=200", "text.steps=5"]
SETTINGS = [*STEPS, "spatial.batch=8", "temporal.batch=1", "text.batch=1", "windows=1", "preview_every=0"]
SETTINGS += ["rehearsal_share=0"]  # benchmarks/keeping.py measures what is kept


def generated(comfyui, adapters, seed):
    graph, frames, _ = mini_graph(PROMPT, adapters, width=SIZE, height=SIZE, frames=16, steps=6, seed=seed)
    graph.add("PreviewImage", images=frames)
    return np.stack([np.asarray(Image.open(path)) for path in comfyui.run(graph).files])


def test_mini_learns_a_new_change_from_video_files(comfyui, tmp_path):
    for seed in range(4):
        write_video(tmp_path / f"clips/{seed}.mp4", repainted(seed), 24)
    options = ["--data", "clips", "--caption", PROMPT, "--out", "mine", "--start-from", "mini"]
    run_trainer(*options, *(f"--set={setting}" for setting in SETTINGS), cwd=tmp_path)

    names = [f"{kind}_adapter" for kind in ADAPTER_KINDS]
    for name in names:
        shutil.copy(tmp_path / f"mine/{name}.safetensors", comfyui.models / f"magictime/repaint-{name}.safetensors")
    truth = np.mean([red_to_blue(repainted(seed)) for seed in range(4)])
    before, after = (
        np.mean([red_to_blue(generated(comfyui, adapters, seed)) for seed in range(2)]) / truth
        for adapters in (dict.fromkeys(names, "mini"), {name: f"repaint-{name}.safetensors" for name in names})
    )
    print(f"share of the true change: {before:.2f} before, {after:.2f} after")
    assert abs(before) < 0.1 and after > 0.5
