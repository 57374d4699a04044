"""A stand-in for the Hugging Face hub on loopback, which can misbehave as the real one and its network do."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage = self  # the server that sends the bytes
        self.files = {}
        self.transfers = []  # (path, first byte, Authorization header)
        self.refusal = None  # a status to answer everything with
        self.allowances = []  # how many bytes each of the next connections carries before it breaks
        self.honours_ranges, self.corrupts = True, False

    def publish(self, repo, name, content):
        self.files[f"/{repo}/resolve/main/{name}"] = content


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_HEAD(self):
        hub = self.server
        if hub.refusal or self.path not in hub.files:
            return self.answer(hub.refusal or 404, {} if hub.refusal else {"X-Error-Code": "EntryNotFound"})
        content = hub.files[self.path]
        headers = {"X-Linked-Size": len(content), "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if hub.storage is hub:
            return self.answer(200, headers)
        self.answer(302, {**headers, "Location": hub.storage.url + self.path})

    def do_GET(self):
        hub = self.server
        if self.path not in hub.files:
            return self.answer(404, {})
        start = int(self.headers["Range"][len("bytes=") : -1]) if hub.honours_ranges else 0
        hub.transfers.append((self.path, start, self.headers["Authorization"]))
        body = hub.files[self.path][start:]
        self.answer(206 if hub.honours_ranges else 200, {"Content-Length": len(body)})
        with suppress(ConnectionError):
            self.wfile.write(
                (body[::-1] if hub.corrupts else body)[: hub.allowances.pop(0) if hub.allowances else None]
            )

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
