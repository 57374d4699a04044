import contextlib
import csv
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.errors import MagicTimeError
from magictime_core.util.files import read_text
from magictime_core.util.tables import Row, read_table, write_table

CLEAN = [{"videoid": "-a1", "name": "A bud opens, slowly; café"}, {"videoid": "007", "name": 'The "end"'}]
BODY = '-a1,"A bud opens, slowly; café"\n007,"The ""end"""\n'
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def saved(folder, text):
    path = folder / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "videoid,name\n" + BODY,
        "\ufeff VideoID , NAME \r\n" + BODY.replace("\n", "\r\n"),
        "My clips; 2027,\n\n,\nvideoid,name,,\n\n" + BODY + ",\n# the end\nvideoid,name,,\n",
        "```csv\nvideoid,name\n" + BODY + "```\n",
        'sep=;\nvideoid;name\n-a1;"A bud opens, slowly; café"\n007;The "end"',
        'videoid;name\n\'-a1;"A bud opens, slowly; café"\n007;The "end"',
        'name\tvideoid\rA bud opens, slowly; café\t-a1\rThe "end"\t007\r',
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, text):
    assert read_table(saved(tmp_path, text), "videoid", ("caption", "name")) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1252", "a gardener’s rosé flower blooms"),
        ("cp1252", "eine Blüte öffnet sich"),
        ("cp1250", "róża rozkwita, lód się topi"),
        ("cp1251", "лёд тает"),
        ("gbk", "一朵红色的花慢慢开放"),
        ("big5", "一朵紅色的花慢慢開放"),
        ("cp932", "氷が溶ける"),
        ("cp949", "얼음이 녹는다"),
        ("utf-16", "rosé 花 🌹"),
    ],
)
@pytest.mark.parametrize("english_rows", [0, 300])
def test_tables_as_excel_saves_them_on_windows(tmp_path, encoding, name, english_rows, caplog):
    text = "videoid\tname\r\n" + "a\ta red flower blooms in the sun\r\n" * english_rows + f"b\t{name}\r\n"
    assert read_table(saved(tmp_path, text.encode(encoding)), "name")[english_rows:] == [{"videoid": "b", "name": name}]
    assert ("was read as" in caplog.text) == (encoding != "utf-16")


@quick
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path_factory, text):
    assert read_text(saved(tmp_path_factory.getbasetemp(), text)) == text


@quick
@given(st.text("a,\né上ਊ胃🌹", min_size=1), st.sampled_from(["utf-16-le", "utf-16-be"]))
def test_any_utf16_with_its_mark_is_read(tmp_path_factory, text, encoding):
    assert read_text(saved(tmp_path_factory.getbasetemp(), ("\ufeff" + text).encode(encoding))) == text


def test_only_other_encodings_need_chardet_which_comfyui_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert read_text(saved(tmp_path, "rosé")) == "rosé"
    with pytest.raises(MagicTimeError, match="Save the file as UTF-8"):
        read_text(saved(tmp_path, "rosé".encode("cp1252")))


def test_a_single_column_keeps_its_commas(tmp_path):
    rows = read_table(saved(tmp_path, 'name\nice, melting\n"a bud, opening"'), "name")
    assert [row["name"] for row in rows] == ["ice, melting", "a bud, opening"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("videoid,name\na,ice, melting", "line 2 has more cells"),
        ('videoid,name\na,b\nc,"never closed\nd,e', "line 3: .*quote"),
        ("videoid,name,Name\na,b,c", "same name"),
        ("videoid,name\na,花が咲く".encode()[:-1], "not UTF-8"),
        ("videoid,name\na,café\n".encode() + "b,thé vert".encode("cp1252"), "mixes UTF-8"),
        (bytes(range(256)), "not UTF-8"),
    ],
)
def test_a_broken_table_names_its_cause(tmp_path, text, message):
    with pytest.raises(MagicTimeError, match=message):
        read_table(saved(tmp_path, text), "videoid", "name")


@pytest.mark.parametrize("text", ["1200", "1,200", "1.200", "1\u00a0200", "1200.0", "1,200.00", "+1200"])
def test_whole_numbers_as_spreadsheets_format_them(text):
    assert Row([("views", text)], "here").integer("views") == 1200


@pytest.mark.parametrize("text", ["1.5", "1.2E+15", "many"])
def test_other_numbers_are_refused(text):
    with pytest.raises(MagicTimeError, match="here: views must be a whole number"):
        Row([("views", text)], "here").integer("views")


@quick
@given(st.lists(st.text("=+-@'\",;\t\n #aé", max_size=6), max_size=5))
def test_text_round_trips_and_is_never_a_formula(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_table(path, ["number", "text"], [{"number": -1, "text": text} for text in texts])
    assert read_table(path, "text") == [{"number": "-1", "text": text.strip()} for text in texts]
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not any(row["text"].startswith(tuple("=+-@\t")) for row in csv.DictReader(file))


@quick
@given(st.lists(st.sampled_from(["name", "sep=", *',;\t"\n\r #é']), max_size=20).map("".join))
def test_any_text_gives_rows_or_a_message(tmp_path_factory, text):
    with contextlib.suppress(MagicTimeError):
        assert all("name" in row for row in read_table(saved(tmp_path_factory.getbasetemp(), text), "name"))


def test_no_formula_starts_where_a_spreadsheet_splits_at_semicolons(tmp_path):
    text = "A bud;=1+1;'@home;-)"
    write_table(path := tmp_path / "table.csv", ["id", "title"], [{"id": "a", "title": text}])
    assert not any(cell.startswith(tuple("=+-@")) for cell in path.read_text().split(";"))
    assert read_table(path, "id")[0]["title"] == text
