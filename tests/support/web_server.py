"""A web server on loopback that serves a folder by ranges, counts what it does, and can misbehave.

It also answers as the Hugging Face Hub does, and then sends its files' readers to another server by signed links.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

COMMIT = "c" * 40
_RESOLVE = re.compile(rf"/(?:datasets/)?owner/model/resolve/{COMMIT}(/.*)")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def start(self, status, length=0, headers=()):
        self.send_response(status)
        for header in (("Content-Length", length), *dict(headers).items()):
            self.send_header(*header)
        self.end_headers()
        return True

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        server.seen.append((self.path, self.headers, self.client_address))
        time.sleep(server.delay)
        if server.intercept(self):
            return
        if server.failures:
            self.start(server.failures.pop())
        elif hub := re.match(r"/api/(?:model|dataset)s/owner/(\w+)", path):
            self.describe_model(hub[1])
        elif resolved := _RESOLVE.fullmatch(path):
            self.resolve(resolved[1])
        else:
            self.send_range(path)

    def send_range(self, path, longest=2**62, sent=lambda length: length):
        """`longest` shortens the reply as HTTP allows. `sent` gives how much of it goes out before hanging up."""
        server, file = self.server, self.server.folder / path.lstrip("/")
        if not file.is_file():
            return self.start(server.status_of_absence)
        size, headers = file.stat().st_size, {"ETag": f'"{file.stat().st_mtime_ns}"'}
        is_ranged = server.has_ranges and "Range" in self.headers
        first, last = map(int, re.findall(r"\d+", self.headers["Range"])) if is_ranged else (0, size - 1)
        if is_ranged and first >= size:
            return self.start(416)
        length = min(min(last + 1, size) - first, longest)
        if is_ranged:
            headers["Content-Range"] = f"bytes {first}-{first + length - 1}/{size}"
        self.start(206 if is_ranged else 200, length, headers)
        count = sent(length)
        self.close_connection = count < length
        server.sent.append(count)
        if count:
            with file.open("rb") as content, suppress(ConnectionError):
                self.connection.sendfile(content, first, count)
        return True

    def resolve(self, path):
        """A link is signed for the range that was asked for, if there was one."""
        cdn = self.server.cdn
        if cdn is None:
            return self.send_range(path)
        link = f"{quote(path)}?name=%27a%2Fb%27&Signature=x%3d{len(cdn.links)}=="
        cdn.links[link] = self.headers["Range"] if cdn.signs_ranges else None
        return self.start(302, 0, {"Location": cdn.url + link})

    def describe_model(self, model):
        if model != "model":
            code = "GatedRepo" if model == "gated" else "RepoNotFound"
            return self.start(403 if model == "gated" else 404, 0, {"X-Error-Code": code})
        files = [
            {"rfilename": file.name, "size": file.stat().st_size, "lfs": {"sha256": sha256_of(file)}}
            for file in self.server.folder.iterdir()
        ]
        body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": files}).encode()
        self.start(200, len(body))
        return self.wfile.write(body)


def sha256_of(file):
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, delay, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.delay = folder, delay
        self.requests = []  # their decoded paths
        self.seen = []  # for each, its target as it was sent, its headers and its client's address
        self.sent = []  # the bytes of each range
        self.failures = []  # the statuses of the next replies
        self.has_ranges = True
        self.status_of_absence = 404
        self.intercept = lambda handler: False  # true if it has answered
        self.cdn = None

    def handle_error(self, *_):
        """A client that has seen enough hangs up."""


@contextmanager
def serving(folder, delay=0, port=0, tls=None):
    with Server(folder, delay, port) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serving_as_hub(folder):
    """Its `cdn` refuses a link unless that is spelled as it was given out, and is still in `links`."""

    def refuse_unsigned(handler):
        is_signed = cdn.links.get(handler.path, "expired") in (None, handler.headers["Range"])
        return not is_signed and handler.start(403)

    with serving(folder) as hub, serving(folder) as cdn:
        hub.cdn, cdn.links, cdn.signs_ranges, cdn.intercept = cdn, {}, False, refuse_unsigned
        yield hub
