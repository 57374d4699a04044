import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from magictime_core.errors import MagicTimeError
from magictime_core.video import cuts
from magictime_core.video.clips import Clip
from magictime_core.video.cuts import find_cuts, stream_thumbnails
from magictime_core.video.extract import Cascade, scan_clip
from magictime_core.video.paper_cuts import clip_embedder, find_paper_cuts
from tests.video.made import scene, shot

SEEDS = range(0, 15, 3)


def lit(frames, gains):
    return (frames * np.reshape(gains, (-1, 1, 1, 1))).clip(0, 255).astype(np.uint8)


def cross_faded(first, second, length):
    share = np.linspace(0, 1, length + 2)[1:-1, None, None, None]
    mixed = (1 - share) * first[-length:] + share * second[:length]
    return np.concatenate([first[:-length], mixed.astype(np.uint8), second[length:]])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("look", ["plain", "dark", "flickering", "in bars"])
def test_cuts_are_found_at_their_frame(seed, look):
    frames = np.concatenate([shot(seed), shot(seed + 1, 8), shot(seed + 2)])
    gains = {"dark": 0.25, "flickering": np.random.default_rng(seed).uniform(0.6, 1.4, 48)}.get(look, 1)
    bars = 60 * (look == "in bars")
    scan = find_cuts(np.pad(lit(frames, gains), [(0, 0), (0, 0), (bars, bars), (0, 0)]), difference=2)
    assert scan.shots() == [range(20), range(20, 28), range(28, 48)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("gains", [[3], [50, 50], [0.2] * 5, [0] * 12, np.linspace(1, 0, 20), [0.1] * 20])
def test_flashes_and_nights_are_not_cuts(seed, gains):
    assert find_cuts(lit(shot(seed, 30), [*[1] * 10, *gains, *[1] * (20 - len(gains))])).cuts == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("speed", [1, 3, 12])
def test_a_pan_is_neither_cut_nor_fade(seed, speed):
    wide = np.concatenate([scene(seed + part) for part in range(6)], 1)
    assert find_cuts(wide[:, step * speed :][:, :96] for step in range(40)).cuts == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("length", [3, 20, 48])
def test_a_cross_fade_is_one_cut_and_its_frames_belong_to_no_shot(seed, length):
    scan = find_cuts(cross_faded(shot(seed, 80), shot(seed + 1, 80), length))
    assert scan.cuts == [pytest.approx(80 - length / 2, abs=2)]
    assert (scan.shots()[0].stop, scan.shots()[1].start) == pytest.approx((80 - length, 80), abs=1 + length / 10)


def test_a_jump_within_one_scene_and_a_cut_through_black():
    jumped = shot(0)
    jumped[10:, :, :40] = scene(5)[:, :40]
    assert find_cuts(jumped).cuts == [10]
    assert find_cuts([*shot(0), *lit(shot(0, 5), 0), *shot(1)]).cuts == [25]


def test_no_shot_starts_or_ends_in_black():
    black = lit(shot(0, 5), 0)
    assert find_cuts([*black, *shot(0), *black, *shot(1), *black]).shots() == [range(5, 25), range(30, 50)]
    gains = np.interp(range(60), [0, 20, 40, 59], [0, 1, 1, 0])
    (kept,) = find_cuts(lit(shot(0, 60), gains)).shots()
    assert 0.2 < gains[kept[0]] < 0.4 and 0.2 < gains[kept[-1]] < 0.4


def test_a_seedling_on_a_black_ground_is_not_black():
    frames = np.zeros((30, 96, 96, 3), np.uint8)
    for number, frame in enumerate(frames):
        frame[92 - 3 * number :, 46 : 48 + number // 3] = 60, 160, 40
    assert find_cuts(frames).shots() == [range(30)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("hold", [2, 8, 50])
def test_held_pictures_of_one_scene_are_no_cuts_but_a_new_scene_is(seed, hold):
    def slides(seed):
        pictures = np.stack([scene(seed)] * 7)
        for number in range(1, 7):
            left = 48 * (number % 2)
            pictures[number:, :, left : left + 40] = scene(seed + 100 * number)[:, :40]
        return pictures.repeat(hold, 0)

    assert find_cuts([*slides(seed), *slides(seed + 1)]).cuts == [7 * hold]


def test_a_time_lapse_that_plays_again_is_cut():
    grown = np.stack([scene(0)] * 48)
    for number, frame in enumerate(grown):
        frame[:, :number] = scene(1)[:, :number]
    assert find_cuts([*grown, *grown]).cuts == [48]


def test_held_pictures_of_different_things_are_cuts():
    assert find_cuts(np.stack([scene(seed) for seed in range(6)]).repeat(8, 0)).cuts == [8, 16, 24, 32, 40]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trouble", ["bump", "hand", "covered", "infrared", "lamp"])
def test_the_troubles_of_a_raw_recording_are_not_cuts(seed, trouble):
    frames = shot(seed, 70)
    if trouble == "bump":
        frames[30:] = [Image.fromarray(frame).rotate(3, Image.BICUBIC, translate=(7, -3)) for frame in frames[30:]]
    elif trouble == "hand":
        frames[20:45, 10:, 30:] = scene(seed + 1)[10:, 30:]
    elif trouble == "covered":
        frames[30:38] = scene(seed + 1)
    else:
        frames[20:50] = scene(seed + 1)[..., :1] if trouble == "infrared" else scene(seed + 1) // 6
    assert find_cuts(frames[:, 6:-6, 9:-9]).cuts == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_film_that_returns_to_a_shot_has_both_cuts(seed):
    assert find_cuts([*shot(seed, 40)[:20], *shot(seed + 1), *shot(seed, 40)[20:]]).cuts == [20, 40]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("overlay", ["border", "banner"])
def test_a_border_or_banner_hides_no_cut(seed, overlay):
    frames = np.concatenate([shot(seed + number, 12) for number in range(3)])
    band = frames.shape[1] // 6
    frames[:, -band:] = 240
    if overlay == "border":
        frames[:, :band] = frames[:, :, :band] = frames[:, :, -band:] = 240
    else:
        frames[:, 2 - band : -2, ::6] = 0
    assert find_cuts(frames).cuts == [12, 24]


def test_plain_colours_and_tiny_clips():
    red, blue = (np.full((5, 1, 1, 3), colour, np.uint8) for colour in [(200, 0, 0), (0, 0, 200)])
    assert find_cuts([*red, *blue]).cuts == [5]
    assert [find_cuts(red[:length]).shots() for length in (0, 1, 2)] == [[], [range(1)], [range(2)]]


def test_blocks_do_not_change_the_answer(monkeypatch):
    frames = np.concatenate([shot(0, 32), cross_faded(shot(1, 38), shot(2, 38), 12), shot(3, 31), shot(4, 33)])
    whole = find_cuts(frames)
    monkeypatch.setattr(cuts, "BLOCK", 32)
    monkeypatch.setattr(cuts, "MARGIN", 24)
    assert find_cuts(iter(frames)) == whole and len(whole.cuts) == 4


def test_the_papers_cascade_needs_both_votes_and_embeds_only_proposals():
    directions = {0: [1, 0], 40: [0, 1], 81: [1, 0], 200: [1, 0]}
    embedded = []

    def embed(frame):
        embedded.append(frame[0, 0, 0])
        return np.array(directions[frame[0, 0, 0]])

    scan = find_paper_cuts((np.full((4, 4, 3), grey, np.uint8) for grey in (0, 40, 81, 200, 200)), embed)
    assert (scan.scores, scan.cuts, sorted(embedded)) == ([0, 40, 41, 119, 0], [2], [40, 81, 200])


@pytest.mark.slow
def test_the_papers_cascade_uses_clips_projected_embedding(tmp_path):
    import torch
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    CLIPModel(CLIPConfig(text_config=sizes, vision_config=sizes, projection_dim=8)).save_pretrained(tmp_path)
    CLIPImageProcessor().save_pretrained(tmp_path)
    frames = [*lit(shot(0, 3), 0.2), *shot(1, 3)]
    before, after = map(clip_embedder(str(tmp_path)), frames[2:4])
    assert before.shape == (8,) and before @ before == pytest.approx(1)
    for margin, expected in (0.001, [3]), (-0.001, []):
        assert Cascade("paper", None, before @ after + margin, str(tmp_path)).scan(frames).cuts == expected
    (tmp_path / "empty").mkdir()
    with pytest.raises(MagicTimeError, match="Cannot load"):
        clip_embedder(str(tmp_path / "empty"))


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MAGICTIME_FOOTAGE"), reason="MAGICTIME_FOOTAGE names no labelled footage")
def test_real_footage():
    from benchmarks.cut_accuracy import score
    from benchmarks.interpolation_accuracy import gain

    folder = Path(os.environ["MAGICTIME_FOOTAGE"])
    counts = score(folder, lambda path: scan_clip(Clip(path)).cuts)
    assert counts["cuts found"] >= 0.9 * counts["cuts"] and counts["fades found"] == counts["fades"]
    assert counts["false"] <= 0.1 * counts["cuts found"]
    assert np.mean([gain(Clip(folder / f"{name}.mp4"), 96) for name in ("flower", "lettuce", "sourdough")]) > 0


@pytest.mark.slow
def test_real_animations_and_photos_are_one_shot_each(real):
    for path in *(real / "materials").glob("*.webp"), *(real / "bananas").iterdir():
        assert find_cuts(stream_thumbnails(Clip(path))).cuts == [], path.name
