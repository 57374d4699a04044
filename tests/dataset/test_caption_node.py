import shutil
import threading
import time

import pytest

from tests.dataset.footage import completion, shot
from tests.harness.comfyui import Graph


def test_a_workflow_captions_a_video(comfyui, server, source):
    shutil.copy(source / "bud.mp4", comfyui.input / "to caption.mp4")
    graph = Graph()
    settings = {"model": "m", "server": server.url, "title": "A rose", "hashtags": "#red #Garden", "max_tokens": 99}
    caption = graph.add(
        "MagicCaptionVideo", video=graph.add("LoadVideo", file="to caption.mp4"), keyframes=3, **settings
    )
    report = comfyui.run(graph).outputs[caption[0]]["text"][0]
    assert "Frame 3: Stage 1 of A rose." in report and report.endswith("Caption: All about A rose.")
    assert [images for _, images, _ in server.requests] == [2, 1, 0] and "Hashtags: red, garden" in server.requests[0][
        0
    ]


def test_cancel_does_not_wait_for_the_server(comfyui, server):
    reached, released = threading.Event(), threading.Event()
    server.answer = lambda *_: (reached.set(), released.wait(120), (500, {}))[2]
    graph = Graph()
    frames = graph.add("EmptyImage", width=32, height=32, batch_size=2, color=0)
    settings = {"model": "m", "server": server.url, "title": "", "hashtags": "", "keyframes": 2, "max_tokens": 9}
    graph.add("MagicCaptionVideo", video=frames, **settings)
    job = comfyui.queue(graph)
    assert reached.wait(120)
    began = time.monotonic()
    comfyui.request("/interrupt", {})
    assert comfyui.wait(job).error == "Interrupted" and time.monotonic() - began < 60
    released.set()
    assert len(server.requests) == 1


def test_frames_are_captioned_without_the_key_and_a_refusal_fails(host, server, monkeypatch):
    import torch

    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    inputs = {"video": torch.from_numpy(shot(0)) / 255, "server": server.url, "title": "a street"}
    assert host.call("MagicCaptionVideo", **inputs)[:2] == ("All about a street.", False)
    assert "secret" not in str(server.requests[0][2])
    server.answer = completion("I'm sorry, I can't.")
    with pytest.raises(Exception, match="asked 3 times, and the model refused"):
        host.call("MagicCaptionVideo", **inputs)
