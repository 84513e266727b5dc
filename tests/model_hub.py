"""A model repository on a loopback server that speaks the Hub's protocol for files."""

import hashlib
import json
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving_a_model(repository, files, monkeypatch, gated=False, converted=None):
    """Within the block the Hub's client talks to this server, and has an empty cache. Yields the requests' paths.

    `converted` are the files of pull request 7.
    """
    from huggingface_hub import constants

    commit, asked = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            content = self.content()
            status, code = (404, "EntryNotFound") if content is None else (200, None)
            if gated:
                status, code = 401, "GatedRepo"
            self.send_response(status)
            self.send_header("Content-Length", str(len(content or b"")))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            return content or b""

        def content(self):
            if self.path.startswith(f"/api/models/{repository}/discussions") and converted:
                request = {
                    "title": "Adding `safetensors` variant of this model",
                    "num": 7,
                    "author": {"name": "SFconvertbot"},
                    "createdAt": "2024-01-01T00:00:00.000Z",
                    "status": "open",
                    "repo": {"name": repository, "type": "model"},
                    "isPullRequest": True,
                }
                return json.dumps({"discussions": [request], "count": 1, "start": 0}).encode()
            if not self.path.startswith(f"/{repository}/"):
                return None
            held = converted if "/refs%2Fpr%2F7/" in self.path else files
            return held.get(self.path.rpartition("/")[2])

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory() as cache,
        monkeypatch.context() as patch,
    ):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", cache)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield asked
        finally:
            server.shutdown()
