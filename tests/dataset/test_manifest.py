import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from magictime_core.dataset.ledger import Ledger
from magictime_core.dataset.manifest import CaptionedClip, read_manifest
from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import Clip
from tests.dataset.footage import save, shot


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_a_folder_with_caption_files(tmp_path):
    files = {"a.v2.MOV": "", "a.v2.txt": "\ufeffA bud\r\nopens.\r\n", "broken.mp4": ""}
    save(tmp_path / "ordinary/b.mp4", shot(0, 2))
    make(tmp_path, files | {"day.1/1.jpg": "", "day.1/2.jpg": "", "day.1.txt": "Ice"})
    with pytest.raises(MagicTimeError, match=r"no caption for ordinary/b\.mp4.*--caption"):
        read_manifest(tmp_path)
    (tmp_path / "ordinary/b.txt").write_text("Cars")
    assert "Cannot read" in read_manifest(tmp_path).skipped["broken.mp4"] and len(read_manifest(tmp_path).clips) == 3
    for name in "broken.mp4", "ordinary/b.txt":
        (tmp_path / name).unlink()
    assert read_manifest(tmp_path, "For all").clips == [
        CaptionedClip("a.v2.MOV", Clip(tmp_path / "a.v2.MOV"), "A bud opens."),
        CaptionedClip("day.1", Clip(tmp_path / "day.1"), "Ice"),
        CaptionedClip("ordinary/b.mp4", Clip(tmp_path / "ordinary/b.mp4"), "For all", kind="ordinary"),
    ]


@pytest.mark.parametrize(
    ("table", "kinds"),
    [
        ("videoid,name,is_transmit\n-a,x,1\nb.c,y,1", [None, None]),
        ("videoid,name\n-a,x\nb.c,y", [None, None]),
        ("videoid;name;is_transmit\n'-a;x;0,0\nb.c;y;TRUE", ["timelapse", "ordinary"]),
        ("videoid,name,is_transmit,kind\n-a,x,1,\nb.c,y,1,Time-lapse", ["ordinary", "timelapse"]),
    ],
)
def test_chronomagic_tables(tmp_path, table, kinds):
    make(tmp_path, {"caption/ChronoMagic_train.csv": table + "\ngone", "video/-a.mp4": "", "video/b.c.mp4": ""})
    manifest = read_manifest(tmp_path)
    assert manifest == read_manifest(tmp_path / "caption/ChronoMagic_train.csv")
    assert [(each.clip.path.name, each.caption) for each in manifest.clips] == [("-a.mp4", "x"), ("b.c.mp4", "y")]
    assert [each.kind for each in manifest.clips] == kinds
    assert "line 4: there is no video 'gone'" in manifest.skipped["gone"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no clips"),
        ({"a.mp4": "", "a.txt": bytes(range(256))}, r"a\.txt is not UTF-8"),
        ({"a.mp4": "", "a.txt": "x" * 70_000}, "the limit"),
        ({"a.mp4": "", "clips.csv": "videoid,name,kind\na,x,fast"}, "line 2: kind must be"),
        ({"clips.csv": "videoid,name\n" + "x" * 5000 + ",y"}, "there is no video"),
        ({"clips.csv": "magictime_format,videoid,name\n3,a,x"}, "Update MagicTime"),
        *[({"clips.csv": f"file,name\n{name},x"}, "points outside") for name in ("../a.mp4", "/a", "C:a", "b\\..\\..")],
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(MagicTimeError, match=message):
        read_manifest(make(tmp_path, files))


def test_the_first_format_still_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/formats/dataset-v1", tmp_path / "set")
    make(tmp_path, {"raw/bud.mp4": ""})
    clip = Clip(tmp_path / "raw/bud.mp4", 0, 20, (0, 8, 96, 72))
    assert [(each.clip, each.caption, each.kind) for each in read_manifest(tmp_path / "set").clips] == [
        (clip, "=A bud opens.", "timelapse")
    ]
    assert list(Ledger.read(tmp_path / "set").edits.values()) == [{"name": "=A bud opens."}]


def test_the_second_format_still_opens(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/formats/dataset-v2", tmp_path / "set")
    make(tmp_path, {"raw/bud.mp4": "the footage", "raw/ice.mp4": "other footage"})
    manifest = read_manifest(out)
    assert [(each.clip, each.caption) for each in manifest.clips] == [(Clip(tmp_path / "raw/bud.mp4", 2, 20), "Mine")]
    assert [each.caption for each in manifest.dropped] == ["ice"]
    ledger = Ledger.read(out)
    assert [*ledger.edits.values()] == [{"name": "Mine", "start_frame": "2"}, {"keep": "no"}]
    assert [origin.frames for origin in ledger.origins.values()] == [range(20)] * 2


def test_it_needs_neither_av_nor_torch():
    code = "import sys, magictime_core.dataset.manifest; assert not {'av', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_table_gives_the_same_clips_named_or_found(tmp_path):
    make(tmp_path, {"Été.mp4": "", "captions.csv": "file,caption,start_frame\ne\u0301te\u0301,Ice,5"})
    for data in tmp_path, tmp_path / "captions.csv":
        (only,) = read_manifest(data).clips
        assert (only.clip.path.samefile(tmp_path / "Été.mp4"), only.clip.start, only.caption) == (True, 5, "Ice")
