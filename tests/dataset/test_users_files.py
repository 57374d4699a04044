"""What the user put there stays, what they asked for happens or is answered, and what they share holds no path."""

import json
import shutil
from pathlib import PureWindowsPath

import pytest
from typer.testing import CliRunner

from magictime_core.cli.dataset import app
from magictime_core.dataset.location import without_paths
from magictime_core.dataset.manifest import read_manifest, read_weight
from magictime_core.dataset.pool import WorkerPool
from magictime_core.dataset.report import write_report
from magictime_core.dataset.survey import Rules
from magictime_core.errors import MagicTimeError
from magictime_core.video.clips import Clip
from magictime_core.video.read import probe
from tests.dataset.footage import by_file, edit, run, save_photos, shot


def captions(data):
    return {each.clip.path.name: each.caption for each in read_manifest(data, "none").clips}


@pytest.mark.parametrize("name", ["report.html", "dataset.json"])
def test_a_file_of_the_users_is_refused_before_any_work(source, out, server, captioner, name):
    run(source, out)
    (out / name).write_text("Mine")
    with pytest.raises(MagicTimeError, match=f"{name} was not written by MagicTime"):
        run(source, out, captioner=captioner)
    assert (out / name).read_text() == "Mine" and not server.requests


def test_an_edited_report_stays_and_the_first_versions_is_kept(source):
    page = write_report(source, WorkerPool())
    page.write_bytes(edited := page.read_bytes() + b"My notes")
    with pytest.raises(MagicTimeError, match="never replaced"):
        write_report(source, WorkerPool())
    assert page.read_bytes() == edited
    page.write_text(old := "<!doctype html><title>raw: a MagicTime dataset</title><p>Mine, of /home/me/a.mp4</p>")
    assert write_report(source, WorkerPool()).stat().st_size > 1000
    assert [path.read_text() for path in source.rglob("report-*.html")] == [old.replace("/home/me/", "")]


def test_exports_are_replaced_only_while_they_are_ours(source, out, caplog):
    run(source, out, export_size=32)
    bud, ice, street = sorted((out / "video").glob("*.mp4"))
    bud.write_bytes(graded := bud.read_bytes() + b"graded")
    ice.with_suffix(".txt").write_text("Beside the clip")
    (out / "rejected").mkdir()
    mine = [out / "rejected" / street.name, out / "video/.partial-notes"]
    for path in mine:
        path.write_text("Mine")
    edit(out / "clips.csv", "bud.mp4", stop_frame="18")
    edit(out / "clips.csv", "ice.mp4", stop_frame="17", name="In the table")
    edit(out / "clips.csv", "street.mp4")
    run(source, out)
    assert bud.read_bytes() == graded and f"{bud.name} is your own file" in caplog.text
    assert (probe(Clip(ice)).frames, ice.with_suffix(".txt").read_text()) == (17, "In the table\n")
    assert (out / "rejected" / ice.with_suffix(".txt").name).read_text() == "Beside the clip"
    assert [path.read_text() for path in mine] == ["Mine", "Mine"] and len(list(out.glob("rejected/street*.mp4"))) == 2


def test_no_file_of_a_dataset_holds_a_path_and_the_trainer_still_finds_the_source(source, tmp_path, server, captioner):
    home, out = tmp_path / "all/home/alice smith", tmp_path / "all/sets/one"
    home.mkdir(parents=True)
    source = source.rename(home / "raw")
    (source / "broken.mp4").write_text("no video")
    (source / "ice.info.json").write_text("{")
    captioner.model = str(home / "models/small")
    server.script = [(400, {"error": {"message": "No room in /srv/alice/cache/x.bin"}})]
    run(source, out, captioner=captioner, keep_ordinary=True, export_size=32)
    edit(out / "clips.csv", "street.mp4", stop_frame="99")
    write_report(out, WorkerPool())
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert not any(private.encode() in path.read_bytes() for private in ("alice", tmp_path.name, server.url)), path
    shutil.rmtree(out / "video")
    moved = (tmp_path / "all").rename(tmp_path / "together")
    assert read_manifest(moved / "sets/one").clips[0].clip.path == moved / "home/alice smith/raw/street.mp4"
    alone = (moved.rename(tmp_path / "all") / "sets/one").rename(tmp_path / "alone")
    assert read_manifest(alone).clips[0].clip.path == source / "street.mp4"
    source.rename(home / "elsewhere")
    with pytest.raises(MagicTimeError, match=r"source, which has moved. Build again"):
        read_manifest(alone)


def test_notes_in_dataset_json_stay_and_our_table_is_no_input(source, out):
    run(source, out)
    info = out / "dataset.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"licence": "CC0"}))
    run(source, out)
    assert json.loads(info.read_text())["licence"] == "CC0"
    with pytest.raises(MagicTimeError, match="is an input"):
        run(source, out, rules=Rules(metadata=out / "clips.csv"))


@pytest.mark.parametrize("other", ["title", "name", "tags"])
def test_a_description_is_the_caption_and_ones_own_tags_filter_nothing(source, out, other):
    (source / "captions.csv").write_text(f"file,{other},description\nbud.mp4,Bud,A bud opens\n")
    assert run(source, out).clips == 3
    assert captions(source)["bud.mp4"] == captions(out)["bud.mp4"] == "A bud opens"
    assert read_manifest(source / "captions.csv").clips[0].caption == "A bud opens"


def test_a_weight_comes_from_the_users_table_and_an_edit_to_it_stays(source, out):
    (source / "captions.csv").write_text("file,caption,weight\nbud.mp4,A bud opens,2\nice.mp4,Ice melts,3\n")
    run(source, out)
    edit(out / "clips.csv", "ice.mp4", weight="0,5")
    run(source, out)
    assert [read_weight(row) for row in read_manifest(out).rows.values()] == [2, 0.5, 1]


def test_every_column_and_table_takes_effect_or_is_named(source, out, caplog):
    (source / "May").mkdir()
    (source / "ice.mp4").rename(source / "May/ice.mp4")
    (source / "May/captions.csv").write_text("file,caption\nice.mp4,Ice melts\n")
    rows = "file,title,tags,is_transmit,keep,seconds\nbud,Bud,video,0,,3\nice,Ice,,1,,\nstreet,,,,no,"
    (source / "metadata.csv").write_text(rows)
    assert run(source, out).rejected == {"removed": 1} and "no effect: seconds." in caplog.text
    assert (by_file(out)["May/ice.mp4"]["name"], by_file(out)["May/ice.mp4"]["kind"]) == ("Ice melts", "ordinary")
    assert captions(source) == {"bud.mp4": "none", "ice.mp4": "Ice melts"}
    run(source, out, rules=Rules(metadata=source / "metadata.csv"))
    assert "captions.csv is not read, as --metadata" in caplog.text


def test_options_without_effect_are_named(source, out, caplog):
    def warnings(options):
        caplog.clear()
        arguments = ["build", str(source), "--out", str(out), "--captions", "titles", *options.split()]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        return [record.message.partition(" ha")[0] for record in caplog.records]

    assert warnings("") == []
    idle = "--no-curate --min-views 5 --keep-ordinary --timeout 9 --export-size 64"
    assert warnings(idle) == ["--min-views", "--keep-ordinary", "--timeout", "--export-size"]
    assert warnings("--min-title 3") == ["The filters on titles, views and"]


def test_names_that_a_spreadsheet_took_for_dates_and_numbers_find_their_clips(tmp_path, out):
    raw, saved = tmp_path / "raw", {"2026-05-01": "5/1/2026", "2026-01-05": "1/5/2026", "002": "2", "2": "2"}
    saved |= {"2026-06-30": "30 Jun 2026", "\u00e9t\u00e9": "e\u0301te\u0301"}
    for seed, name in enumerate(saved):
        save_photos(raw / name, shot(seed, 16))
    run(raw, out)
    for name, cell in reversed(saved.items()):
        edit(out / "clips.csv", name, name=f"Of {name}.", file=cell)
    expected = {name: f"Of {name}." for name in saved}
    assert captions(out) == expected
    assert not run(raw, out).rejected and captions(out) == expected and by_file(out).keys() == saved.keys()

    table = raw / "captions.csv"
    table.write_text("file,caption\n5/1/2026,May\n")
    for data in raw, table:
        with pytest.raises(MagicTimeError, match="line 2: '5/1/2026' may be '2026-01-05' or '2026-05-01'"):
            read_manifest(data, "none")
    for name in "2", "2026-01-05", "2026-06-30", "\u00e9t\u00e9":
        shutil.rmtree(raw / name)
    table.write_text("file,caption\n01.05.2026,May\n2,Two\n")
    assert captions(raw) == captions(table) == {"2026-05-01": "May", "002": "Two"}


def test_a_note_under_no_heading_and_an_added_row_without_a_caption_outlive_a_build(source, out):
    run(source, out)
    header, first, *others = (out / "clips.csv").read_text("utf-8").splitlines()
    (out / "clips.csv").write_text("\n".join([f"{header},", f"{first},too dark?", *others, "2,mine,ice.mp4"]), "utf-8")
    for _ in range(2):
        run(source, out)
        assert "too dark?" in by_file(out)["bud.mp4"].values()
        assert [each.clip for each in read_manifest(out, "none").clips if each.id == "mine"] == [
            Clip(source / "ice.mp4")
        ]


def test_each_row_keeps_its_place_and_none_is_named_by_a_path(source):
    (source / "clips.csv").write_text("id,file,caption\na (2),bud.mp4,One\na,ice.mp4,Two\na,street.mp4,Three\n,,Four\n")
    assert captions(source) == {"bud.mp4": "One", "ice.mp4": "Two", "street.mp4": "Three"}
    assert source.parent.name not in write_report(source, WorkerPool()).read_text("utf-8")


@pytest.mark.parametrize("folder", [r"C:\Users\Alice Smith\raw", r"\\server\Alice Smith\raw"])
def test_a_windows_error_loses_its_path(folder):
    error = PermissionError(13, "Denied", str(PureWindowsPath(folder, "a.txt")))
    assert without_paths(str(error), PureWindowsPath(folder)) == "[Errno 13] Denied: 'a.txt'"
