"""Keyframes, infill, pace and size through `generate`: that each does what it is told."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.random_transformers import write_small
from magictime_core import Pipeline, retime
from magictime_core.backbones.catalogue import TRANSFORMERS, spec_of
from magictime_core.errors import MagicTimeError
from magictime_core.pipeline import clips
from magictime_core.pipeline.infill import SavedLinks
from magictime_core.pipeline.inputs import framed
from magictime_core.pipeline.options import Request, keyframes_of
from magictime_core.pipeline.plan import plan_for
from magictime_core.pipeline.settings import with_few_steps
from magictime_core.video.score.measure import measure
from magictime_core.video.write import read_settings, write_video
from magictime_core.weights.few_step import FewStep
from magictime_core.weights.release import model_folders
from tests.harness.limits import full_beyond
from tests.test_directing import QUICK, frames_at, gap, round_trip
from tests.test_generate import PROMPT, SMALL, clip_of, generate
from training.mini.footage import example

RELEASE, MINI, WAN = spec_of("release"), spec_of("mini"), TRANSFORMERS["wan2.2-i2v-a14b"]
PICTURE = np.zeros((40, 30, 3), np.uint8)


@pytest.fixture(scope="module")
def mini():
    return Pipeline.from_pretrained("mini")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = example("flower", "red", size=64)[::5]
    for name, frame in zip("abcd", frames):
        Image.fromarray(frame).save(f"{name}.png")
    return frames


@pytest.fixture
def requests(monkeypatch):
    """What the model is asked for."""
    asked, generate_clip = [], clips.generate_clip
    monkeypatch.setattr(clips, "generate_clip", lambda *given: asked.append(given[1]) or generate_clip(*given))
    return asked


@pytest.mark.parametrize(
    ("spec", "options", "first", "film"),
    [
        (RELEASE, {}, (512, 512), (512, 512)),
        (RELEASE, {"size": "448x576"}, (448, 576), (448, 576)),
        (RELEASE, {"size": "1080x1920"}, (512, 768), (1080, 1920)),
        (RELEASE, {"size": "1001x999", "upscale": 2}, (512, 512), (1001, 999)),
        (RELEASE, {"size": "512x768", "upscale": 1.5}, (512, 768), (768, 1152)),
        (RELEASE, {"size": 1024, "upscale": 1}, (1024, 1024), (1024, 1024)),
        (RELEASE, {"keyframe": PICTURE}, (512, 640), (30, 40)),
        (MINI, {"size": "1080x1920"}, (96, 96), (1080, 1920)),
        (WAN, {"size": "1080x1920"}, (480, 832), (1080, 1920)),
    ],
)
def test_any_size_is_made_in_a_shape_that_the_model_knows(spec, options, first, film):
    plan = plan_for(Request(**options), spec, steerable=False)
    assert (plan.clip.size, plan.size) == (first, film)


@pytest.mark.parametrize(
    ("options", "steerable", "told", "resampled", "moments"),
    [
        ({"progress": "loop"}, True, "loop", False, []),
        ({"progress": "loop"}, False, None, True, []),
        ({"progress": "0.2 -> 0.6 -> 0.6", "seconds": 3}, True, "0.200000 -> 0.600000", True, []),
        ({"progress": "loop", "prompt": "a -> b"}, True, None, True, []),
        ({"progress": "0 -> 0.5", "keyframe": [PICTURE] * 2}, False, None, True, [0, 1]),
        ({"progress": "reverse", "start_image": PICTURE}, False, None, True, [1]),
        ({"progress": "loop", "keyframe": [PICTURE] * 3}, False, None, True, [0, 0.5, 1]),
        ({"progress": "0.5 -> 1", "start_image": PICTURE}, True, "0.500000 -> 1.000000", True, [0]),
    ],
)
def test_a_curve_is_told_or_resampled(options, steerable, told, resampled, moments):
    plan = plan_for(Request(**options), RELEASE, steerable)
    assert (plan.clip.progress, plan.curve is not None) == (told, resampled)
    assert [each.moment for each in keyframes_of(plan.clip)] == moments


def test_a_start_picture_leaves_a_part_of_the_change_a_part():
    assert plan_for(Request(start_image=PICTURE, progress="0 -> 0.5"), RELEASE, False).curve.values == (0, 0.5)


@pytest.mark.parametrize("seed", range(30))
def test_keyframes_at_any_moments_each_get_a_frame_of_their_own_in_order(seed):
    rng = np.random.default_rng(seed)
    moments = np.sort(rng.uniform(0.001, 0.999, rng.integers(1, 14))).tolist()
    request = Request(start_image=PICTURE, end_image=PICTURE, keyframe=[(PICTURE, each) for each in moments])
    numbered = clips.numbered(request, 16)
    assert [numbered[number].moment for number in sorted(numbered)] == [0, *moments, 1] and max(numbered) == 15


def test_the_model_sees_as_much_of_a_picture_as_the_film_shows():
    photo = np.broadcast_to(np.arange(160, dtype=np.uint8)[:, None, None], (160, 90, 3))
    shown = framed(photo, (1080, 1920), (96, 96))
    assert shown.shape == (96, 96, 3) and (shown[0, 0, 0], shown[-1, 0, 0]) == (0, 159)


def test_a_clip_passes_through_its_keyframes_and_can_be_made_again(mini, photos, tmp_path):
    generate(PROMPT, *QUICK, "--frames", 7, "--keyframe", "d.png@100%", "--keyframe", "b.png @ 33,3%", "--out", "out")
    assert gap(frames_at(tmp_path / "out")[[2, 6]], round_trip(mini, photos[[1, 3]])) <= 1
    generate("--from", "out", "--out", "again")
    assert read_settings(tmp_path / "again")["keyframe"] == ["d.png@100%", "b.png@33.3%"]


def test_what_is_kept_has_the_pictures_own_resolution(mini, tmp_path):
    photo, mask = np.random.default_rng(0).integers(0, 256, (333, 201, 3), np.uint8), np.zeros((333, 201), bool)
    mask[200:] = True
    erased = np.dstack([photo, 255 * mask.astype(np.uint8)])
    for keep in mask, erased:
        frames = mini(PROMPT, frames=3, steps=1, seconds=0.25, start_image=photo, keep=keep).frames
        assert (frames[:, 200:] == photo[200:]).all() and gap(frames[-1, :150], photo[:150]) > 50


def test_photos_alone_are_joined_by_links_with_no_other_model(photos, requests, tmp_path):
    keyframes = ["--keyframe", "a.png", "--keyframe", "b.png@25%", "--keyframe", "d.png"]
    generate(PROMPT, *QUICK[2:], "--infill", "mini", *keyframes, "--seconds", 1.04, "--out", "out")
    assert [request.progress for request in requests] == ["0.000000 -> 0.250000", "0.250000 -> 1.000000"]
    assert np.array_equal(frames_at(tmp_path / "out")[[0, 6, 24]], photos[[0, 1, 3]])


def test_more_keyframes_than_a_clip_holds_are_joined_by_links(mini, photos, requests):
    assert len(mini(PROMPT, **SMALL, keyframe=photos)) == 10 and len(requests) == 3


def test_a_stopped_film_goes_on_from_its_last_link(photos, requests, monkeypatch, tmp_path):
    arguments, generate_clip = [PROMPT, *QUICK, "--infill", "mini"], clips.generate_clip
    generate(*arguments, "--out", "whole")
    assert len(requests) == 4

    def stopping(*given):
        if len(requests) == 7:
            raise KeyboardInterrupt
        return generate_clip(*given)

    with monkeypatch.context() as patch:
        patch.setattr(clips, "generate_clip", stopping)
        with pytest.raises(KeyboardInterrupt):
            Pipeline.from_pretrained("mini", infill="mini")(PROMPT, **SMALL)
    assert len(list((model_folders()[-1] / "links").glob("*/*"))) == 2
    resumed = Pipeline.from_pretrained("mini", infill="mini")(PROMPT, **SMALL).frames
    assert len(requests) == 9 and not list((model_folders()[-1] / "links").iterdir())
    assert np.array_equal(resumed[[0, -1]], frames_at(tmp_path / "whole")[[0, -1]]) and len(resumed) == 10


def test_a_full_disk_is_named_and_a_link_that_was_cut_short_is_made_again(tmp_path):
    saved, link = SavedLinks(tmp_path / "links"), np.ones((4, 64, 64, 3), np.uint8)
    with full_beyond(9000), pytest.raises(MagicTimeError, match=r"Cannot write .*0.npy: File too large"):
        saved.get(0, lambda: link)
    saved.get(0, lambda: link)
    for length in 9000, 0:
        saved.path(0).write_bytes(saved.path(0).read_bytes()[:length])
        assert np.array_equal(saved.get(0, lambda: link), link)
    assert np.array_equal(saved.get(0, pytest.fail), link)


def test_a_prompt_is_warned_of_once_for_all_its_links(photos, caplog):
    Pipeline.from_pretrained("mini", infill="mini")("a flower", keyframe=photos[:3], frames=3, steps=1, size=64)
    assert caplog.text.count("names none of mini's colours") == 1


def test_a_video_has_the_score_of_its_frames_and_an_empty_infill_is_flow():
    video = Pipeline.from_pretrained("mini", infill="")(PROMPT, **SMALL, seconds=1)
    assert video.score == measure(video.frames).score > 0


@pytest.mark.slow
def test_the_model_that_is_named_makes_the_links_however_many_keyframes_there_are(photos, requests, tmp_path):
    pipeline = Pipeline.from_pretrained("mini", infill=write_small(tmp_path / "wan", "wan2.2-i2v-a14b"))
    pipeline.infiller.spec = with_few_steps(pipeline.infiller.spec, FewStep("one step", "euler", 1, 1.0))
    film = pipeline(PROMPT, seconds=1, size=32, frames=3, keyframe=photos[:3]).frames
    assert [(request.size, request.frames) for request in requests] == [((32, 32), 17)] * 2 and len(film) == 24


def test_a_film_of_the_best_seed_is_made_again(photos):
    video = Pipeline.from_pretrained("mini", infill="mini")(PROMPT, **SMALL | {"frames": 3, "steps": 1}, best_of=4)
    assert video.record["seed"] != video.record["first_seed"]
    assert np.array_equal(Pipeline.remake(video.save("best")).frames, video.frames)


def test_an_adapter_t_without_a_token_is_turned_down_for_links(first_mini):
    pipeline = Pipeline.from_pretrained("mini", temporal_strength=0.8)
    strengths = [{each.kind: each.strength for each in pipeline.adapters_for(use)} for use in ("clips", "links")]
    assert strengths[1] == strengths[0] | {"temporal": pytest.approx(0.4)}


def test_a_recording_gets_links_only_where_it_lacks_frames(photos, requests, tmp_path):
    write_video(tmp_path / "clip", photos[[0, 0, 3]], 8)
    video = retime("clip", seconds=1, infill="mini", prompt=PROMPT, frames=4, steps=1, size=64)
    assert len(requests) == 1 and np.array_equal(video.frames[[0, -1]], photos[[0, 3]])


def test_a_second_pass_keeps_the_first_at_a_larger_size(mini, requests):
    large = clip_of(mini, upscale=1.5)
    assert large.shape == (4, 96, 96, 3) and [request.size for request in requests] == [(64, 64), (96, 96)]
    shrunk = np.stack([Image.fromarray(frame).resize((64, 64), Image.Resampling.LANCZOS) for frame in large])
    assert np.abs(shrunk.astype(int) - clip_of(mini)).mean() < 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--keyframe", "a.png@150%"], "from @0% to @100%"),
        (["--keyframe", "a.png@0.5"], "from @0% to @100%"),
        (["--keyframe", "absent.png@50%"], "absent.png"),
        (["--keyframe", "a.png@0%", "--start-image", "b.png"], "Each keyframe must come later"),
        (["--keyframe", "a.png@20%", "--keyframe", "a.png@40%"], "cannot pass through 2 keyframes"),
        (["--keyframe", "a.png@50%", "--model", "wan2.1-1.3b", "--frames", 5], "only at the ends"),
        (["--start-image", "a.png", "--model", "wan2.1-1.3b", "--progress", "reverse"], "can only start on it"),
        (["--keep", "a.png"], "Give one as --start-image"),
        (["--keep", "white.png", "--start-image", "a.png"], "holds all of the picture"),
        (["--keep", "wide.png", "--start-image", "a.png"], "must have the start picture's shape"),
        (["--infill", "cogvideox-2b"], "cannot infill"),
        (["--infill", "nothing"], "nothing"),
        (["--upscale", 0.5], "from 1 to 4"),
        (["--upscale", 4, "--model", "release", "--size", 768], "would make 3072x3072"),
    ],
)
def test_a_bad_film_names_the_cause(photos, tmp_path, arguments, cause):
    Image.new("L", (9, 9), "white").save("white.png")
    Image.new("L", (19, 9)).save("wide.png")
    with pytest.raises((MagicTimeError, FileNotFoundError), match=cause):
        generate(PROMPT, *QUICK, *arguments, "--out", "clip.mp4")
    assert not (tmp_path / "clip.mp4").exists()
