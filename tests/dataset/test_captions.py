import contextlib
import os
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magictime_core.dataset.captioners import (
    BadAnswer,
    NoAnswer,
    ServerCaptioner,
    check_workflow_server,
    is_loopback,
    key_for,
)
from magictime_core.dataset.fusion import (
    PLAIN_PROMPTS_FILE,
    Verdict,
    parse_frames,
    parse_plain,
    parse_verdict,
    read_caption_prompts,
)
from magictime_core.dataset.survey import Rules
from magictime_core.errors import MagicTimeError
from tests.dataset.footage import Server, by_file, completion, good_answer, run

GOOD = "Time-lapse: yes\nCaption: A bud opens."
FRAMES = "\n".join(f"Frame {number}: A bud." for number in range(1, 9))
EXAMPLE = read_caption_prompts().fusion.split("The answer:")[1]


def test_two_requests_make_the_caption_and_the_verdict_closes_the_loop(source, out, server, captioner):
    (source / "bud.info.json").write_text('{"title": "A rose in a week", "view_count": 900, "tags": ["Roses"]}')
    planned = run(source, out, captioner=captioner, dry_run=True)
    assert not server.requests and not list(out.glob("[!.]*"))
    run(source, out, captioner=captioner)
    sent = len(server.requests), sum(images for _, images, _ in server.requests)
    assert (planned.requests, planned.images) == sent == (6, 24)
    assert "Title: A rose in a week\nHashtags: roses" in server.requests[0][0]
    assert "Frame 8: Stage 8 of A rose in a week." in server.requests[1][0]
    bud = by_file(out)["bud.mp4"]
    assert (bud["name"], bud["is_transmit"], bud["category"]) == ("All about A rose in a week.", "0", "plants")
    assert by_file(out, "rejected.csv")["street.mp4"]["reason"].startswith("not a time-lapse")

    os.utime(source / "ice.mp4", (1, 1))
    run(source.rename(source.with_name("moved")), out, captioner=captioner, keep_ordinary=True)
    street = by_file(out)["street.mp4"]
    assert (street["kind"], street["is_transmit"], len(server.requests)) == ("ordinary", "1", 6)


def test_own_captions_and_labels_come_first(source, out, server, captioner):
    (source / "bud.txt").write_text("My own words.")
    (source / "ordinary").mkdir()
    (source / "ice.mp4").rename(source / "ordinary/ice.mp4")
    run(source, out, captioner=captioner)
    assert by_file(out)["bud.mp4"]["name"] == "My own words." and len(server.requests) == 4
    assert by_file(out)["ordinary/ice.mp4"]["kind"] == "ordinary"


def test_requests_run_concurrently(source, out, server):
    together = threading.Barrier(3, timeout=60)
    server.answer = lambda *request: (together.wait(), good_answer(*request))[1]
    assert run(source, out, captioner=ServerCaptioner(server.url, "m")).clips == 2


def test_rate_limits_time_outs_and_bad_answers_are_retried(source, out, server):
    released = threading.Event()
    server.script = [(429, {}), (503, {}), lambda *_: (released.wait(60), (500, {}))[1], completion("Hello!")]
    run(source / "bud.mp4", out, captioner=ServerCaptioner(server.url, "m", timeout=1))
    released.set()
    assert by_file(out)["bud.mp4"]["name"] == "All about bud."


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completion(None, refusal="No."), "refused"),
        (completion(GOOD, "content_filter"), "refused"),
        (completion("Time-lapse: no\nCaption: I'm sorry, I can't help with that."), "refused"),
        (completion(GOOD, "length"), "cut off"),
        (completion(None), "no `Caption:` line"),
        (completion("Time-lapse: yes or no\nCaption: A bud opens."), "no `Time-lapse"),
        (completion(EXAMPLE), "repeated an example"),
    ],
)
def test_bad_answers_are_recorded_and_never_become_captions(source, out, server, captioner, reply, cause):
    server.script = [completion(FRAMES), reply, reply, reply]
    for _ in range(2):
        assert run(source / "bud.mp4", out, captioner=captioner).clips == 0
    rejected = by_file(out, "rejected.csv")["bud.mp4"]
    assert cause in rejected["reason"] and not rejected["name"] and len(server.requests) == 4
    assert run(source / "bud.mp4", out, captioner=captioner, rules=Rules(retry_failed=True)).clips == 1
    assert [images for _, images, _ in server.requests[4:]] == [0]  # the keyframes were already paid for


@pytest.mark.parametrize("replies", [[(429, {})] * 5, [(400, {})], [(200, b"<html>")], [(200, {"choices": []})]])
def test_a_failed_request_costs_one_clip_until_the_next_build(source, out, server, captioner, replies):
    server.script = list(replies)
    assert run(source, out, captioner=captioner).rejected == {"no answer": 1, "not a time-lapse": 1}
    assert run(source, out, captioner=captioner).rejected == {"not a time-lapse": 1}


@pytest.mark.parametrize(("status", "message"), [(401, "Check the key"), (404, "model's name")])
def test_a_wrong_key_or_model_stops_the_build_without_showing_the_key(
    source, out, server, monkeypatch, status, message
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.answer = (status, {"error": {"message": "Nothing for sk-secret"}})
    with pytest.raises(MagicTimeError, match=message) as raised:
        run(source, out, captioner=ServerCaptioner(server.url, "m"))
    assert "sk-secret" not in str(raised.value) and server.requests[0][2]["Authorization"] == "Bearer sk-secret"


def test_a_server_that_has_stopped_is_named():
    with Server() as stopped:
        captioner = ServerCaptioner(stopped.url, "m")
    with pytest.raises(MagicTimeError, match=f"Cannot reach {stopped.url}"):
        captioner.ask("Title: x", [])


def test_a_silent_server_is_announced_and_stops_the_build_if_it_has_never_answered(server, caplog):
    released, captioner = threading.Event(), ServerCaptioner(server.url, "m", timeout=0.05)
    server.answer = lambda *_: (released.wait(60), (500, {}))[1]
    with pytest.raises(MagicTimeError, match=f"{server.url} did not answer in time, 5 times") as raised:
        captioner.ask("Title: x", [])
    assert not isinstance(raised.value, NoAnswer) and "has not answered in 0.05 s" in caplog.text
    with Server() as working:
        captioner.url, captioner.timeout, working.answer = working.url, 60, completion("Hello!")
        assert captioner.ask("Title: x", []) == "Hello!"
    captioner.url, captioner.timeout = server.url, 0.05
    with pytest.raises(NoAnswer, match="in time"):
        captioner.ask("Title: x", [])
    released.set()


def test_the_key_goes_only_to_the_server_that_it_belongs_to(server, monkeypatch):
    secrets = {"OPENAI_API_KEY": "secret", "OPENAI_ORG_ID": "secret", "OPENAI_CUSTOM_HEADERS": "X-Key: secret"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    server.script = [(401, {})]
    with pytest.raises(MagicTimeError, match=r"It got no key.*OPENAI_BASE_URL"):
        ServerCaptioner(server.url, "m").ask("Title: x", [])
    assert "secret" not in str(server.requests[0][2])
    assert key_for("https://api.openai.com/v1/") == "secret" and not key_for("http://api.openai.com/v1")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    ServerCaptioner(server.url, "m").ask("Title: x", [])
    assert server.requests[1][2]["Authorization"] == "Bearer secret" and not key_for("https://api.openai.com/v1")


def test_a_workflow_sends_frames_away_only_to_the_users_own_server(monkeypatch):
    with pytest.raises(MagicTimeError, match="OPENAI_BASE_URL"):
        check_workflow_server("https://localhost.invalid/v1")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://localhost.invalid/v1/")
    check_workflow_server("https://localhost.invalid/v1")


def test_ollamas_context_holds_every_request_and_its_token_limit_is_set(source, out, server, monkeypatch):
    def ollama(prompt, images):
        """4,096 tokens, of which Qwen-VL takes a little over 1,024 for each picture. 800 are left to answer in."""
        return good_answer(prompt, images) if 1100 * images + len(prompt) / 3 + 800 <= 4096 else (400, {})

    monkeypatch.setitem(sys.modules, "openai", None)  # ComfyUI does not have it
    server.answer, captioner = ollama, ServerCaptioner(server.url, "qwen3-vl", max_tokens=700)
    planned = run(source / "bud.mp4", out, captioner=captioner, dry_run=True)
    assert run(source / "bud.mp4", out, captioner=captioner).clips == 1
    assert [images for _, images, _ in server.requests] == [2, 2, 2, 2, 0] and planned.requests == 5
    assert server.requests[1][0].endswith("Stage 2 of bud.") and "Frame 8: " in server.requests[4][0]
    assert {document["max_tokens"] for document in server.documents} == {700}


def test_a_model_that_refuses_max_tokens_gets_the_newer_name(server, captioner):
    server.script = [(400, {"error": {"message": "Unsupported parameter. Use 'max_completion_tokens' instead."}})]
    assert [bool(captioner.ask("Title: x", [])) for _ in range(2)] == [True, True]
    limits = [(each.get("max_tokens"), each.get("max_completion_tokens")) for each in server.documents]
    assert limits == [(2048, None), (None, 2048), (None, 2048)]


@pytest.mark.parametrize("url", ["localhost:11434", "http://me:secret@localhost", "http://a?key=secret", "http://a:b"])
def test_malformed_addresses_are_refused_without_being_repeated(url):
    with pytest.raises(MagicTimeError, match="address looks like") as raised:
        is_loopback(url)
    assert "secret" not in str(raised.value)


def test_answers_are_read_through_markdown_thoughts_and_chatter():
    answer = "<think>Caption: no</think>Sure!\n- **Time-Lapse:** Yes.\n**Caption**:\n A bud\nopens.\n\nAnything else?"
    assert parse_verdict(answer) == Verdict(caption="A bud opens.", timelapse=True)
    assert parse_frames("```\n1. Frame 1: A bud.\r\n2. Frame 2: A rose.\n```", 2) == ["A bud.", "A rose."]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["Caption:", "Time-lapse: yes", "A bud opens", *"\n* \0\ud800"])).map("".join))
def test_any_answer_is_a_clean_caption_or_a_bad_answer(answer):
    with contextlib.suppress(BadAnswer):
        verdict = parse_verdict(answer)
        assert verdict.model_dump_json() and verdict.caption.isprintable()


def test_prompts_can_be_replaced(source, out, server, captioner, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text('version: 1\nkeyframes: "For $5, Title: $title"\nfusion: "$frames Title: $title"')
    run(source / "bud.mp4", out, captioner=captioner, prompts=read_caption_prompts(path))
    assert server.requests[0][0] == "For $5, Title: bud"
    for text, message in ("a: [", "not valid YAML"), ("", "must hold"), ("{version: 1, keyframes: a, fusion: b}", "fr"):
        path.write_text(text, encoding="utf-8")
        with pytest.raises(MagicTimeError, match=message):
            read_caption_prompts(path)


def test_plain_prompts_ask_one_thing_at_a_time_and_pay_for_nothing_twice(source, out, server, captioner):
    options = {"captioner": captioner, "prompts": read_caption_prompts(PLAIN_PROMPTS_FILE), "keyframes": 3}
    server.script = [completion("A closed bud."), (400, {})]
    assert run(source / "bud.mp4", out, **options).rejected == {"no answer": 1}
    planned = run(source / "bud.mp4", out, dry_run=True, **options)
    server.script = [*map(completion, ["A swollen bud.", "An open rose.", "Yes.", "A bud opens into a rose."])]
    run(source / "bud.mp4", out, **options)
    assert [images for _, images, _ in server.requests[2:]] == [1, 1, 0, 0]
    assert (planned.requests, planned.images) == (4, 2)
    assert "A closed bud.\nA swollen bud.\nAn open rose." in server.requests[-1][0]
    assert by_file(out)["bud.mp4"]["name"] == "A bud opens into a rose."


@pytest.mark.parametrize(
    "text",
    [
        "Sorry, that is not possible.",
        "I don't see any pictures.",
        "No images were provided.",
        "Unable to describe this video.",
        "Please upload the video.",
        "<think>The bud seems to",
    ],
)
def test_no_wording_of_a_refusal_becomes_a_caption(text):
    for parse, answer in (parse_plain, text), (parse_verdict, f"Time-lapse: yes\nCaption: {text}"):
        with pytest.raises(BadAnswer):
            parse(answer)


@pytest.mark.parametrize("text", ["Which video is meant?", "Here is the caption:\n\nA bud opens.", "Yes, it changes."])
def test_talk_is_not_a_plain_caption(text):
    with pytest.raises(BadAnswer, match="not a description"):
        parse_plain(text)
