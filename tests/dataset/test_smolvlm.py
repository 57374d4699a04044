"""A real vision model, behind a real server and in this process. It is too small for any but the plain prompts."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from magictime_core.dataset.captioners import BadAnswer, LocalCaptioner, ServerCaptioner
from magictime_core.dataset.fusion import PLAIN_PROMPTS_FILE, read_caption_prompts
from magictime_core.errors import MagicTimeError
from tests.dataset.footage import by_file, run
from tests.harness.comfyui import unavailable, until

pytestmark = pytest.mark.slow

RED = np.full((64, 64, 3), [220, 20, 20], np.uint8)
QUESTION = "What colour is this picture? Answer with one word."


@pytest.fixture(scope="module")
def smolvlm():
    try:
        return snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*")
    except OSError as error:
        unavailable(f"SmolVLM cannot be downloaded: {error}")


@pytest.fixture
def real_server(smolvlm, tmp_path):
    """`transformers serve`, with the tiling turned off that would make each picture ten times the work."""
    model = tmp_path / "model"
    shutil.copytree(smolvlm, model)
    settings = model / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_image_splitting": False}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    log = tmp_path / "server.log"
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, stdout=file, stderr=file)

    def listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listening, "the server to start")
        yield f"http://127.0.0.1:{port}/v1", str(model)
    finally:
        process.kill()
        process.wait()


def test_a_real_server_sees_our_frames(real_server, source, out):
    assert "red" in ServerCaptioner(*real_server, max_tokens=12).ask(QUESTION, [RED]).lower()
    run(source / "bud.mp4", out, captioner=ServerCaptioner(*real_server, max_tokens=2), keyframes=1)
    assert "cut off" in by_file(out, "rejected.csv")["bud.mp4"]["reason"] and not by_file(out)


def test_a_local_model_sees_our_frames(smolvlm, tmp_path):
    captioner = LocalCaptioner(smolvlm, max_tokens=12, device="cpu")
    assert "red" in captioner.ask(QUESTION, [RED]).lower()
    captioner.max_tokens = 1
    with pytest.raises(BadAnswer, match="cut off"):
        captioner.ask("Tell a story.", [])
    with pytest.raises(MagicTimeError, match=r"Cannot load the caption model .* --captions titles"):
        LocalCaptioner(str(tmp_path)).ask(QUESTION, [])


def test_plain_prompts_get_a_caption_from_a_small_model(smolvlm, source, out):
    captioner, prompts = LocalCaptioner(smolvlm, 80, "cpu"), read_caption_prompts(PLAIN_PROMPTS_FILE)
    run(source / "bud.mp4", out, captioner=captioner, prompts=prompts, keyframes=2, keep_ordinary=True)
    assert len(by_file(out)["bud.mp4"]["name"].split()) > 3
