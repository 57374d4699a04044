import re
import struct
import subprocess
import sys
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from magictime_core.errors import MagicTimeError
from magictime_core.video import decode, timeline
from magictime_core.video.clips import VIDEO_SUFFIXES, Clip
from magictime_core.video.pictures import picture_size, read_picture
from magictime_core.video.read import probe, read_frames, stream_frames
from tests.harness.comfyui import ROOT
from tests.harness.limits import memory_cap
from tests.video.made import colour_error, encoded, ffmpeg, numbered, numbers, scene

H264 = "-pix_fmt yuv420p -g 12 -sc_threshold 0 -bf 3"
HEVC = "-c:v libx265 -pix_fmt yuv420p10le -x265-params log-level=none:keyint=12"
FILES = {
    "h264.mp4": H264,
    "open-gop.mp4": f"{H264} -x264-params open-gop=1:b-adapt=0",
    "fragmented.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "花 bloom.MKV": H264,
    "hevc.mov": HEVC,
    "vp9.webm": "-c:v libvpx-vp9 -pix_fmt yuv420p -g 12 -cpu-used 8",
    "av1.mkv": "-c:v libaom-av1 -pix_fmt yuv420p -g 12 -cpu-used 8 -usage realtime",
    "b-frames.avi": f"-c:v libx264 {H264}",
    "camera.mts": f"-c:v libx264 {H264}",
    "no-timestamps.h264": H264,
    "mjpeg.avi": "-c:v mjpeg -q:v 2",
    "palette.gif": "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse",
    "full-range.mp4": "-pix_fmt yuvj420p",
    "full-range.webm": "-vf scale=out_range=pc -color_range pc -pix_fmt yuv420p -cpu-used 8",
    "tagged-709.mp4": "-vf scale=out_color_matrix=bt709 -colorspace bt709 -pix_fmt yuv420p",
    "interlaced.mp4": f"{H264} -flags +ildct+ilme",
    "mislabelled.mp4": f"{H264} -c:v libx264 -f mpegts",
    "odd.mp4": "-vf scale=127:63 -pix_fmt yuv444p",
    "camcorder.MOD": "-c:v mpeg2video -q:v 1 -bf 2 -f vob",
    "webcam.mjpeg": "-c:v mjpeg -q:v 2 -f mjpeg",
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("video") / "clip.mp4", numbered(60), f"{H264} -movflags +faststart")


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_right_frames_and_colours(name, tmp_path):
    clip = Clip(encoded(tmp_path / name, numbered(50), FILES[name]))
    assert (probe(clip).frames, round(probe(clip).fps), probe(clip).warnings) == (50, 25, ())
    assert clip.path.suffix.lower() in VIDEO_SUFFIXES
    assert numbers(stream_frames(clip)) == list(range(50))
    for picks in [49, 0, 23, 23, 11], [35, 47], [22], [24, 36, 48]:
        assert numbers(read_frames(clip, picks)) == picks
    assert colour_error(read_frames(clip, [30])[0]) <= 6


def test_seeking_gives_the_same_pixels_as_streaming(tmp_path):
    frames = [np.roll(scene(0), step, 1) for step in range(60)]
    clip = Clip(encoded(tmp_path / "pan.mp4", frames, H264))
    streamed = np.stack(list(stream_frames(clip)))
    for picks in np.random.default_rng(0).integers(0, 60, (10, 5)):
        assert np.array_equal(read_frames(clip, picks), streamed[picks])


def test_untagged_hd_is_bt709(tmp_path):
    options = "-vf scale=out_color_matrix=bt709,setparams=colorspace=unknown -pix_fmt yuv420p -preset ultrafast"
    clip = Clip(encoded(tmp_path / "hd.mp4", numbered(1, 1280, 720), options))
    assert colour_error(read_frames(clip, [0], (128, 72))[0]) <= 3


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_looks_like_the_scene_that_it_shows(transfer, tmp_path):
    """zimg turns ordinary frames into HDR. Below the highlights, reading must turn them back."""
    if b" zscale " not in ffmpeg("-filters"):
        pytest.skip("This ffmpeg has no zscale filter.")
    frames = np.full((1, 64, 64, 3), (150, 110, 80), np.uint8)
    to_hdr = f"format=gbrp16le,zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=2020_ncl:r=tv:npl=203"
    options = f"-vf {to_hdr} {HEVC} -color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    shown = read_frames(Clip(encoded(tmp_path / "hdr.mov", frames, options)), [0])
    assert np.abs(shown.astype(int) - frames).max() <= 8


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0)])
def test_rotation_and_mirroring_match_ffmpeg(matrix, video, tmp_path):
    data = bytearray(video.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    (path := tmp_path / "phone.mp4").write_bytes(data)
    ffmpeg("-i", path, "-frames:v", 1, tmp_path / "shown.png")
    expected = np.asarray(Image.open(tmp_path / "shown.png"), int)
    assert np.abs(read_frames(Clip(path), [0])[0] - expected).mean() < 5
    assert np.abs(read_frames(Clip(path, crop=(8, 16, 40, 48)), [0])[0] - expected[16:48, 8:40]).mean() < 5


def test_wide_pixels_are_shown_wide(tmp_path):
    clip = Clip(encoded(tmp_path / "dv.mp4", numbered(2), "-vf setsar=3/2 -pix_fmt yuv420p"))
    assert read_frames(clip, [1]).shape == (1, 64, 192, 3)


def test_another_shape_is_cropped_not_squashed(video):
    whole, square = read_frames(Clip(video), [0])[0], read_frames(Clip(video), [0], (64, 64))[0]
    assert np.array_equal(square, whole[:, 32:96])


def test_a_change_of_size_in_mid_file(tmp_path):
    halves = [encoded(tmp_path / f"{side}.h264", numbered(10, 2 * side, side)).read_bytes() for side in (64, 32)]
    (tmp_path / "both.h264").write_bytes(b"".join(halves))
    assert numbers(read_frames(Clip(tmp_path / "both.h264"), [3, 17])) == [3, 7]


def test_variable_frame_rate_keeps_its_times(tmp_path):
    options = r"-vf setpts=if(lt(N\,10)\,N\,4*N-30) -fps_mode passthrough -pix_fmt yuv420p"
    times = probe(Clip(encoded(tmp_path / "phone.mp4", numbered(20), options))).times
    assert np.diff(times) == pytest.approx([0.04] * 10 + [0.16] * 9)


def test_a_file_trimmed_without_encoding_starts_where_a_player_does(video, tmp_path):
    ffmpeg("-ss", 0.6, "-i", video, "-c", "copy", tmp_path / "trimmed.mp4")
    clip = Clip(tmp_path / "trimmed.mp4")
    assert numbers(stream_frames(clip)) == list(range(15, 60))
    assert numbers(read_frames(clip, [0, 7, 44])) == [15, 22, 59]
    assert not probe(clip).warnings


def test_a_header_that_overstates_the_length(tmp_path):
    data = bytearray(encoded(tmp_path / "a.avi", numbered(20), "-c:v mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 200)
    (tmp_path / "a.avi").write_bytes(data)
    assert probe(Clip(tmp_path / "a.avi")).frames == 20


@pytest.mark.parametrize("padded", [False, True])
def test_an_unfinished_download_gives_the_frames_that_arrived(padded, video, tmp_path):
    data = video.read_bytes()
    (path := tmp_path / "part.mp4").write_bytes(data[:-700] + bytes(700 * padded))
    found = numbers(stream_frames(Clip(path)))
    assert 20 < len(found) == probe(Clip(path)).frames < 60
    assert found[:-3] == list(range(len(found) - 3))
    assert f"part.mp4 is cut short or damaged: only {len(found)} frames" in probe(Clip(path)).warnings[0]


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_other_files_that_are_cut_short_warn_once(name, tmp_path, caplog):
    data = encoded(path := tmp_path / name, [scene(seed) for seed in range(30)], "-c:v mjpeg").read_bytes()
    path.write_bytes(data[: len(data) // 2])
    assert 5 < len(list(stream_frames(Clip(path)))) < 20
    assert caplog.messages == list(probe(Clip(path, 2, 4)).warnings) and "of its 1.2 seconds" in caplog.text


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi"])
def test_sound_that_outlasts_the_picture_is_no_damage(name, tmp_path):
    assert not probe(Clip(encoded(tmp_path / name, numbered(10), "-f lavfi -i sine=d=2 -pix_fmt yuv420p"))).warnings


def test_a_frame_that_does_not_decode_keeps_its_index_and_is_reported(tmp_path):
    data = bytearray(encoded(path := tmp_path / "a.mov", numbered(10), "-c:v mjpeg -q:v 2").read_bytes())
    starts = [match.start() for match in re.finditer(b"\xff\xd8\xff", data)]
    data[starts[5] : starts[6]] = b"x" * (starts[6] - starts[5])
    path.write_bytes(data)
    assert numbers(stream_frames(Clip(path, 3), damaged=(damaged := {}))) == [3, 4, 6, 6, 7, 8, 9]
    assert damaged == {2: "a.mov is damaged there"}


def test_a_tag_that_is_not_utf8(tmp_path):
    path = encoded(tmp_path / "a.mp4", numbered(2), "-metadata title=cafe")
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert numbers(stream_frames(Clip(path))) == [0, 1]


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mts", "-c:v libx264 -flags +ildct+ilme"), ("a.vob", "-flags +ildct+ilme -q:v 1"), ("a.dv", "-s 720x576")],
)
def test_interlaced_video_shows_no_comb(name, options, tmp_path):
    """Each field is a picture of its own, of an edge that moves."""
    height = 576 if name == "a.dv" else 64
    edges = 16 + 8 * (2 * np.arange(6)[:, None] + np.arange(height) % 2)
    frames = np.where(np.arange(128) < edges[..., None], 220, 30).astype(np.uint8)[..., None].repeat(3, -1)
    clip = Clip(encoded(tmp_path / name, frames, f"-vf setfield=tff -pix_fmt yuv420p {options}"))
    shown = np.stack(list(stream_frames(clip))).astype(int)
    assert len(shown) == 6 and np.array_equal(read_frames(clip, [3])[0], shown[3])
    assert np.abs(np.diff(shown, axis=1)).mean() < np.abs(np.diff(frames.astype(int), axis=1)).mean() / 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mts", f"-c:v libx264 {H264} -x264-params open-gop=1"),
        ("interlaced.mts", f"-c:v libx264 {H264} -flags +ildct+ilme"),
        ("mjpeg.avi", "-c:v mjpeg"),
        ("xvid.avi", "-c:v mpeg4 -bf 2"),
        ("h264.avi", f"-c:v libx264 {H264}"),
        ("a.vob", "-bf 2 -q:v 1"),
    ],
)
def test_a_late_shot_of_a_file_without_an_index_is_reached_by_seeking(name, options, tmp_path, monkeypatch):
    clip = Clip(encoded(tmp_path / name, [np.roll(scene(0), step, 1) + step // 8 for step in range(240)], options))
    streamed, read = np.stack(list(stream_frames(clip))), []
    monkeypatch.setattr(decode, "packets", lambda *source: (read.append(1) or p for p in timeline.packets(*source)))
    for picks in [200, 201], [239], [192], [217]:
        read.clear()
        assert np.array_equal(read_frames(clip, picks), streamed[picks]) and len(read) < 120
    assert np.array_equal(read_frames(clip, [5, 90, 150, 230]), streamed[[5, 90, 150, 230]])
    monkeypatch.setattr(decode, "keyframe_signature", lambda frame: None)  # a file in which seeking gets lost
    assert np.array_equal(read_frames(clip, [5, 150, 230]), streamed[[5, 150, 230]])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=8), st.floats(0.5, 2))
def test_damage_gives_the_promised_frames_or_a_message(video, changes, share):
    data = bytearray(video.read_bytes())
    for place, value in changes:
        data[int(place * len(data))] = value
    (path := video.with_name(f"{hash(bytes(data))}-{share}.mp4")).write_bytes(data[: int(share * len(data))])
    with suppress(MagicTimeError):
        assert sum(1 for _ in stream_frames(Clip(path), (16, 8))) == probe(Clip(path)).frames


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"ffconcat version 1.0\nfile clip.mp4\n", None])
def test_what_is_not_a_video_is_named(content, video):
    path = video.with_name("other.mp4" if content is not None else "missing.mp4")
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(MagicTimeError, match=path.name):
        probe(Clip(path))


def test_sound_alone_is_not_a_video(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "song.mp4")
    with pytest.raises(MagicTimeError, match="no video"):
        probe(Clip(tmp_path / "song.mp4"))


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.avi"])
def test_too_many_frames(name, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_FRAMES", 10)
    assert probe(Clip(encoded(tmp_path / f"not {name}", numbered(10)))).frames == 10
    with pytest.raises(MagicTimeError, match="more than 10 frames"):
        probe(Clip(encoded(tmp_path / name, numbered(11))))


@pytest.mark.parametrize("name", ["huge.mov", "huge.avi"])
def test_a_frame_past_the_limit_is_refused_before_it_takes_memory(name, tmp_path):
    ffmpeg("-f", "lavfi", "-i", "color=size=9000x9000", "-frames:v", 1, "-c:v", "mjpeg", tmp_path / name)
    cap = memory_cap(60) if timeline.PROBES_WITH_OPTIONS else nullcontext()  # older PyAV decodes it once, in opening
    with pytest.raises(MagicTimeError, match="larger than 8192x8192"), cap:
        probe(Clip(tmp_path / name))


def test_a_range_counts_from_its_start_and_must_exist(video):
    assert numbers(stream_frames(Clip(video, 25, 28))) == [25, 26, 27]
    assert probe(Clip(video, 25, 28)).times == pytest.approx([0, 0.04, 0.08])
    for clip in Clip(video, 50, 61), Clip(video, 60), Clip(video, -1), Clip(video, crop=(0, 0, 129, 64)):
        with pytest.raises(MagicTimeError, match=r"clip\.mp4"):
            probe(clip)


def test_decord_is_used_only_where_it_agrees(video, tmp_path):
    pytest.importorskip("decord")
    assert numbers(read_frames(Clip(video), [0, 30, 59], reader="decord")) == [0, 30, 59]
    ffmpeg("-ss", 0.6, "-i", video, "-c", "copy", tmp_path / "trimmed.mp4")
    wide = encoded(tmp_path / "wide.mp4", numbered(2), "-vf setsar=2 -pix_fmt yuv420p")
    for path, cause in (tmp_path / "trimmed.mp4", "where 45 decode"), (wide, "differs"):
        with pytest.raises(MagicTimeError, match=cause):
            read_frames(Clip(path), [0], reader="decord")


def test_missing_decord_is_named(video, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(MagicTimeError, match="pip install decord"):
        read_frames(Clip(video), [0], reader="decord")


def test_photos_are_a_clip_in_natural_order_and_need_no_pyav(tmp_path):
    for number, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(tmp_path / f"IMG_{number}.{'JPG' if number % 2 else 'png'}")
    for stray in "._IMG_1.JPG", "cover.jpg", "notes 1.txt":
        (tmp_path / stray).write_text("")
    assert numbers(stream_frames(Clip(tmp_path))) == list(range(12))
    script = (
        "import sys; from pathlib import Path; from magictime_core.video import clips, extract, write;"
        "extract.scan_clip(clips.Clip(Path(sys.argv[1]))); assert not {'av', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_a_photo_is_turned_upright(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = scene(0, 400, 800)
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / f"a{suffix}", exif=exif)
    assert picture_size(path) == (400, 800)
    assert np.abs(read_picture(path, 40, 40).astype(int) - upright[205:600:10, 5::10]).mean() < 4
    assert np.abs(read_picture(path, 20, 20, (0, 600, 200, 800)).astype(int) - upright[605::10, 5:200:10]).mean() < 4


@pytest.mark.parametrize(
    ("mode", "value", "name", "shown"),
    [
        ("L", 100, "a.jpg", (100, 100, 100)),
        ("I;16", 100 * 257, "a.png", (100, 100, 100)),
        ("I;16", 100 * 257, "a.tif", (100, 100, 100)),
        ("I;16", 1606, "12 bits.tif", (100, 100, 100)),
        ("RGBA", (255, 0, 0, 0), "a.png", (255, 255, 255)),
        ("LA", (0, 128), "a.png", (127, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "a.tif", (255, 0, 0)),
        ("1", 1, "a.bmp", (255, 255, 255)),
    ],
)
def test_every_kind_of_photo_becomes_rgb(mode, value, name, shown, tmp_path):
    Image.new(mode, (3, 7), value).save(tmp_path / name)
    assert np.array_equal(read_picture(tmp_path / name, 16, 8), np.full((8, 16, 3), shown))


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    for profile, shown in (swapped, [0, 0, 255]), (b"damaged", [255, 0, 0]):
        Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", icc_profile=profile)
        assert read_picture(tmp_path / "a.png", 1, 1)[0, 0].tolist() == pytest.approx(shown, abs=1)


@pytest.mark.parametrize("kept", [0, 20, 900])
def test_a_broken_photo_is_named(kept, tmp_path):
    Image.fromarray(scene(0)).save(path := tmp_path / "broken.jpg")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(MagicTimeError, match=r"broken\.jpg"):
        read_picture(path, 8, 8)


def test_heic_is_turned_upright_once(tmp_path):
    import pillow_heif

    exif, upright = Image.Exif(), scene(0, 64, 128)
    exif[0x0112] = 6
    pillow_heif.from_bytes("RGB", (128, 64), np.rot90(upright).tobytes()).save(
        path := tmp_path / "a.HEIC", quality=90, chroma=444, exif=exif.tobytes()
    )
    assert picture_size(path) == (64, 128)
    assert np.abs(read_picture(path, 64, 128).astype(int) - upright).mean() < 4
