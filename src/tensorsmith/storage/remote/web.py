"""A plain web server. A key is a path with its escapes decoded."""

from __future__ import annotations

import netrc
import os
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from urllib.parse import quote, unquote, urlsplit

from tensorsmith.base.text import without_secrets
from tensorsmith.errors import ArgumentError, StorageError
from tensorsmith.storage.remote.client import Client, RequestError, is_address, sendable
from tensorsmith.storage.remote.connections import basic_credentials
from tensorsmith.storage.remote.path import RemotePath
from tensorsmith.storage.remote.resource import ChangedError, FolderError, Resource, WebPageError
from tensorsmith.storage.remote.store import DeniedError, Stat, Store
from tensorsmith.storage.waiting import in_threads

# A server has no listing that can be trusted, so a folder is asked for the usual names.
_USUAL_NAMES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.safetensors.index.json",
    "adapter_model.safetensors", "adapter_config.json", ".metadata",
    "model_index.json", "scheduler_config.json", "modules.json", "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "spiece.model",
    "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt", "chat_template.json",
)  # fmt: skip
_TIMEOUT = 60  # seconds of silence
_ABSENT = (404, 410)
_DENIED = (401, 403)
_SEGMENT = re.compile(r".*?(?:/|%2[fF]|$)")  # with its separator, which some services escape
_BARE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")


def _decoded(path: str) -> str:
    return unquote(path, errors="surrogateescape")


def _authorization(url: str) -> str | None:
    """From the URL itself, or else from a .netrc file."""
    credentials = basic_credentials(url)
    if credentials is None:
        with suppress(OSError, UnicodeError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(url).hostname or ""):
                credentials = f"{entry[0]}:{entry[2]}"
    return credentials and "Basic " + b64encode(credentials.encode()).decode()


class Web(Store):
    @classmethod
    def parse(cls, url: str) -> tuple[Store, str]:
        if not is_address(url):
            raise ArgumentError(f"{without_secrets(url)} is not a valid URL")
        store = cls(url)
        return store, _decoded(store._path).rstrip("/")

    def __init__(self, url: str) -> None:
        parts, authorization = urlsplit(url), _authorization(url)
        self._site = f"{parts.scheme}://{parts.netloc}"
        self._path = _BARE_PERCENT.sub("%25", sendable(parts.path.removeprefix("/")))
        self._query = f"?{sendable(parts.query)}" if parts.query else ""
        self._client = Client(url, lambda: authorization, _TIMEOUT)
        self._resources: dict[str, Resource] = {}
        self._stats: dict[str, Stat | DeniedError | None] = {}

    def url(self, key: str) -> str:
        """As it was given, as far as the key follows the given path: a signature may cover its spelling."""
        spelled, rest = "", key
        for segment in _SEGMENT.findall(self._path):
            name = _decoded(segment)
            if not (rest == name or (name.endswith("/") and rest.startswith(name))):
                break
            spelled, rest = spelled + segment, rest.removeprefix(name)
        return f"{self._site}/{spelled}{quote(rest, errors='surrogateescape')}{self._query}"

    @contextmanager
    def _explaining(self, key: str) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            raise self.changed(key) from None
        except RequestError as error:
            is_denied = error.status in _DENIED or isinstance(error, WebPageError)
            raise self.failure(key, str(error), DeniedError if is_denied else error.kind) from None

    def _ask(self, key: str) -> Stat | None:
        if not key or _decoded(self._path) == f"{key}/":
            return None
        resource = self._resources.setdefault(key, Resource(self._client, self.url(key)))
        with self._explaining(key):
            try:
                return resource.stat()
            except RequestError as error:
                if error.status in _ABSENT or isinstance(error, FolderError):
                    return None
                raise

    def stat(self, key: str) -> Stat | None:
        if key not in self._stats:
            try:
                self._stats[key] = self._ask(key)
            except DeniedError as error:
                self._stats[key] = error
        if isinstance(stat := self._stats[key], DeniedError):
            raise stat
        return stat

    def names(self, key: str) -> list[str]:
        files = [RemotePath(self, key) / name for name in _USUAL_NAMES]
        return list(compress(_USUAL_NAMES, in_threads(RemotePath.is_file, files, len(files))))

    def absent(self, key: str) -> StorageError:
        """A folder in which every name is refused is more likely closed to us than missing."""
        answers = [self._stats.get((RemotePath(self, key) / name).key) for name in _USUAL_NAMES]
        denials = [answer for answer in answers if isinstance(answer, DeniedError)]
        return denials[0] if len(denials) == len(answers) else super().absent(key)

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        expected = self.stat(key)
        with self._explaining(key):
            self._resources[key].read(offset, out, lambda found: found == expected)
