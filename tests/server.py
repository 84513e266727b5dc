"""A loopback file server that can misbehave, and can pose as the Hub."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

MAIN = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlparse(self.path).path)
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        server.requests.append((path, start))
        fault = server.faults[path].pop(0) if server.faults.get(path) else None
        if fault == "no ranges":
            start = 0
        content = server.files.get(path)
        status = fault if isinstance(fault, int) else 404 if content is None else 206 if start else 200
        body = b"<html>Sign in</html>" if fault == "html" else (content or b"")[start:]
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if fault == "html" else "application/octet-stream")
        self.send_header("X-Repo-Commit", path.partition("/resolve/")[2].partition("/")[0])
        self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
        if status == 429 and server.retry_after:
            self.send_header("Retry-After", server.retry_after)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`faults[path]` lists what the next requests meet: a status, "html", "drop" or "no ranges"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.faults, self.requests = {}, {}, []
        self.retry_after = None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_repository(self, repository, revision, files):
        tree, commit = [], revision or MAIN
        for name, content in files.items():
            lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
            tree.append({"type": "file", "path": name, "size": len(content), "oid": "0" * 40, "lfs": lfs})
            self.files[f"/datasets/{repository}/resolve/{commit}/{name}"] = content
        self.files[f"/api/datasets/{repository}/tree/{commit}"] = json.dumps(tree).encode()
        about = f"/api/datasets/{repository}" + (f"/revision/{revision}" if revision else "")
        self.files[about] = json.dumps({"id": repository, "sha": commit}).encode()


@contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
