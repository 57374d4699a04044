from functools import cache

import pytest

from magictime_core.backbones.loading import load_backbone
from magictime_core.weights.kinds import ADAPTER_KINDS
from tests.training.fixtures import config_file, run_trainer


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Gives the folder of a small random model, by the catalogue's name for the real one."""
    from benchmarks.random_transformers import write_small

    return cache(lambda model, **settings: write_small(tmp_path_factory.mktemp(model), model, **settings))


@pytest.fixture
def small(small_folder):
    return lambda model, **options: load_backbone(str(small_folder(model)), device="cpu", **options)


@pytest.fixture(scope="session")
def settings_for(small_folder, tmp_path_factory):
    """Gives the trainer's settings for a few large steps of each stage, on two short video files."""
    from magictime_core.video.write import write_video
    from training.mini.footage import example

    data = tmp_path_factory.mktemp("clips")
    for subject in "flower", "ice":
        write_video(data / f"{subject}.mp4", example(subject, "red", size=32), 8, {})
        (data / f"{subject}.txt").write_text(f"red {subject} changes")
    stage = {"steps": 4, "batch": 2, "micro_batch": 1, "rank": 2, "learning_rate": 0.02, "warmup": 0}
    return lambda model, out, **changes: {
        "model": str(small_folder(model)),
        "data": str(data),
        "out": str(out),
        **{"frames": 9, "width": 32, "height": 32, "windows": 1, "keyframes": 2},
        **{"checkpoint_every": 2, "tracker": "none", "stages": list(ADAPTER_KINDS)},
        **{"preview_every": 0, "held_out": 0, "mirror": False, "keep_steps": 0},
        **{kind: dict(stage) for kind in ADAPTER_KINDS},
        **changes,
    }


@pytest.fixture(scope="session")
def trained(settings_for, tmp_path_factory):
    """Gives the folder of a small model's three adapters, trained by training/run.py."""

    @cache
    def folder(model):
        out = tmp_path_factory.mktemp("trained") / "adapters"
        run_trainer(config_file(out.with_suffix(".yaml"), settings_for(model, out)))
        return out

    return folder
