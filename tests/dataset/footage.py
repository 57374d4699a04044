"""Tiny videos whose content is known, and a stand-in for an OpenAI-compatible server."""

import json
import re

import numpy as np
from PIL import Image, ImageDraw

from magictime_core.dataset.build import Options, build
from magictime_core.dataset.pool import WorkerPool
from magictime_core.util.tables import read_table, write_table
from magictime_core.video.write import write_video
from tests.harness.loopback import Loopback, QuietHandler


def shot(seed, frames=20, size=(96, 64)):
    """A disc that grows on a background of its own."""
    rng = np.random.default_rng(seed)
    ground = np.asarray(Image.fromarray(rng.integers(40, 230, (6, 8, 3), np.uint8)).resize(size, Image.BICUBIC))
    y, x = np.mgrid[-1 : 1 : size[1] * 1j, -1 : 1 : size[0] * 1j]
    radii = np.linspace(0.1, 0.5, frames)[:, None, None]
    return np.where((np.hypot(x, y) < radii)[..., None], np.uint8([250, 240, 30]), ground)


def plant(seed, frames=20):
    """A thin plant that grows on a black ground. Every seed has the same camera, and the same first frame."""
    rng, pictures = np.random.default_rng(seed), []
    leaves = rng.uniform([0.2, -20], [1, 20], (5, 2))
    for growth in np.linspace(0, 1, frames):
        draw = ImageDraw.Draw(picture := Image.new("RGB", (128, 96), (6, 6, 6)))
        draw.line([(64, 90), (64, 85 - 40 * growth)], (60, 110, 40), 2)
        for height, reach in leaves * growth:
            draw.line([(64, 90 - 45 * height), (64 + reach, 90 - 45 * height - 6 * growth)], (60, 110, 40), 2)
        pictures.append(np.asarray(picture))
    return np.stack(pictures)


def raw_week():
    """More night than day, with flicker."""
    light = np.tile([1] * 9 + [0.02] * 11, 5)[:89] * np.random.default_rng(0).uniform(0.85, 1, 89)
    return (shot(0, 89) * light[:, None, None, None]).astype(np.uint8)


def save(path, *shots):
    write_video(path, np.concatenate(shots), 10)
    return path


def save_photos(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png", compress_level=1)
    return folder


def run(source, out, **options):
    return build(source, out, Options(**options), WorkerPool(workers=2))


def by_file(out, table="clips.csv"):
    return {row["file"]: row for row in read_table(out / table, "videoid")}


def edit(table, file, /, **cells):
    """Change a row, or delete it if no cells are given."""
    rows = read_table(table, "videoid")
    changed = [row | cells if row["file"] == file else row for row in rows if cells or row["file"] != file]
    write_table(table, list(rows[0] | cells), changed)


def completion(text, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **message}}
    return 200, {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}


def good_answer(prompt, images):
    """Clips with `street` in their title are not time-lapses."""
    title = re.findall("Title: (.*)", prompt)[-1]
    if images:
        return completion("\n".join(f"Frame {n}: Stage {n} of {title}." for n in range(1, images + 1)))
    verdict = "no" if "street" in title else "yes"
    return completion(f"Reasoning: It grows.\nTime-lapse: {verdict}\nCategory: Plants\nCaption: All about {title}.")


class Server(Loopback):
    def __init__(self):
        super().__init__(Handler, "/v1")
        self.requests = []  # (prompt, number of images, headers)
        self.documents = []  # the same requests, whole
        self.script = []  # the next replies, each (status, body) or a function of the request; then `answer`
        self.answer = good_answer


class Handler(QuietHandler):
    def do_POST(self):
        document = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *images, text = document["messages"][0]["content"]
        self.server.requests.append((text["text"], len(images), self.headers))
        self.server.documents.append(document)
        reply = self.server.script.pop(0) if self.server.script else self.server.answer
        status, body = reply(text["text"], len(images)) if callable(reply) else reply
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.answer(status, {"Content-Type": "application/json", "Content-Length": len(data)}, data)
