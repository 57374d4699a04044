"""A stand-in for the Hugging Face hub on loopback, which can misbehave as the real one and its network do."""

import hashlib
from contextlib import contextmanager

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

from tests.harness.loopback import Loopback, QuietHandler


class Hub(Loopback):
    def __init__(self):
        super().__init__(Handler)
        self.storage = self  # the server that sends the bytes
        self.files = {}
        self.transfers = []  # (path, first byte, Authorization header)
        self.refusal = None  # a status to answer everything with
        self.setbacks = {"HEAD": [], "GET": []}  # (status, headers) for each of the next requests
        self.waited = []  # the pauses of this process's downloads, which take no real time
        self.allowances = []  # how many bytes each of the next connections carries before it breaks
        self.honours_ranges, self.corrupts = True, False

    def publish(self, repo, name, content):
        self.files[f"/{repo}/resolve/main/{name}"] = content


@contextmanager
def only_hub(caches):
    """A stand-in, with empty caches in this folder, as the only hub that this process and its commands can reach."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        folders = {"HF_HUB_CACHE": str(caches / "hub"), "HF_ASSETS_CACHE": str(caches / "assets")}
        for name, value in (folders | {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False}).items():
            patch.setattr(constants, name, value)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:  # older versions keep a copy of their own
            patch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        for name, value in (folders | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "made-up", "HF_HUB_OFFLINE": "0"}).items():
            patch.setenv(name, value)
        patch.setattr("magictime_core.weights.hub.sleep", hub.waited.append)
        patch.delenv("MAGICTIME_MODELS", raising=False)
        assert hf_hub_url("a/b", "c").startswith(hub.url), "This huggingface_hub would go past the stand-in."
        yield hub


class Handler(QuietHandler):
    def do_HEAD(self):
        hub = self.server
        if hub.setbacks["HEAD"]:
            return self.answer(*hub.setbacks["HEAD"].pop(0))
        if hub.refusal or self.path not in hub.files:
            return self.answer(hub.refusal or 404, {} if hub.refusal else {"X-Error-Code": "EntryNotFound"})
        content = hub.files[self.path]
        headers = {"X-Linked-Size": len(content), "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"'}
        # Newer clients ask for the facts alone, and get no redirect.
        if hub.storage is hub or "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.answer(200, headers)
        self.answer(302, {**headers, "Location": hub.storage.url + self.path})

    def do_GET(self):
        hub, self.path = self.server, self.path.partition("?")[0]
        if hub.setbacks["GET"]:
            return self.answer(*hub.setbacks["GET"].pop(0))
        if self.path not in hub.files:
            return self.answer(404, {})
        if hub.storage is not hub:
            return self.answer(302, {"Location": hub.storage.url + self.path + "?signature=secret"})
        start = int(self.headers["Range"][len("bytes=") : -1]) if hub.honours_ranges else 0
        hub.transfers.append((self.path, start, self.headers["Authorization"]))
        body = hub.files[self.path][start:]
        sent = (body[::-1] if hub.corrupts else body)[: hub.allowances.pop(0) if hub.allowances else None]
        self.answer(206 if hub.honours_ranges else 200, {"Content-Length": len(body)}, sent)
