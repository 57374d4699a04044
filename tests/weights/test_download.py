import json
import os
import random
import shutil
import socket
import ssl
import subprocess
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from magictime_core.errors import MagicTimeError
from magictime_core.weights import release
from magictime_core.weights.adapter_files import read_adapter
from magictime_core.weights.hub import CHUNK_BYTES, HubUnavailable, download
from magictime_core.weights.models import locate
from tests.harness.hub import Hub, only_hub
from tests.harness.limits import full_beyond
from tests.weights import samples
from tests.weights.samples import save

FILE = release.MOTION_MODULE
CONTENT = random.Random(0).randbytes(3 * CHUNK_BYTES + 5)


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with only_hub(tmp_path) as hub:
        hub.publish(FILE.repo, FILE.path, CONTENT)
        yield hub


@pytest.fixture
def published(hub, tmp_path):
    """A small release in the authors' layout, on disk and on the hub."""
    root = tmp_path / "MagicTime/ckpts"
    save(root / "Base_Model/motion_module/motion_module.ckpt", samples.motion_tensors())
    save(root / "DreamBooth/ToonYou_beta6.safetensors", samples.checkpoint_tensors())
    save(root / "Magic_Weights/magic_adapter_s/magic_adapter_s.ckpt", samples.spatial_tensors())
    samples.swift_folder(root / "Magic_Weights/magic_adapter_t")
    samples.swift_folder(root / "Magic_Weights/magic_text_encoder", samples.swift_tensors(samples.TEXT_LAYER))
    for path in root.rglob("*.*"):
        hub.publish("BestWishYsh/MagicTime", path.relative_to(root).as_posix(), path.read_bytes())
    return root


def starts(hub):
    return [start for _, start, _ in hub.transfers]


def interrupt_download():
    def interrupt(name, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        release.fetch(FILE, on_progress=interrupt)
    assert release.find(FILE) is None


def test_a_file_is_downloaded_once_with_progress(hub, tmp_path):
    reports = []
    for _ in range(2):
        path = release.fetch(FILE, tmp_path / "my [models] 花", on_progress=lambda *report: reports.append(report))
    assert path.read_bytes() == CONTENT and starts(hub) == [0]
    assert len(reports) > 2 and reports[-1] == ("motion_module.ckpt", len(CONTENT), len(CONTENT))


def test_a_dataset_has_its_own_address(hub, tmp_path):
    hub.publish("datasets/someone/clips", "a.csv", b"videoid")
    download("someone/clips", "a.csv", tmp_path / "a.csv", repo_type="dataset")
    assert (tmp_path / "a.csv").read_bytes() == b"videoid"


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_interrupted_download_resumes_in_a_later_run(hub, honours_ranges):
    interrupt_download()
    hub.honours_ranges = honours_ranges
    assert release.fetch(FILE).read_bytes() == CONTENT
    assert starts(hub) == [0, CHUNK_BYTES if honours_ranges else 0]


def test_a_file_that_changed_on_the_hub_starts_afresh(hub):
    interrupt_download()
    hub.publish(FILE.repo, FILE.path, CONTENT[::-1])
    path = release.fetch(FILE)
    assert path.read_bytes() == CONTENT[::-1] and not list(path.parent.glob("*.partial"))


def test_broken_connections_are_retried_while_they_bring_bytes(hub):
    hub.allowances = [CHUNK_BYTES, 0, 0, CHUNK_BYTES, 0, 0, 0, 0, 0]
    with pytest.raises(MagicTimeError, match=r"stopped at 2,097,152 .* resume"):
        release.fetch(FILE)
    assert release.fetch(FILE).read_bytes() == CONTENT and starts(hub)[-1] == 2 * CHUNK_BYTES


@pytest.mark.parametrize(("method", "status"), [("HEAD", 429), ("HEAD", 503), ("GET", 403), ("GET", 429), ("GET", 503)])
def test_a_busy_host_gets_longer_and_longer_pauses(hub, method, status):
    hub.setbacks[method] = [(status, {})] * 3
    assert release.fetch(FILE).read_bytes() == CONTENT and sum(hub.waited) == 1 + 2 + 4


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_retry_after_is_obeyed_within_reason(hub, method):
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    hub.setbacks[method] = [(429, {"Retry-After": value}) for value in (in_a_minute, 40, "soon")]
    assert release.fetch(FILE).read_bytes() == CONTENT and sum(hub.waited) == pytest.approx(60 + 40 + 4, abs=5)
    hub.waited.clear()
    release.find(FILE).unlink()
    hub.setbacks[method] = [(429, {"Retry-After": 3600})]
    with pytest.raises(HubUnavailable, match=r"too many requests.* a wait of 3600 s"):
        release.fetch(FILE)
    assert not hub.waited


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_pause_can_be_interrupted(hub, method):
    hub.setbacks[method] = [(503, {"Retry-After": 200})]
    interrupt_download()
    assert not hub.waited


@pytest.mark.parametrize(
    ("status", "cause", "seconds"), [(403, "firewall", 31), (429, "too many", 31), (503, "down", 31), (404, "", 0)]
)
def test_a_lasting_refusal_names_its_cause_and_the_host_that_gave_it(hub, status, cause, seconds, caplog):
    caplog.set_level("DEBUG", "magictime_core")
    with Hub() as hub.storage, pytest.raises(HubUnavailable) as refused:
        hub.storage.setbacks["GET"] = [(status, {})] * 6
        release.fetch(FILE)
    assert refused.match(f"127.0.0.1:{hub.storage.server_port} answered {status}.*{cause}")
    assert sum(hub.waited) == seconds and "secret" not in f"{refused.value} {caplog.text}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="It takes openssl to make a certificate.")
def test_the_look_up_and_the_transfer_trust_the_same_certificates(hub, tmp_path, monkeypatch, request):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    secure = Hub()
    secure.socket, secure.files = context.wrap_socket(secure.socket, server_side=True), hub.files
    url = f"https://127.0.0.1:{secure.server_port}/{FILE.repo}/resolve/main/{FILE.path}"
    monkeypatch.setattr("magictime_core.weights.hub.hf_hub_url", lambda *_, **__: url)
    request.addfinalizer(huggingface_hub.close_session)
    with secure:
        with pytest.raises(HubUnavailable, match=r"certificate of 127\.0\.0\.1:\d+ is not trusted"):
            release.fetch(FILE)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        huggingface_hub.close_session()  # its client reads the variable once
        assert release.fetch(FILE).read_bytes() == CONTENT and not hub.waited


@pytest.mark.parametrize("headers", [{"Content-Length": 6}, {"Content-Type": "text/html"}])
def test_a_login_page_does_not_overwrite_what_has_come(hub, headers):
    interrupt_download()
    hub.setbacks["GET"] = [(200, headers, b"<html>")] * 6
    with pytest.raises(HubUnavailable, match=r"login page\. It stopped at 1,048,576"):
        release.fetch(FILE)
    assert release.fetch(FILE).read_bytes() == CONTENT and starts(hub) == [0, CHUNK_BYTES]


def test_a_host_that_accepts_and_never_answers_is_named(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.storage = SimpleNamespace(url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(HubUnavailable, match=r"did not answer in time\. It stopped at 0"):
            release.fetch(FILE)


def test_a_corrupted_download_is_thrown_away(hub):
    hub.corrupts = True
    with pytest.raises(MagicTimeError, match="checksum"):
        release.fetch(FILE)
    hub.corrupts = False
    assert release.fetch(FILE).read_bytes() == CONTENT


def test_a_log_at_comfyuis_level_gets_no_signed_address_and_no_password(hub, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    url = f"{hub.url.replace('//', '//me:secret@')}/{FILE.repo}/resolve/main/{FILE.path}"
    monkeypatch.setattr("magictime_core.weights.hub.hf_hub_url", lambda *_, **__: url)
    with Hub() as hub.storage:
        hub.storage.files = hub.files
        assert release.fetch(FILE, tmp_path / "a").read_bytes() == CONTENT
    hub.refusal = 403
    with pytest.raises(HubUnavailable) as refused:
        release.fetch(FILE, tmp_path / "b")
    assert f"Downloading {hub.url}" in caplog.text and "secret" not in f"{refused.value} {caplog.text}"


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    release.fetch(FILE, tmp_path / "a")
    with Hub() as hub.storage:
        hub.storage.files = hub.files
        assert release.fetch(FILE, tmp_path / "b").read_bytes() == CONTENT
    assert [token for *_, token in hub.transfers + hub.storage.transfers] == ["Bearer made-up", None]


def test_a_hub_that_refuses_or_is_gone_gives_one_message(hub):
    with pytest.raises(MagicTimeError, match="The hub has no") as missing:
        release.fetch(release.PLAIN_SD15)
    assert missing.type is not HubUnavailable  # the tests of the real release must fail on a wrong name, not skip
    hub.refusal = 403
    with pytest.raises(HubUnavailable, match=r"answered 403.* save the file as .*motion_module\.ckpt"):
        release.fetch(FILE)
    hub.shutdown()
    hub.server_close()
    with pytest.raises(HubUnavailable, match="cannot be reached"):
        release.fetch(FILE)


@pytest.mark.slow
def test_a_second_process_stays_out_of_a_download(hub, magictime):
    file = release.PLAIN_SD15
    hub.publish(file.repo, file.path, b"weights")

    def second_run(*progress):
        assert "Another run" in magictime("download", "sd15", ok=False).stderr

    assert release.fetch(file, on_progress=second_run).read_bytes() == b"weights" and starts(hub) == [0]


def test_a_disk_that_fills_during_a_download_keeps_what_has_come(hub):
    with pytest.raises(MagicTimeError, match="Cannot write"), full_beyond(2 * CHUNK_BYTES):
        release.fetch(FILE)
    assert release.fetch(FILE).read_bytes() == CONTENT and starts(hub) == [0, 2 * CHUNK_BYTES]


def test_a_full_or_unwritable_disk_is_reported_before_any_transfer(hub, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(MagicTimeError, match="Cannot write"):
        release.fetch(FILE, tmp_path / "file/models")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9))
    with pytest.raises(MagicTimeError, match="free space"):
        release.fetch(FILE)
    assert not hub.transfers


def test_the_authors_checkout_is_reused(hub, published, monkeypatch):
    monkeypatch.setenv("MAGICTIME_MODELS", str(published.parent))
    files = locate("release", "toonyou")
    assert all(published in path.parents for path in (files.checkpoint, files.motion_module, *files.adapters.values()))
    assert len(files.adapters) == 3 and not hub.transfers


@pytest.mark.parametrize(
    ("place", "reused"),
    [
        ("models/v3_sd15_mm.ckpt", True),
        ("models/SD1.5/v3_sd15_mm.ckpt", True),
        ("models/someone else's/motion_module.ckpt", False),
        ("hub/models--guoyww--animatediff/snapshots/COMMIT/v3_sd15_mm.ckpt", True),
        ("hub/models--BestWishYsh--MagicTime/snapshots/COMMIT/Base_Model/motion_module/motion_module.ckpt", True),
    ],
)
def test_copies_under_other_names_and_in_the_hubs_cache_are_reused(tmp_path, place, reused):
    copy = save(tmp_path / place.replace("COMMIT", "0" * 40), {})
    for repo in tmp_path.glob("hub/*"):
        (repo / "refs").mkdir()
        (repo / "refs/main").write_text("0" * 40)
    assert (release.fetch(FILE, search=[tmp_path / "models"]) == copy) == reused


def test_only_what_is_needed_is_downloaded(hub, published):
    with pytest.raises(MagicTimeError, match="no style called"):
        locate("release", "Anime")
    with pytest.raises(MagicTimeError, match=r"not an SD1\.5 checkpoint"):
        locate("release", checkpoint=published / FILE.path)
    assert not hub.transfers
    checkpoint = published / "DreamBooth/ToonYou_beta6.safetensors"
    assert locate("sd15", checkpoint=checkpoint).adapters == {}
    assert read_adapter(locate("release", checkpoint=checkpoint, kinds=["text"]).adapters["text"], "text").layers
    names = [Path(path).name for path, *_ in hub.transfers]
    assert names == ["motion_module.ckpt", "adapter_config.json", "adapter_model.bin"]


@pytest.mark.slow
def test_the_download_command(magictime, published, tmp_path):
    arguments = "download", "--style", "ToonYou", "--out", tmp_path / "out"
    paths = json.loads(magictime(*arguments, "--json").stdout)
    assert list(paths) == ["checkpoint", "motion_module", "spatial", "temporal", "text"]
    assert all(tmp_path / "out" in Path(path).parents for path in paths.values())
    os.truncate(paths["spatial"], 200)
    assert "magic_adapter_s.ckpt is truncated" in magictime(*arguments, ok=False).stderr
