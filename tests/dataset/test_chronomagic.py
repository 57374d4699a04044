import io
import os
import zipfile

import pytest

from magictime_core.dataset.chronomagic import ARCHIVE, REPOSITORY
from magictime_core.dataset.manifest import CHRONOMAGIC_TABLE, read_manifest
from tests.harness.hub import Hub


@pytest.mark.slow
def test_the_download_is_ready_for_training(source, out, tmp_path, magictime):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as opened:
        opened.write(source / "bud.mp4", "video/-bud_0.mp4")
        opened.writestr("../../ice.mp4", (source / "ice.mp4").read_bytes())
        opened.writestr("__MACOSX/._ice.mp4", "")
    with Hub() as hub:
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        hub.publish(f"datasets/{REPOSITORY}", CHRONOMAGIC_TABLE, b"videoid,name,is_transmit\n-bud_0,Bud,1\nice,Ice,1")
        assert "video.zip" in magictime("download", "chronomagic", "--out", out, env=environment, ok=False).stderr
        hub.publish(f"datasets/{REPOSITORY}", ARCHIVE, archive.getvalue())
        for _ in range(2):
            magictime("download", "chronomagic", "--out", out, env=environment)
    assert len(hub.transfers) == 2 and not (out / ARCHIVE).exists() and not (tmp_path / "ice.mp4").exists()
    clips = read_manifest(out).clips
    assert [(each.caption, each.kind) for each in clips] == [("Bud", None), ("Ice", None)]
    assert clips[1].clip.path.read_bytes() == (source / "ice.mp4").read_bytes()
