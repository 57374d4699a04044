"""Progress curves, and the token that tells them to a model."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from magictime_core import Pipeline
from magictime_core.diffusion.curves import EVEN, NAMED, parse_curve
from magictime_core.diffusion.progress import NO_PROGRESS, ProgressToken, chosen_curve, in_text, look_up
from magictime_core.diffusion.prompts import TAGS
from magictime_core.errors import MagicTimeError
from magictime_core.weights.adapter_files import read_adapter, write_adapter
from magictime_core.weights.models import FIRST_MINI

FIRST_MINI_ADAPTERS = Path(FIRST_MINI)
QUICK = {"frames": 3, "size": 64, "steps": 1}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("even", [0, 0.25, 0.5, 0.75, 1]),
        (" Reverse", [1, 0.75, 0.5, 0.25, 0]),
        ("loop", [0, 0.5, 1, 0.5, 0]),
        ("ease", [0, 0.15625, 0.5, 0.84375, 1]),
        ("0 -> 1 @50% -> 1", [0, 0.5, 1, 1, 1]),
        ("0,4→.6", [0.4, 0.45, 0.5, 0.55, 0.6]),
        ("0.3", [0.3] * 5),
    ],
)
def test_a_curve_gives_each_frame_its_progress(text, values):
    assert parse_curve(text).sample(5) == pytest.approx(values)


@pytest.mark.parametrize("text", ["", "fast", "0 ->", "0 -> 2", "-1 -> 0", "nan", "0 -> 1 @5 -> 0", "0 @90% -> 1 @10%"])
def test_a_bad_curve_is_refused(text):
    with pytest.raises(MagicTimeError):
        parse_curve(text)


def test_the_tags_and_the_stages_decide_whether_there_is_a_token():
    assert chosen_curve(None, TAGS, directed=False) == EVEN
    assert chosen_curve(None, "", directed=False) is None and chosen_curve(None, TAGS, directed=True) is None
    assert chosen_curve("loop", TAGS, directed=True) == NAMED["loop"]
    assert chosen_curve("loop", "", directed=False) is None


def test_a_table_is_interpolated_and_no_progress_is_no_token():
    table, progress = torch.randn(5, 3), torch.rand(20, generator=torch.Generator().manual_seed(0))
    wanted = np.stack([np.interp(progress, np.linspace(0, 1, 5), column) for column in table.T], 1)
    assert look_up(table, progress).numpy() == pytest.approx(wanted, abs=1e-5)
    assert not look_up(table[:2], torch.tensor([NO_PROGRESS])).any()


def test_stacked_tokens_count_a_shared_start_once():
    start, first, second = torch.randn(3, 5, 4)
    token = ProgressToken().joined(start + first, 1).joined(start + second, 1).joined(start, -1)
    torch.testing.assert_close(token(torch.linspace(0, 1, 5)), start + first + second)
    torch.testing.assert_close(ProgressToken().joined(start, 0.5)(torch.linspace(0, 1, 5)), start)


def test_each_frame_reads_its_own_token_in_each_chunk_of_the_text():
    text, tokens = torch.randn(2, 154, 4), torch.randn(2, 3, 4)
    added = in_text(text, tokens).view(2, 3, 154, 4) - text[:, None]
    assert added.any(-1).nonzero()[:, 2].unique().tolist() == [76, 153]
    torch.testing.assert_close(added[:, :, 76], tokens)


@pytest.fixture(scope="module")
def with_token(tmp_path_factory):
    """The first release's adapters, with a random token."""
    folder = shutil.copytree(FIRST_MINI_ADAPTERS, tmp_path_factory.mktemp("token") / "adapters")
    path, table = folder / "temporal_adapter.safetensors", 9 * torch.randn(5, 64)
    write_adapter(path, replace(read_adapter(path, "temporal"), progress=table, prompts=("a bud,\nopening", "ice")))
    return folder


def test_only_a_file_with_a_token_has_the_new_version(with_token):
    old, new = (safe_open(f / "temporal_adapter.safetensors", "pt") for f in (FIRST_MINI_ADAPTERS, with_token))
    assert (old.metadata()["format_version"], new.metadata()["format_version"]) == ("1", "2")
    adapter = read_adapter(with_token / "temporal_adapter.safetensors", "temporal")
    assert adapter.progress.shape == (5, 64) and adapter.prompts == ("a bud, opening", "ice")


@pytest.mark.slow
def test_the_token_and_its_adapter_reach_a_clip_only_with_the_tags(with_token):
    old, new = (Pipeline.from_pretrained("mini", adapters=folder) for folder in (FIRST_MINI_ADAPTERS, with_token))

    def clip(pipeline, **options):
        return pipeline("a red flower blooms", **QUICK, **options).frames

    plain, without_t = clip(new), Pipeline.from_pretrained("mini", adapters=with_token, temporal_strength=0)
    assert np.array_equal(clip(new, tags="off"), clip(without_t, tags="off"))
    assert not np.array_equal(clip(old, tags="off"), clip(without_t, tags="off"))
    assert np.array_equal(plain, clip(new, progress="even"))
    assert not np.array_equal(plain, clip(old)) and not np.array_equal(plain, clip(new, progress="reverse"))
    assert np.array_equal(clip(new, restyle=plain), clip(old, restyle=plain))  # the footage decides
    assert np.array_equal(clip(old, progress="reverse")[[0, -1]], clip(old)[[-1, 0]])
