"""The examples of docs/python.md, run as they stand."""

import base64
import re

import pytest

from magictime_core.video.clips import Clip
from magictime_core.video.read import probe
from tests.harness.comfyui import ROOT


@pytest.mark.slow
def test_the_examples_run_and_a_notebook_gets_a_video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    (content,) = re.findall(r'<video src="data:video/mp4;base64,(.*?)"', names["best"]._repr_html_())
    (tmp_path / "shown.mp4").write_bytes(base64.b64decode(content))
    assert [probe(Clip(tmp_path / name)).frames for name in ("flower.mp4", "chapters.gif", "shown.mp4")] == [16, 15, 48]
