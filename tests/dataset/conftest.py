import copy
import hashlib

import pytest

from magictime_core.dataset.captioners import ServerCaptioner
from magictime_core.video.cleaning import clean_scene
from tests.dataset.footage import Server, save, shot

CLEANED = {}


@pytest.fixture(autouse=True)
def no_real_key(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_BASE_URL":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("magictime_core.dataset.captioners.FIRST_PAUSE", 0.001)


@pytest.fixture(autouse=True)
def analyse_each_scene_once(monkeypatch):
    """Most tests draw the same few clips, and cleaning them is most of a build."""

    def remembered(*arrays):
        key = hashlib.sha256(b"".join(str(each.shape).encode() + each.tobytes() for each in arrays)).digest()
        if key not in CLEANED:
            CLEANED[key] = clean_scene(*arrays)
        return copy.deepcopy(CLEANED[key])

    monkeypatch.setattr("magictime_core.video.analysis.clean_scene", remembered)


@pytest.fixture
def source(tmp_path):
    """Two time-lapses and a street."""
    for seed, name in enumerate(["bud", "ice", "street"]):
        save(tmp_path / "raw" / f"{name}.mp4", shot(seed))
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my data ü"


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def captioner(server):
    """With the room of a hosted model, which takes all the keyframes at once."""
    captioner = ServerCaptioner(server.url, "stand-in", concurrency=1)
    captioner.max_images = 32
    return captioner
