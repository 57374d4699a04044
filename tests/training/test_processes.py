"""Runs through `training/run.py`: killed, on two processes, and sharded."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks.random_transformers import write_small
from tests.training.fixtures import RUN, config_file, run_trainer, weights_in

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="accelerate starts several CPU processes only on Linux")


def on_two_processes(file, *options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # With no GPU in sight, accelerate's processes share the CPU.
    launch = f"--num_processes 2 --num_machines 1 --main_process_port {port}".split()
    launcher = ["-m", "accelerate.commands.launch", *launch, *options]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return json.loads(run_trainer(file, "--json", launcher=launcher, env=environment).stdout)


def assert_near(first, second):
    """Sums in another order round differently, and Adam makes much of a gradient that is nearly zero."""
    first, second = (
        torch.cat([w.flatten() for name, w in weights_in(out).items() if "lora_B" in name]) for out in (first, second)
    )
    print(f"relative difference {(first - second).norm() / first.norm():.1e}")
    assert (first - second).norm() < 1e-3 * first.norm()


def test_a_killed_run_resumes_to_the_same_weights(settings, run, tmp_path):
    shared = {"checkpoint_every": 1, "temporal": {"steps": 8, "decay": "linear"}, "stages": ["spatial", "temporal"]}
    file = config_file(tmp_path / "run.yaml", settings(**shared))
    with subprocess.Popen([sys.executable, RUN, file], stderr=subprocess.PIPE, encoding="utf-8") as process:
        line = next(line for line in process.stderr if line.startswith("temporal 3/8"))
        process.kill()
    assert all(part in line for part in ("s/step", "GiB", "left"))
    said = run_trainer(file).stderr
    assert "spatial: finished already" in said and "temporal: resuming after step" in said
    unbroken = run(out=tmp_path / "unbroken", **shared).out
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(unbroken), rtol=0, atol=0)


@on_linux
def test_two_processes_match_one(settings, unbroken, tmp_path):
    document = on_two_processes(
        config_file(tmp_path / "run.yaml", settings(cache=None, preview_every=3)), "--multi_gpu"
    )
    assert {stage["result"]["processes"] for stage in document["stages"].values()} == {2}
    assert_near(tmp_path / "out", unbroken)


@on_linux
def test_fsdp_matches_one_process(settings, run, tmp_path):
    model = write_small(tmp_path / "wan", "wan2.1-1.3b")
    shape = {"frames": 5, "width": 32, "height": 32}
    shared = {"model": model, "gradient_checkpointing": True, "eight_bit": True, "held_out": 0.25, "steps": 2, **shape}
    alone = run(out=tmp_path / "alone", **shared).out
    file = config_file(tmp_path / "run.yaml", settings(**shared, preview_every=None, keep_steps=1))
    document = on_two_processes(file, "--use_fsdp")
    assert document["stages"]["temporal"]["result"]["sharded"]
    assert [len(each["previews"]) for each in document["history"]["snapshots"]] == [1] * 4
    assert_near(tmp_path / "out", alone)


def test_a_mistake_is_one_message(tmp_path):
    said = run_trainer("--data", tmp_path, "--set", "temporal.rnak=4", ok=False).stderr
    assert said == "Error: temporal.rnak is not a setting (did you mean temporal.rank?).\n"
