import json
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

from benchmarks.cleaning import save_photos
from benchmarks.raw_recordings import Recording
from magictime_core.errors import MagicTimeError
from magictime_core.video import chart
from magictime_core.video.analysis import Samples
from magictime_core.video.choice import choose_frames, draw_strategy, even_frames
from magictime_core.video.clips import Clip
from magictime_core.video.cuts import find_cuts
from magictime_core.video.extract import extract
from magictime_core.video.read import probe, read_frames
from tests.harness.comfyui import Graph
from tests.video.made import encoded, numbered, numbers, scene, shot


@pytest.mark.parametrize(
    ("cuts", "timelapse", "share"), [(0, True, 0.9), (3, True, 0.9), (4, True, 0.1), (0, False, 0)]
)
def test_equation_10(cuts, timelapse, share):
    rng = np.random.default_rng(0)
    draws = [draw_strategy(cuts, rng, timelapse) for _ in range(4000)]
    assert draws.count("uniform") / 4000 == pytest.approx(share, abs=0.02)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(0.001, 10), max_size=80), st.integers(2, 40), st.sampled_from(["uniform", "window"]))
def test_any_clip_gives_the_count_in_order_and_repeats_only_if_short(gaps, count, strategy):
    times = np.cumsum([0, *gaps])
    chosen = choose_frames(times, count, strategy, np.random.default_rng(0))
    assert len(chosen) == count and chosen == sorted(chosen) and set(chosen) <= set(range(len(times)))
    assert len(set(chosen)) == min(count, len(times))
    assert strategy == "window" or (chosen[0], chosen[-1]) == (0, len(gaps))


def test_even_frames_go_by_time():
    assert even_frames(np.array([*np.arange(0, 1, 0.1), 1, 2, 3]), 4) == [0, 10, 11, 12]
    assert even_frames((np.arange(101) / 30).round(3), 81) == even_frames(np.arange(101), 81)


def test_a_window_is_seeded_and_stays_inside_a_shot():
    def window(seed, cuts):
        return choose_frames(np.arange(200), 16, "window", np.random.default_rng(seed), cuts)

    assert window(1, []) == window(1, []) != window(2, [])
    assert {tuple(window(seed, [50, 112, 150])) for seed in range(20)} == {tuple(range(a, a + 61, 4)) for a in (50, 51)}
    assert set(np.diff(window(0, [40, 80, 120, 160]))) == {2}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    frames = np.concatenate([shot(seed) for seed in range(5)])
    return encoded(tmp_path_factory.mktemp("extract") / "five shots.mp4", frames)


def test_the_command(magictime, edited, tmp_path):
    options = ["--out", tmp_path / "frames.v2", "--chart", tmp_path / "chart.png"]
    found = json.loads(magictime("extract", edited, "--json", *options).stdout)
    assert (found["frames"], found["cuts"], found["strategy"]) == (100, [20, 40, 60, 80], "window")
    written = [Image.open(path) for path in sorted((tmp_path / "frames.v2").glob("*.png"))]
    assert np.array_equal(written, read_frames(Clip(edited), found["indices"]))
    row = np.asarray(Image.open(tmp_path / "chart.png"))[chart.TOP - 3]
    marks = np.flatnonzero((row == ImageColor.getrgb(chart.CUT)).all(1))
    assert set(((marks - chart.LEFT) / (chart.RIGHT - chart.LEFT) * 100).round()) == {20, 40, 60, 80}
    assert "already exists" in magictime("extract", edited, *options, ok=False).stderr
    assert "Strategy: change" in magictime("extract", edited, "--count", 4, "--max-cuts", 4).stdout
    unused = [
        "--seed=1",
        "--stride=2",
        "--no-clean",
        "--max-cuts=1",
        "--clip-model=x",
        "--reader=decord",
        "--overwrite",
    ]
    uniform = magictime("extract", edited, "--count", 4, "--strategy", "uniform", *unused)
    assert "Frames: 0, 33, 66, 99" in uniform.stdout and uniform.stderr.count("has no effect") == len(unused)
    assert all(f"{option.partition('=')[0]} has no effect" in uniform.stderr for option in unused)


@pytest.mark.parametrize("count", [1, 16])
def test_auto_says_when_a_clip_looks_like_ordinary_video(tmp_path, count):
    wide = scene(5, 220, 64)
    frames, samples = np.stack([wide[:, left : left + 96] for left in range(60)]), Samples(60)
    info = probe(Clip(encoded(tmp_path / "pan.mp4", frames)))
    (warning,) = extract(info, find_cuts(samples.watch(frames)), samples, count).document()["warnings"]
    assert "ordinary video" in warning and "uniform" in warning


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """A folder of photos as a camera left them, and the truth about them."""
    source = [Image.fromarray(frame).resize((150, 100)) for frame in shot(3)]
    recording = Recording(source, ["night", "flicker", "bump"], seed=1, count=120, side=128)
    save_photos(recording, folder := tmp_path_factory.mktemp("raw"))
    return folder, recording


def test_the_command_cleans_a_raw_recording_unless_told_not_to(magictime, raw, tmp_path):
    folder, recording = raw
    found = json.loads(magictime("extract", folder, "--json", "--out", tmp_path / "clean").stdout)
    chosen = found["indices"]
    assert found["strategy"] == "change" and not any(recording.faults[chosen]) and not found["warnings"]
    assert {"night", "still", "damaged"} <= set(found["dropped"]) and found["progress"] == sorted(found["progress"])
    assert sorted(map(int, found["damaged"])) == np.flatnonzero(recording.faults == "damaged").tolist()
    report = magictime("extract", folder, "--no-clean", "--out", tmp_path / "shot").stdout
    assert "night or twilight" in report and "Levelled" not in report
    clean, as_shot = (read_frames(Clip(tmp_path / name), range(16)) for name in ("clean", "shot"))
    assert np.array_equal(as_shot, read_frames(Clip(folder), chosen))
    assert clean[:, :10].std(axis=0).mean() < as_shot[:, :10].std(axis=0).mean() / 3


def test_a_chart_replaces_only_an_unedited_chart(tmp_path):
    path, picture = tmp_path / "chart.png", np.zeros((8, 8, 3), np.uint8)
    Image.new("RGB", chart.FIRST_FORMAT, chart.PAPER).save(path)
    chart.check_chart(path, overwrite=True)
    chart.write_chart(path, picture)
    chart.check_chart(path, overwrite=True)
    assert np.array_equal(Image.open(path), picture)
    Image.fromarray(picture).save(path)
    with pytest.raises(MagicTimeError, match="never replaced"):
        chart.check_chart(path, overwrite=True)


def test_the_node_cleans_as_the_command_does_and_gives_even_sides(host, raw, caplog):
    import torch

    _, recording = raw
    photos = torch.from_numpy(np.stack(list(recording.photos()))) / 255
    frames, _, report = host.call("MagicFrameExtractor", video=photos, strategy="auto")
    as_shot = host.call("MagicFrameExtractor", video=photos, strategy="change", clean=False)[0]
    assert "night" in report and frames[:, :10].std(0).mean() < as_shot[:, :10].std(0).mean() / 3
    for width, shape in (0, (84, 126)), (100, (66, 100)):
        still = photos[recording.faults == ""][:1, :85, :127].expand(20, -1, -1, -1)
        assert host.call("MagicFrameExtractor", video=still, strategy="auto", width=width)[0].shape[1:3] == shape
    assert "no change" in caplog.text


def test_the_command_names_bad_input(magictime, edited, tmp_path):
    (tmp_path / "empty.mp4").touch()
    assert "empty.mp4" in magictime("extract", tmp_path / "empty.mp4", ok=False).stderr
    assert "not 0" in magictime("extract", edited, "--count", 0, ok=False).stderr
    assert "is an input" in magictime("extract", edited, "--out", edited, "--overwrite", ok=False).stderr


def test_the_node_takes_files_buffers_and_images_alike(host, edited):
    import torch
    from comfy_api.v0_0_2 import InputImpl, Types

    images = torch.from_numpy(read_frames(Clip(edited), range(100))) / 255
    inputs = [
        InputImpl.VideoFromFile(str(edited)),
        InputImpl.VideoFromFile(BytesIO(edited.read_bytes())),
        InputImpl.VideoFromComponents(Types.VideoComponents(images, 25)),
        images,
    ]
    for video in inputs:
        frames, picture, report = host.call("MagicFrameExtractor", video=video, count=4, strategy="uniform")
        assert torch.equal(frames, images[[0, 33, 66, 99]])
        assert "Cuts: 20, 40, 60, 80" in report and picture.shape == (1, chart.HEIGHT, chart.WIDTH, 3)
    assert host.call("MagicFrameExtractor", video=images, strategy="auto", height=32)[0].shape == (16, 32, 48, 3)


@pytest.mark.parametrize("fixture", ["comfyui", "oldest_comfyui"])
@pytest.mark.comfyui
@pytest.mark.slow
def test_the_node_honours_a_trim_in_a_running_comfyui(fixture, request):
    server = request.getfixturevalue(fixture)
    encoded(server.input / "numbered.mp4", numbered(100))
    graph = Graph()
    video = graph.add("LoadVideo", file="numbered.mp4")
    trimmed = graph.add("Video Slice", video=video, start_time=1.0, duration=2.0, strict_duration=False)
    frames = graph.add("MagicFrameExtractor", video=trimmed, count=2, strategy="uniform", seed=0)
    graph.add("SaveImage", images=frames, filename_prefix="chosen")
    saved = [path for path in server.run(graph).files if path.name.startswith("chosen")]
    assert numbers(np.asarray(Image.open(path)) for path in saved) == [25, 74]
