"""Pictures, stages, length, chapters, restyling and drafts on the command line: that each does what it is told."""

import weakref
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from magictime_core import Pipeline
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline import clips
from magictime_core.pipeline.inputs import as_pixels
from magictime_core.video.clips import Clip
from magictime_core.video.pictures import read_picture
from magictime_core.video.read import probe, stream_frames
from magictime_core.video.write import read_settings, write_video
from tests.test_generate import PROMPT, SMALL, clip_of, generate
from training.mini.footage import example

QUICK = ["--model", "mini", "--frames", 4, "--size", 64, "--steps", 2]


@pytest.fixture(scope="module")
def mini():
    return Pipeline.from_pretrained("mini")


@pytest.fixture(scope="module")
def flower():
    return example("flower", "red", size=64)


def frames_at(path):
    return np.stack(list(stream_frames(Clip(path))))


def gap(one, other):
    return np.abs(one.astype(int) - other).max()


def round_trip(pipeline, frames):
    pixels = pipeline.backbone.decode(pipeline.backbone.encode(as_pixels(frames)))
    return ((pixels.movedim(1, -1) + 1) * 127.5).clamp(0, 255).round().numpy()


def test_a_picture_is_a_path_an_image_or_an_array(mini, flower, tmp_path):
    image = Image.fromarray(flower[0]).resize((90, 70))
    image.save(tmp_path / "bud.png")
    wanted = clip_of(mini, start_image=tmp_path / "bud.png")
    for picture in str(tmp_path / "bud.png"), image, image.convert("RGBA"), np.array(image), np.array(image) / 255:
        assert np.array_equal(clip_of(mini, start_image=picture), wanted)
    with pytest.raises(MagicTimeError, match=r"\[height, width, 3\]"):
        clip_of(mini, start_image=np.array(image).T)


def test_a_clip_starts_and_ends_on_photos_as_a_viewer_shows_them(mini, flower, tmp_path):
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    wide = np.pad(flower[0], [(0, 0), (30, 30), (0, 0)], mode="edge")
    Image.fromarray(np.rot90(wide)).save(tmp_path / "first.png", exif=on_its_side)
    Image.new("LA", (301, 7)).save(tmp_path / "clear.png")
    pictures = ["--start-image", tmp_path / "first.png", "--end-image", tmp_path / "clear.png"]
    generate(PROMPT, *QUICK, *pictures, "--out", tmp_path / "out")
    wanted = round_trip(mini, np.stack([flower[0], np.full_like(flower[0], 255)]))
    assert gap(frames_at(tmp_path / "out")[[0, -1]], wanted) <= 1
    assert read_settings(tmp_path / "out")["start_image"] == "first.png"


def test_a_photo_with_a_tag_of_the_wrong_type_is_still_turned_upright(tmp_path):
    exif = Image.Exif()
    exif.update({0x010F: "phone", 0x0112: 6})
    text_as_resolution = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")
    Image.linear_gradient("L").save(tmp_path / "odd.jpg", exif=text_as_resolution)
    picture = read_picture(tmp_path / "odd.jpg", 8, 8)
    assert picture[:, 0].min() > 200 and picture[:, -1].max() < 50


def test_stages_that_all_say_the_same_give_the_plain_clip(first_mini):
    mini, staged = Pipeline.from_pretrained("mini"), "a flower: red -> red @20% -> red"
    assert gap(clip_of(mini, staged), clip_of(mini, "a flower, red")) <= 1
    assert gap(clip_of(mini, "a red flower -> a blue tower"), clip_of(mini, "a blue tower -> a red flower")) > 10
    assert gap(clip_of(mini, staged, official=True), clip_of(mini, staged)) > 1


@pytest.mark.parametrize(
    ("length", "count", "fps"), [(["--seconds", 1], 24, 24), (["--seconds", 0.7, "--fps", 10], 7, 10)]
)
def test_any_length_keeps_the_first_and_last_frame(mini, tmp_path, length, count, fps):
    for name in "out", "out.mp4":
        generate(PROMPT, *QUICK, *length, "--out", tmp_path / name)
    info = probe(Clip(tmp_path / "out.mp4"))
    assert (info.frames, info.fps) == (count, pytest.approx(fps))
    assert np.array_equal(frames_at(tmp_path / "out")[[0, -1]], clip_of(mini)[[0, -1]])


def test_chapters_share_a_frame_and_pictures_go_to_the_ends(mini, flower, tmp_path):
    Image.fromarray(flower[-1]).save(tmp_path / "last.png")
    chapters = ["--then", "ice melts", "--then", "a bud -> a flower", "--end-image", tmp_path / "last.png"]
    generate(PROMPT, *QUICK, *chapters, "--out", tmp_path / "out")
    frames = frames_at(tmp_path / "out")
    assert len(frames) == 10 and np.array_equal(frames[:4], clip_of(mini))
    assert gap(frames[-1:], round_trip(mini, flower[-1:])) <= 1
    generate(PROMPT, *QUICK, *chapters, "--best-of", 2, "--seconds", 1, "--out", tmp_path / "long")
    assert gap(frames_at(tmp_path / "long")[23], frames[-1]) <= 1
    assert {"seed": 0, "best_of": 2, "then": chapters[1:4:2]}.items() <= read_settings(tmp_path / "long").items()


def test_each_chapter_starts_on_the_last_frame_and_frees_those_before(mini, monkeypatch):
    generate_clip, made, ends = clips.generate_clip, [], []

    def watched(*arguments):
        assert sum(frames() is not None for frames in made) <= 2
        result = generate_clip(*arguments)
        made.append(weakref.ref(result.frames))
        ends.append(result.frames[[0, -1]])
        return result

    monkeypatch.setattr(clips, "generate_clip", watched)
    assert len(mini(PROMPT, then=[PROMPT] * 5, **SMALL)) == 19
    assert all(gap(before[1], after[0]) <= 1 for before, after in pairwise(ends))


def test_restyling_strays_further_with_strength(tmp_path):
    footage, errors = example("flower", "red"), []
    write_video(tmp_path / "real", footage, 8)
    for strength in 0.1, 0.9:
        options = ["--model", "mini", "--frames", 4, "--restyle", tmp_path / "real", "--restyle-strength", strength]
        generate("a blue tower is built", *options, "--out", tmp_path / "out", "--overwrite")
        errors.append(np.abs(frames_at(tmp_path / "out").astype(int) - footage[::5]).mean())
    assert errors[0] < min(4, errors[1] / 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--start-image", "absent.png"], "absent.png"),
        (["--end-image", "notes.png"], "notes.png .* not a picture"),
        (["--start-image", "bud.png", "--end-image", "bud.png", "--frames", 2], "fill the whole clip"),
        (["--then", "more", "--frames", 1], "fill the whole clip"),
        (["--then", " "], "empty"),
        (["--seconds", 0], "from 2 frames to"),
        (["--seconds", "inf"], "from 2 frames to"),
        (["--seconds", 2, "--fps", 0], "frame rate"),
        (["--restyle", "absent.mp4"], "absent.mp4"),
        (["--restyle", "real", "--restyle-strength", 1.5], "at most 1"),
        (["--restyle", "real", "--then", "more"], "either --restyle or --then"),
        (["--restyle-strength", 0.5], "needs a time-lapse"),
    ],
)
def test_bad_direction_names_the_cause(flower, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.png").write_text("not a picture")
    Image.fromarray(flower[0]).save("bud.png")
    write_video(tmp_path / "real", flower[:2], 8)
    with pytest.raises((MagicTimeError, FileNotFoundError), match=cause):
        generate(PROMPT, *QUICK, *arguments, "--out", "clip.mp4")
    assert not (tmp_path / "clip.mp4").exists()
