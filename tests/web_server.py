"""A web server on loopback that serves a folder by ranges, counts what it does, and can misbehave.

It also answers the two kinds of request that reading from the Hugging Face Hub needs.
"""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def start(self, status, length, headers=()):
        self.send_response(status)
        for header in (("Content-Length", length), *headers):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        time.sleep(server.delay)
        if hub := re.match(r"/api/models/owner/(\w+)", path):
            return self.describe_model(hub[1])
        file = server.folder / path.removeprefix(f"/owner/model/resolve/{COMMIT}").lstrip("/")
        if server.failures or not file.is_file():
            return self.start(server.failures.pop() if server.failures else 404, 0)
        size, headers = file.stat().st_size, [("ETag", f'"{file.stat().st_mtime_ns}"')]
        first, last = map(int, re.findall(r"\d+", self.headers["Range"])) if server.has_ranges else (0, size - 1)
        length = min(last + 1, size) - first
        headers += [("Content-Range", f"bytes {first}-{first + length - 1}/{size}")] if server.has_ranges else []
        self.start(206 if server.has_ranges else 200, length, headers)
        self.close_connection = server.cuts_short and length > 1
        with file.open("rb") as content, suppress(ConnectionError):
            server.sent.append(length)
            self.connection.sendfile(content, first, length - self.close_connection)
        return None

    def describe_model(self, model):
        if model != "model":
            code = "GatedRepo" if model == "gated" else "RepoNotFound"
            return self.start(403 if model == "gated" else 404, 0, [("X-Error-Code", code)])
        files = [{"rfilename": file.name, "size": file.stat().st_size} for file in self.server.folder.iterdir()]
        body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": files}).encode()
        self.start(200, len(body))
        return self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that has seen enough hangs up."""


@contextmanager
def serving(folder, delay=0):
    with Server(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            folder=folder, delay=delay, requests=[], sent=[], failures=[], has_ranges=True, cuts_short=False
        )
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
