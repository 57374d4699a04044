import os
import random
import subprocess
import sys

import pytest

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import require_replaceable, scratch_name, write_text
from magictime_core.util.ownership import BLANK_SEAL, is_sealed, require_apart, seal
from tests.harness.comfyui import ROOT


@pytest.mark.parametrize("seed", range(20))
def test_any_edit_breaks_a_seal(tmp_path, seed):
    draw, path = random.Random(seed), tmp_path / "file"
    path.write_bytes(draw.randbytes(draw.randrange(99)) + BLANK_SEAL.encode() + draw.randbytes(draw.randrange(99)))
    assert not is_sealed(path)
    seal(path)
    assert is_sealed(path)
    content = bytearray(path.read_bytes())
    content[draw.randrange(len(content))] ^= 1
    path.write_bytes(content)
    assert not is_sealed(path)


@pytest.mark.parametrize("content", ["", "my notes"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_of_the_users_is_refused_without_advice_to_overwrite(tmp_path, content, overwrite):
    (tmp_path / "page.html").write_text(content)
    with pytest.raises(MagicTimeError, match="never replaced") as refusal:
        require_replaceable(tmp_path / "page.html", overwrite)
    assert "--overwrite" not in str(refusal.value)


def test_an_input_is_no_output_under_another_name(tmp_path):
    (tmp_path / "a.mp4").touch()
    os.link(tmp_path / "a.mp4", tmp_path / "b.mp4")
    require_apart([tmp_path / "c.mp4", None], [tmp_path / "a.mp4", None])
    with pytest.raises(MagicTimeError, match="is an input"):
        require_apart([tmp_path / "b.mp4"], [tmp_path / "a.mp4"])


def test_the_next_run_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    killed = (
        "import os, sys; from pathlib import Path; from magictime_core.util.files import atomic\n"
        "with atomic(Path(sys.argv[1], 'clip.mp4')) as scratch: scratch.touch(); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path], cwd=ROOT)
    assert len(list(tmp_path.iterdir())) == 1
    kept = {tmp_path / scratch_name(), tmp_path / ".partial-of-the-user"}
    for path in kept:
        path.touch()
    write_text(tmp_path / "next.txt", "")
    assert set(tmp_path.iterdir()) == {*kept, tmp_path / "next.txt"}
