"""A loopback HTTP server in place of the Hugging Face Hub, with switchable faults."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from crimedit.models.pretrained import download


@dataclass
class HubState:
    root: Path  # holds a directory per repository name
    overrides: dict = field(default_factory=dict)  # content by file name
    downloads: list = field(default_factory=list)  # (path, requested start) of each GET
    status: int | None = None  # answer every request with this error
    range_mode: str = "honor"  # or "ignore", "refuse" (416) or "misplace" (206 from byte 0)
    etag: str | None = None  # a mirror's opaque ETag, in place of the hub's SHA-256
    stall_method: str | None = None  # accept requests of this method and never answer
    body_limit: int | None = None  # send only this many bytes of each body, then stall or disconnect
    disconnects: bool = False
    corrupts: bool = False
    is_stalled: threading.Event = field(default_factory=threading.Event)
    is_closing: threading.Event = field(default_factory=threading.Event)


class HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def stall_connection(self):
        self.server.state.is_stalled.set()
        self.server.state.is_closing.wait()

    def do_GET(self):
        state = self.server.state
        if state.stall_method == self.command:
            return self.stall_connection()
        if state.status:
            return self.send_headers(state.status, {"Content-Length": 0})
        path = state.root / self.path.split("/", 2)[2]
        body = state.overrides.get(path.name) or path.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.command == "GET":
            state.downloads.append((self.path, start))
        if start and (state.range_mode == "refuse" or start >= len(body)):
            return self.send_headers(416, {"Content-Length": 0})
        is_partial = start and state.range_mode != "ignore"
        start = start if state.range_mode == "honor" else 0
        checksum = f'"{hashlib.sha256(body).hexdigest()}"'
        headers = {"ETag": state.etag} if state.etag else {"ETag": checksum, "X-Linked-Etag": checksum}
        headers |= {"Content-Length": len(body) - start, "X-Repo-Commit": "0"}
        if is_partial:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        self.send_headers(206 if is_partial else 200, headers)
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write((body[::-1] if state.corrupts else body)[start:][: state.body_limit])
            if state.body_limit is not None and not state.disconnects:
                self.stall_connection()

    do_HEAD = do_GET


@contextmanager
def serve_hub(root, monkeypatch):
    """Direct all downloads to a server for `root`, and yield its state."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.state = HubState(root)
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "hf_hub_url", lambda repository, path, revision: f"{url}/{repository}/{path}")
        monkeypatch.setattr(download, "find_cached_file", lambda source: None)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.state
        finally:
            server.state.is_closing.set()
            server.shutdown()
