"""A file that is read by ranges over HTTP."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

import urllib3
from urllib3 import BaseHTTPResponse as Reply

from tensorsmith.storage.remote.client import (
    PIECE_BYTES,
    TRANSIENT_STATUSES,
    Client,
    RequestError,
    TransientError,
    require_success,
)
from tensorsmith.storage.remote.store import Stat

_RENEWING_ATTEMPT = 4  # by then the link's own server may be down, and a new link may lead to another
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class WebPageError(RequestError):
    """What many servers give for a name that they don't have."""


class FolderError(RequestError):
    """The server redirects the name to a folder's."""


class ChangedError(RequestError):
    pass


class Resource:
    """Its redirects are followed once, and again when the link that they gave expires."""

    def __init__(self, client: Client, url: str) -> None:
        self._client = client
        self._url = url
        self._link = url
        self._redirects = 0  # from the URL to the link
        self._renewing = threading.Lock()

    def stat(self) -> Stat:
        """By a range of one byte rather than by HEAD, which a signed URL doesn't allow."""
        return self._read_retrying(0, memoryview(bytearray(1)), lambda _: True)[0]

    def read(self, offset: int, out: memoryview, is_expected: Callable[[Stat], bool]) -> None:
        """A short or broken reply is continued from where it ended, and any progress earns new retries."""
        while out:
            _, count = self._read_retrying(offset, out, is_expected)
            offset, out = offset + count, out[count:]

    def _read_retrying(self, offset: int, out: memoryview, is_expected: Callable[[Stat], bool]) -> tuple[Stat, int]:
        first_link, attempts = self._link, itertools.count()

        def attempt() -> tuple[Stat, int]:
            if next(attempts) >= _RENEWING_ATTEMPT:
                self._renew(first_link)
            return self._read_some(offset, out, is_expected)

        return self._client.retrying(attempt)

    def _renew(self, stale: str) -> None:
        with self._renewing:
            if self._link is stale:  # or another thread has renewed it
                self._link = self._client.resolve(self._url, self._redirects)

    def _links(self) -> Iterator[str]:
        """To try in turn. The last resort is for a server whose links work only once."""
        known = self._link
        yield known
        self._renew(known)
        yield self._link
        yield self._url

    def _read_some(self, offset: int, out: memoryview, is_expected: Callable[[Stat], bool]) -> tuple[Stat, int]:
        """Gives the count of bytes that arrived, which is 0 only for an empty file."""
        headers = {"Range": f"bytes={offset}-{offset + len(out) - 1}", "Accept-Encoding": "identity"}
        for link in self._links():
            with self._client.get(link, headers) as (reply, url, redirects):
                if link != self._url and _is_refusal(reply):
                    continue
                if urlsplit(url).path.endswith("/") and reply.status != 206:
                    raise FolderError("this is a folder")
                stat, length = _described(reply, offset, len(out))
                if not is_expected(stat):
                    raise ChangedError("the file has changed")
                if link == self._url:
                    self._link, self._redirects = url, redirects
                count = _receive(reply, out[:length])
                if offset == 0 and count and out[0] == ord("<"):
                    _refuse_web_page(reply)
                return stat, count
        raise AssertionError("the last link is the URL itself")


def _is_refusal(reply: Reply) -> bool:
    """Stores differ on the status of an expired link: 400, 401, 403, 404 and 410 all occur."""
    return 400 <= reply.status < 500 and reply.status not in (*TRANSIENT_STATUSES, 416)


def _refuse_web_page(reply: Reply) -> None:
    if reply.headers.get("Content-Type", "").startswith("text/html"):
        raise WebPageError("this is an HTML web page. Use the link that downloads the file itself")


def _described(reply: Reply, offset: int, size: int) -> tuple[Stat, int]:
    """The file, and how many bytes the reply has from `offset`. That may be fewer than were asked for."""
    if reply.status == 416:
        return Stat(0, ""), 0
    require_success(reply)
    version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
    if reply.status != 206:
        _refuse_web_page(reply)
        if offset or reply.length_remaining is None or reply.length_remaining > size:
            raise RequestError("the server ignores range requests. Download the file instead")
        return Stat(reply.length_remaining, version), reply.length_remaining
    if given := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "")):
        first, last, total = map(int, given.groups())
        length = last + 1 - first
        if first == offset and 0 < length <= size and last < total and reply.length_remaining in (None, length):
            return Stat(total, version), length
    raise RequestError("the server sent another range than was asked for")


def _receive(reply: Reply, out: memoryview) -> int:
    count = 0
    with suppress(urllib3.exceptions.HTTPError):
        while count < len(out) and (piece := reply.read1(min(PIECE_BYTES, len(out) - count))):
            out[count : count + len(piece)] = piece
            count += len(piece)
    if out and not count:
        raise TransientError("the server's reply was cut short")
    return count
