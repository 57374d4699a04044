"""What a run keeps and clears away, checked without training."""

from types import SimpleNamespace

import pytest

from magictime_core.errors import MagicTimeError
from magictime_core.util.ownership import BLANK_SEAL, seal
from training import output
from training.dry_run import skipped_without_paths
from training.record import Record, adapter_path


def sealed(path, *_):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(BLANK_SEAL)
    seal(path)
    return path


@pytest.mark.parametrize("folder", [".", "steps/temporal-000001"])
def test_a_single_file_to_start_from_is_an_input(tmp_path, folder):
    start = sealed(adapter_path(tmp_path / "out" / folder, "temporal"))
    with pytest.raises(MagicTimeError, match="so that it is kept"):
        output.check_start(str(start), tmp_path / "out")
    output.check_start(str(start), tmp_path)


def test_a_renamed_preview_outlives_its_run(tmp_path):
    names = "best temporal-000100-1.gif", "rose-1-2.gif", "spatial+temporal-000100-1.gif", "text-000000-12.gif"
    paths = [sealed(tmp_path / "previews" / name) for name in names]
    output.discard_run(Record(tmp_path))
    assert [path.exists() for path in paths] == [True, True, False, False]


def test_a_step_that_finder_has_shown_is_kept_again(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "write_adapter", sealed)
    sealed(adapter_path(tmp_path, "spatial"))
    (tmp_path / ".DS_Store").touch()
    output.keep_adapters(tmp_path, [SimpleNamespace(kind="temporal")])
    assert sorted(path.name for path in tmp_path.iterdir()) == [".DS_Store", "temporal_adapter.safetensors"]


def test_the_dry_runs_page_gives_reasons_without_paths(tmp_path):
    data = tmp_path / "alice smith" / "clips"
    assert skipped_without_paths({"a": f"Cannot read {data / 'a.mp4'}."}, data) == {"a": "Cannot read a.mp4."}
