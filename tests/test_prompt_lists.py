import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.errors import MagicTimeError
from magictime_core.pipeline.prompt_lists import Prompt, file_names, read_prompts


def read(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return read_prompts(folder / name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.TXT", "\ufeff# mine\r\n ice, melting \r\n\r\na bud", [Prompt("ice, melting"), Prompt("a bud")]),
        ("a.csv", "videoid,name,sub_category\n-x_1,ice,cold", [Prompt("ice", "-x_1")]),
        (
            "a.csv",
            "Name;Prompt;Negative Prompt;Seed\nfirst;ice;blur;0",
            [Prompt("ice", "first", {"negative": "blur", "seed": 0})],
        ),
        (
            "a.json",
            '["ice", {"Prompt": "bud", "seed": 7, "name": null}]',
            [Prompt("ice"), Prompt("bud", None, {"seed": 7})],
        ),
        ("a.csv", "name,Positive Prompt\nrose,a bud", [Prompt("a bud", "rose")]),
        (
            "a.csv",
            "prompt;Seconds;steps;Solver;width;height;official;then\nice;2,5;4.0;Euler;64;72;YES;it melts | it dries",
            [
                Prompt(
                    "ice",
                    None,
                    {"seconds": 2.5, "steps": 4, "solver": "euler", "size": "64x72", "official": True}
                    | {"then": ["it melts", "it dries"]},
                )
            ],
        ),
        ("a.json", '[{"prompt": "ice", "lora": ["a@0.5", "b"]}]', [Prompt("ice", None, {"lora": ["a@0.5", "b"]})]),
        ("a.txt", "name\tprompt\nrosé\ta bud", [Prompt("a bud", "rosé")]),
        ("a.csv", "id,name,prompt\n1,rose,a bud", [Prompt("a bud", "rose")]),
        ("a.json", '[{"prompt": "ice", "then": ["a | b"]}]', [Prompt("ice", None, {"then": ["a | b"]})]),
        ("a.json", '{"prompts": [{"videoid": 3, "name": "ice"}]}', [Prompt("ice", "3")]),
    ],
)
def test_each_format(tmp_path, name, text, expected):
    assert read(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n", "no prompts"),
        ("a.docx", "ice", "not a prompt list"),
        ("a.csv", "name,prompt\nfirst,", "line 2 has no prompt"),
        ("a.csv", "name,prompt\nOne,ice\none,bud", "line 3: .* used twice"),
        ("a.csv", "name,prompt\n0002-ice,bud\n,ice", "line 3: .* used twice"),
        ("a.csv", "name,prompt\ncaf\u00e9,ice\ncafe\u0301,bud", "line 3: .* used twice"),
        ("a.csv", "name,what happens\nrose,a bud", "Call the column that holds it `prompt`"),
        ("a.csv", "prompt,solver\nice,fast", "line 2: solver cannot be 'fast'"),
        ("a.csv", "prompt,width\nice,64", "both a width and a height"),
        ("a.json", '[{"prompt": ["ice"]}]', "entry 1: prompt must be a string"),
        *[("a.csv", f"videoid,name\n{name},ice", "file name") for name in ("../up", "C:x", "a\\b", "NUL", "x" * 300)],
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    with pytest.raises(MagicTimeError, match=message):
        read(tmp_path, name, text)


def test_a_column_that_is_no_option_is_named(tmp_path, caplog):
    read(tmp_path, "a.csv", "videoid,name,sub_category,stpes,notes,tags\n1,ice,cold,4,,winter")
    assert "not used: stpes, tags." in caplog.text


def test_files_are_found_beside_the_list(tmp_path):
    (tmp_path / "bud.png").touch()
    (tmp_path / "mine").mkdir()
    (prompt,) = read(tmp_path, "a.csv", "prompt,start image,adapters\nice,bud.png,mine@0.5")
    assert prompt.options == {"start_image": tmp_path / "bud.png", "adapters": [f"{tmp_path / 'mine'}@0.5"]}


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text("a/. \ud800", max_size=4),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["prompt", "prompts", "name", "seed"]), inner),
        max_leaves=6,
    )
)
def test_any_json_gives_prompts_or_a_message(tmp_path_factory, document):
    with contextlib.suppress(MagicTimeError):
        for prompt in read(tmp_path_factory.getbasetemp(), "fuzz.json", json.dumps(document)):
            assert prompt.text.encode() and "/" not in (prompt.name or "")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["txt", "csv"]), st.text('a1,;"#./\\ \r\n花', max_size=20))
def test_any_text_gives_safe_names_or_a_message(tmp_path_factory, suffix, text):
    with contextlib.suppress(MagicTimeError):
        prompts = read(tmp_path_factory.getbasetemp(), f"fuzz.{suffix}", "prompt,name\n" + text)
        names = file_names(prompts)
        assert len(names) == len(prompts) and not any(name[0] == "." or set(name) & set('/\\"\n') for name in names)
