"""A plain web server, through fsspec's HTTP session.

fsspec's own read takes whatever body arrives, so with a server that ignores ranges it would load the
whole file. We look at the reply's headers first.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import SplitResult, quote, unquote

from tensorsmith.extras import require
from tensorsmith.storage.remote.path import Stat, Store

# A server has no listing that can be trusted, so a folder is asked for the usual names.
_MODEL_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt",
)  # fmt: skip
_PAUSES = (0.1, 0.5, 2.0)  # seconds before each retry; fsspec has none for HTTP
_PATIENCE = 60  # seconds of silence
_ABSENT = (404, 410)


class _TransientError(Exception):
    pass


def range_header(offset: int, size: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}


def checked_size(store: Store, key: str, status: int, headers: Mapping[str, str], offset: int, size: int) -> int:
    """The file's size, if a successful reply is for the range that was asked for."""
    if status == 200 and offset == 0 and int(headers.get("Content-Length", size + 1)) <= size:
        return int(headers["Content-Length"])
    if status != 206:
        raise store.failure(key, "the server ignores range requests. Download the file instead")
    given = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("Content-Range", ""))
    if not given or (int(given[1]), int(given[2]) + 1) != (offset, min(offset + size, int(given[3]))):
        raise store.failure(key, "the server sent another range than was asked for")
    return int(given[3])


class Web(Store):
    def __init__(self, url: SplitResult) -> None:
        self._url = url
        self._aiohttp, fsspec = (require(name, "remote", "reading a URL") for name in ("aiohttp", "fsspec"))
        timeout = self._aiohttp.ClientTimeout(total=None, sock_connect=_PATIENCE, sock_read=_PATIENCE)
        self._files = fsspec.filesystem("http", client_kwargs={"trust_env": True, "timeout": timeout})
        self._sync = require("fsspec.asyn", "remote", "reading a URL").sync
        self._stats: dict[str, Stat | None] = {}

    def url(self, key: str) -> str:
        return self._url._replace(path=f"/{quote(unquote(key))}", fragment="").geturl()

    def stat(self, key: str) -> Stat | None:
        """A range of one byte rather than HEAD, which a signed URL doesn't allow."""
        if key not in self._stats:
            is_folder = not key or self._url.path == f"/{key}/"
            self._stats[key] = None if is_folder else self._request(key, 0, memoryview(bytearray(1)))
        return self._stats[key]

    def names(self, key: str) -> list[str]:
        with ThreadPoolExecutor(len(_MODEL_FILES)) as pool:
            stats = pool.map(self.stat, (f"{key}/{name}".lstrip("/") for name in _MODEL_FILES))
        return [name for name, stat in zip(_MODEL_FILES, stats, strict=True) if stat]

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        if self._request(key, offset, out) != self.stat(key):
            raise self.changed(key)

    def _request(self, key: str, offset: int, out: memoryview) -> Stat | None:
        for pause in (*_PAUSES, 0):
            try:
                stat: Stat | None = self._sync(self._files.loop, self._get, key, offset, out)
                return stat
            except (_TransientError, self._aiohttp.ClientError, TimeoutError, ValueError) as error:
                # The library's own text may quote the URL.
                cause = (
                    str(error) if isinstance(error, _TransientError) else f"the request failed ({type(error).__name__})"
                )
                time.sleep(pause)
        raise self.failure(key, cause)

    async def _get(self, key: str, offset: int, out: memoryview) -> Stat | None:
        session = await self._files.set_session()
        url: Any = require("yarl", "remote", "reading a URL").URL(self.url(key), encoded=True)
        async with session.get(url, headers=range_header(offset, len(out))) as reply:
            status, headers = reply.status, reply.headers
            if status in _ABSENT or reply.url.path.endswith("/"):
                return None
            if status == 416:
                return Stat(0, "")
            if status == 429 or status >= 500:
                raise _TransientError(f"the server answers {status} {reply.reason}")
            if status >= 400:
                raise self.failure(key, f"the server answers {status} {reply.reason}")
            if status == 200 and reply.content_type == "text/html":
                raise self.failure(key, "this is an HTML web page. Use the link that downloads the file itself")
            size = checked_size(self, key, status, headers, offset, len(out))
            left = out[: size - offset]
            try:
                async for data in reply.content.iter_any():
                    if len(data) > len(left):
                        raise self.failure(key, "the server sent more than was asked for")
                    left[: len(data)], left = data, left[len(data) :]
            except self._aiohttp.ClientPayloadError:
                pass  # reported next
            if left:
                raise _TransientError("the server's reply was cut short")
            return Stat(size, headers.get("ETag") or headers.get("Last-Modified", ""))
