"""A mock of the Hugging Face Hub on loopback."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

TOKEN = "the-mocks-own"


class Hub(ThreadingHTTPServer):
    """Serves `content` as one file, at any revision, to a user who is logged in."""

    def __init__(self, file: str, content: bytes) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.file, self.content = file, content
        self.requests: list[tuple[str, str]] = []

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def name(self, revision: str = "main", file: str = "", pin: str = "") -> str:
        return f"hf://owner/repo@{revision}/{file or self.file}#sha256={pin or self.digest}"


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_HEAD(self) -> bool:
        hub = self.server
        is_found = self.path.startswith("/owner/repo/resolve/") and self.path.endswith(hub.file)
        is_found &= self.headers["Authorization"] == f"Bearer {TOKEN}"
        if is_found:
            hub.requests.append((self.command, self.path))
        self.send_response(200 if is_found else 404)
        self.send_header("X-Repo-Commit", hub.digest[:40])
        if is_found:
            self.send_header("ETag", f'"{hub.digest}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(hub.content) * is_found))
        self.end_headers()
        return is_found

    def do_GET(self) -> None:
        if self.do_HEAD():
            self.wfile.write(self.server.content)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(file: str, content: bytes, home: Path) -> Iterator[Hub]:
    """Points `huggingface_hub` at a mock, with its cache in `home`."""
    with Hub(file, content) as server, pytest.MonkeyPatch.context() as monkeypatch:
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
