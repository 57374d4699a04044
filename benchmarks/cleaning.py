"""How well and how fast raw recordings are cleaned, against FFmpeg's `deflicker` and `deshake`.

    python -m benchmarks.cleaning quality CLIP... [--recordings 20] [--backdrop CLIP] [--sheet frames.png]
    python -m benchmarks.cleaning speed CLIP

FFmpeg cannot leave frames out, so it is given only the truly usable ones, and is judged on the frames that we chose.
"""

import argparse
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from magictime_core.video.align import IDENTITY, grid, warp
from magictime_core.video.analysis import Analysis, analyse_clip
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe, read_frames, size_within, stream_frames

from .raw_recordings import Recording, some_nuisances

COUNT = 16
DEFLICKERS = "deflicker", "deflicker=size=129:mode=gm"  # the better one counts


def read_source(path: Path, backdrop: Path | None = None) -> list[Image.Image]:
    """A backdrop stands still around the clip. Many clips have no such background, or were not shot from a tripod."""
    clip = Clip(path)
    frames = [
        Image.fromarray(frame) for frame in stream_frames(clip, size_within(probe(clip), 180 if backdrop else 300))
    ]
    if not backdrop:
        return frames
    staged = [Image.fromarray(read_frames(Clip(backdrop), [0], (300, 240))[0])] * len(frames)
    for number, frame in enumerate(frames):
        staged[number] = staged[number].copy()
        staged[number].paste(frame, (150 - frame.width // 2, 120 - frame.height // 2))
    return staged


def save_photos(recording: Recording, folder: Path) -> None:
    """One file is empty, and one is cut off."""
    for number, photo in enumerate(recording.photos()):
        Image.fromarray(photo).save(folder / f"{number:05}.jpg", quality=88)
    for share, number in zip((0, 0.6), np.random.default_rng(recording.seed).integers(1, recording.count, 2)):
        path, recording.faults[number] = folder / f"{number:05}.jpg", "damaged"
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def filtered(frames: np.ndarray, filters: str, layout: str = "rgb24") -> np.ndarray:
    height, width = frames.shape[1:3] if layout == "rgb24" else frames.shape[2:]
    raw = f"-f rawvideo -pix_fmt {layout}"
    command = f"ffmpeg -v error {raw} -s {width}x{height} -i - -vf {filters} {raw} -".split()
    done = subprocess.run(command, input=frames.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(done.stdout, np.uint8).reshape(frames.shape)


def flicker(recording: Recording, numbers: Sequence[int], frames: np.ndarray) -> float:
    """The deviation of the background's level, in percent. With no background, that of the whole against the truth."""
    ratios = []
    for number, frame in zip(numbers, frames):
        moments = number, 0, recording.count // 2, recording.count - 1
        clean = np.stack([recording.clean(each, recording.moves[number]) for each in moments]).astype(float)
        background = (np.ptp(clean, axis=0).max(axis=-1) < 8) & (clean[0].mean(axis=-1) > 30)
        background |= background.mean() < 0.05
        ratios.append(np.log((frame[background].mean(axis=0) + 1) / (clean[0][background].mean(axis=0) + 1)))
    return float(100 * np.std(ratios, axis=0).mean())


def tracer(recording: Recording) -> np.ndarray:
    """A picture of each pixel's own x and y, to see where a method moves it. Dither makes the mean exact."""
    places = grid(*recording.size[::-1]) * 240
    dither = np.random.default_rng(0).random((2, *places.shape))
    return (np.stack([places.real, places.imag]) + 127.5 + dither).astype(np.uint8)


def misalignment(recording: Recording, numbers: Sequence[int], tracers: Sequence[np.ndarray]) -> float:
    """How far a point of the scene strays from its mean place, in pixels at 512 (RMS over points and frames)."""
    width, height = recording.size
    inner = np.s_[height // 6 : -height // 6, width // 6 : -width // 6]
    points, seen = grid(height, width)[inner].ravel(), []
    for (across, down, turn), (x, y) in zip(recording.moves[list(numbers)], tracers):
        sources = ((x[inner] - 127.5) + 1j * (y[inner] - 127.5)).ravel() / 240
        pose = np.polyfit(points, sources, 1)
        seen.append(np.exp(1j * turn) * (np.polyval(pose, grid(height, width)[::16, ::16]) + across + 1j * down))
    return float(512 * np.sqrt(np.var(seen, axis=0).mean()))


def judge(recording: Recording, photos: np.ndarray, analysis: Analysis) -> dict[str, float]:
    chosen, usable = analysis.choose(COUNT), recording.faults == ""
    progress, reachable, trace = recording.progress[chosen], recording.progress[usable], tracer(recording)
    given = np.union1d(np.flatnonzero(usable), chosen)
    places = np.searchsorted(given, chosen)

    unmoved = replace(analysis, rows=analysis.rows.copy())
    unmoved.rows["pose"] = IDENTITY
    levelled = np.stack([unmoved.correct(photos[number], number, recording.size) for number in chosen])
    aligned = [warp(np.dstack([*trace, trace[0]]), analysis.poses[number], recording.size) for number in chosen]
    planes = np.stack([[np.asarray(Image.fromarray(photos[number]).convert("L")), *trace] for number in given])
    return {
        "unusable": (~usable[chosen]).sum(),
        "within": ((progress > 0) & (progress < 1)).sum(),
        "span": np.ptp(progress) / np.ptp(reachable),
        "flicker raw": flicker(recording, chosen, photos[chosen]),
        "deflicker": min(flicker(recording, chosen, filtered(photos[given], each)[places]) for each in DEFLICKERS),
        "flicker": flicker(recording, chosen, levelled),
        "shift raw": misalignment(recording, chosen, [trace] * COUNT),
        "deshake": misalignment(recording, chosen, list(filtered(planes, "deshake", "yuv444p")[places, 1:])),
        "shift": misalignment(recording, chosen, [each.transpose(2, 0, 1)[:2] for each in aligned]),
    }


def quality(options: argparse.Namespace) -> None:
    results, strips = [], []
    for number in range(options.recordings):
        path, seed = options.clips[number % len(options.clips)], options.seed + number
        recording = Recording(read_source(path, options.backdrop), some_nuisances(seed), seed)
        with tempfile.TemporaryDirectory() as folder:
            save_photos(recording, Path(folder))
            analysis = analyse_clip(Clip(Path(folder)))
            photos = read_frames(Clip(Path(folder)), range(recording.count), damaged={})
        results.append(judge(recording, photos, analysis))
        strips.append(np.hstack([analysis.correct(photos[each], each, (100, 72)) for each in analysis.choose(COUNT)]))
        figures = ", ".join(f"{name} {value:.3g}" for name, value in results[-1].items())
        print(f"{seed} {path.stem} ({' '.join(recording.nuisances)}): {figures}", flush=True)
    table = {name: np.array([result[name] for result in results]) for name in results[0]}
    met = {"no unusable frame": table["unusable"] == 0, "14 within the change": table["within"] >= 14}
    met |= {"flicker under 2%": table["flicker"] < 2, "shift under a pixel": table["shift"] < 1}
    met["beats deflicker, where there is flicker"] = (table["flicker"] < table["deflicker"])[table["flicker raw"] > 2]
    met["beats deshake, where there is a shift"] = (table["shift"] < table["deshake"])[table["shift raw"] > 1]
    print(", ".join(f"{name}: {flags.sum()} of {len(flags)}" for name, flags in met.items()))
    for name, values in table.items():
        print(f"{name}: median {np.median(values):.2f}, from {values.min():.2f} to {values.max():.2f}")
    if options.sheet:
        Image.fromarray(np.vstack(strips)).save(options.sheet)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def decode(path: Path) -> None:
    if path.is_dir():
        for photo in sorted(path.iterdir()):
            with Image.open(photo) as image:
                image.load()
    else:
        with av.open(str(path)) as video:
            for _ in video.decode(video=0):
                pass


def speed(options: argparse.Namespace) -> None:
    recording = Recording(read_source(options.clips[0]), ("night", "flicker", "hand", "bump", "shake"), options.seed)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for folder in "small", "12 megapixels", "2500 small", "20000 small":
            (root / folder).mkdir()
        for number, photo in enumerate(recording.photos()):
            Image.fromarray(photo).save(root / f"small/{number:05}.jpg", quality=88)
        for count in 2500, 20000:
            for number in range(count):
                (root / f"{count} small/{number:05}.jpg").hardlink_to(root / f"small/{number * 320 // count:05}.jpg")
        source = ["ffmpeg", "-v", "error", "-i", root / "small/%05d.jpg", "-vf"]
        photos = [
            "framestep=10,scale=4000:3000,noise=alls=6",
            "-r",
            "2.5",
            "-q:v",
            "3",
            root / "12 megapixels/%05d.jpg",
        ]
        video = ["scale=1920:1080,format=yuv420p", "-preset", "veryfast", "-b:v", "16M", root / "1080p.mp4"]
        for output in photos, video:
            subprocess.run([*source, *output], check=True)  # type: ignore[list-item]
        for path in sorted(root.iterdir()):
            bare, ours = cpu_seconds(lambda: decode(path)), cpu_seconds(lambda: analyse_clip(Clip(path)))  # noqa: B023
            tracemalloc.start()
            frames = analyse_clip(Clip(path)).frames
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(f"{path.name}, {frames} frames: {ours:.2f} s, {ours / bare:.2f} times bare decoding; {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("clips", type=Path, nargs="+", help="Clean time-lapses.")
    parser.add_argument("--recordings", type=int, default=20)
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--backdrop", type=Path, help="A clip whose first frame becomes a still background.")
    parser.add_argument("--sheet", type=Path, help="A picture of all the chosen frames.")
    options = parser.parse_args()
    {"quality": quality, "speed": speed}[options.measure](options)


if __name__ == "__main__":
    main()
