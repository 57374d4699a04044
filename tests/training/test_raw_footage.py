"""Training on raw recordings: what is learned from, and what the dry run shows of it."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.cleaning import save_photos
from benchmarks.raw_recordings import Recording
from magictime_core.video.analysis import analyse_clip
from magictime_core.video.clips import Clip
from tests.video.made import shot
from training.config import load_config
from training.dry_run import plan, report
from training.footage import View
from training.samples import Sampler
from training.video_footage import VideoFootage


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """A folder with a recording of a change and one of none, and the truth about the first."""
    data, source = tmp_path_factory.mktemp("raw"), [Image.fromarray(frame).resize((150, 100)) for frame in shot(3)]
    for name, frames in ("still &amp;", source[:1]), ("disc", source):
        recording = Recording(frames, ["night", "flicker", "bump"], seed=1, count=120, side=128)
        (data / name).mkdir()
        save_photos(recording, data / name)
    return data, recording


def footage_of(data, cache, **settings):
    config = load_config(None, {"data": data, "caption": "a disc grows", **settings})
    return config, VideoFootage(config, data, cache, [(96, 64)], "encoder")


@pytest.mark.parametrize("frames", [1, 16])
def test_stills_windows_and_whole_clips_have_only_usable_frames(raw, tmp_path, frames):
    data, recording = raw
    config, footage = footage_of(data, tmp_path)
    views = Sampler("stage", footage.clips, [0], config, config.temporal, frames, "").views()
    assert len(views) > 2 and not any(recording.faults[[frame for view in views for frame in view.frames]])


def test_frames_are_cleaned_unless_told_not_to_and_the_cache_tells_them_apart(raw, tmp_path):
    (_, clean), (_, as_shot) = footage_of(raw[0], tmp_path), footage_of(raw[0], tmp_path, clean=False)
    view = View(0, tuple(clean.clips[0].analysis.choose(16)))
    assert list(view.frames) == as_shot.clips[0].analysis.choose(16) and clean.key(view) != as_shot.key(view)
    steady, unsteady = (np.stack(list(each.read([view]).values()))[:, :8].std(axis=0) for each in (clean, as_shot))
    assert steady.mean() < unsteady.mean() / 3


def test_the_paper_preset_goes_by_position(raw):
    described = plan(load_config(None, {"data": raw[0], "caption": "a disc", "preset": "paper"}))["clips"][0]
    assert (described["strategy"], described["indices"]) == ("uniform", np.linspace(0, 119, 16).round().tolist())


@pytest.mark.slow
def test_the_dry_run_plays_the_frames_and_warns_of_no_change(raw, page, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    document = plan(load_config(None, {"data": raw[0], "caption": "a disc"}), with_page=True)
    disc, still = document["clips"]
    assert disc["indices"] == analyse_clip(Clip(raw[0] / "disc")).choose(16) and not disc["warning"]
    assert "no change" in still["warning"]
    assert all(words in report(document) for words in ("night or twilight", "Warning: These frames", "file://"))
    page.goto(Path(document["page"]).as_uri())
    assert page.locator("#clip-0 frame-player").first.get_attribute("frames").split() == list(map(str, disc["indices"]))
    page.locator("#clip-0 canvas").first.wait_for()
    assert "still &amp;: These frames show no change" in page.inner_text("body")
