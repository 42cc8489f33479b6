"""A repository on the Hugging Face Hub, at one commit. huggingface_hub gives the settings and the token."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tensorsmith.base.extras import require
from tensorsmith.errors import ArgumentError, StorageError
from tensorsmith.storage.base import File
from tensorsmith.storage.local import LocalFile
from tensorsmith.storage.remote.client import Client, RequestError, TransientError, is_address
from tensorsmith.storage.remote.resource import ChangedError, Resource
from tensorsmith.storage.remote.store import Stat, Store

_URL = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<key>.*))?"
)
_HASH = re.compile(r"[0-9a-f]{40,64}")
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"
_CAUSES = {  # by X-Error-Code
    "GatedRepo": f"the {{kind}} is gated. Accept its terms on its page, and {_LOG_IN}",
    "RepoNotFound": f"there is no such {{kind}}, or it is private. If so, {_LOG_IN}",
    "RevisionNotFound": "the {kind} has no such revision",
}


class _Entry(NamedTuple):
    size: int | None  # a mirror may list none
    blob: str = ""  # the hash under which the cache keeps its content, for any commit


def _entry(listed: dict[str, Any]) -> _Entry:
    blob = (listed.get("lfs") or {}).get("sha256") or listed.get("blobId") or ""
    return _Entry(listed.get("size"), blob if _HASH.fullmatch(blob) else "")


class Hub(Store):
    @classmethod
    def parse(cls, url: str) -> tuple[Store, str]:
        if not (parts := _URL.fullmatch(url.partition("://")[2])):
            raise ArgumentError(f"a Hub model is hf://[datasets/]OWNER/NAME[@REVISION][/FILE], not {url}")
        store = cls(parts["kind"] or "model", parts["name"], parts["revision"] and unquote(parts["revision"]))
        return store, (parts["key"] or "").strip("/")

    def __init__(self, kind: str, name: str, revision: str | None) -> None:
        self._settings = settings = require("huggingface_hub.constants", "remote", "reading hf://")
        if not is_address(settings.ENDPOINT):
            raise ArgumentError("HF_ENDPOINT must be a web address, such as https://huggingface.co")
        self._kind, self._name, self._revision = kind, name, revision
        self._repository = name if kind == "model" else f"{kind}s/{name}"
        self._cache = Path(settings.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}")
        self._client = Client(settings.ENDPOINT, self._authorization, settings.HF_HUB_DOWNLOAD_TIMEOUT)
        self._resources: dict[str, Resource] = {}
        self._commit, self._entries = self._list_cache() if settings.HF_HUB_OFFLINE else self._list()

    def _authorization(self) -> str | None:
        """Asked anew for each request to the Hub itself, as a token may be renewed during a long job."""
        if self._settings.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            return None
        token = require("huggingface_hub", "remote", "reading hf://").get_token()
        return f"Bearer {token}" if token else None

    def _list(self) -> tuple[str, dict[str, _Entry]]:
        revision = f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
        url = f"{self._settings.ENDPOINT}/api/{self._kind}s/{quote(self._name)}{revision}?blobs=true"
        with self._explaining("", offer_cache=True):
            content = self._client.load(url)
        try:
            listing = json.loads(content)
            if _HASH.fullmatch(listing["sha"]):
                return listing["sha"], {file["rfilename"]: _entry(file) for file in listing["siblings"]}
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise self.failure("", "the reply is no list of files. Check HF_ENDPOINT, and any proxy")

    def _cached_snapshot(self) -> Path | None:
        revision = self._revision or "main"
        reference = self._cache / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = self._cache / "snapshots" / commit
        return snapshot if _HASH.fullmatch(commit) and snapshot.is_dir() else None

    def _list_cache(self) -> tuple[str, dict[str, _Entry]]:
        if (snapshot := self._cached_snapshot()) is None:
            raise self.failure("", f"HF_HUB_OFFLINE is set, and the cache in {self._cache.parent} doesn't have it")
        files = filter(Path.is_file, snapshot.rglob("*"))
        return snapshot.name, {file.relative_to(snapshot).as_posix(): _Entry(file.stat().st_size) for file in files}

    def _cached(self, key: str) -> Path | None:
        size, blob = self._entries[key]
        paths = [self._cache / "blobs" / blob]
        if not PureWindowsPath(key).anchor and ".." not in PureWindowsPath(key).parts:  # the server chose the name
            paths.append(self._cache / "snapshots" / self._commit / key)
        return next((path for path in paths if path.is_file() and size in (None, path.stat().st_size)), None)

    @contextmanager
    def _explaining(self, key: str, *, offer_cache: bool = False) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            raise self.changed(key) from None
        except RequestError as error:
            # To someone who isn't logged in, the Hub doesn't say whether a repository exists.
            code = error.headers.get("X-Error-Code", "RepoNotFound" if error.status == 401 else "")
            cause = _CAUSES[code].format(kind=self._kind) if code in _CAUSES else str(error)
            if offer_cache and isinstance(error, TransientError) and self._cached_snapshot():
                cause += ". To read what the local cache has of it, set HF_HUB_OFFLINE=1"
            raise self.failure(key, cause, error.kind) from None

    def url(self, key: str) -> str:
        return f"hf://{self._repository}@{self._commit}/{key}"

    def shown(self, key: str) -> str:
        revision = f"@{self._revision}" if self._revision else ""
        return f"hf://{self._repository}{revision}/{key}".rstrip("/")

    def absent(self, key: str) -> StorageError:
        if self._settings.HF_HUB_OFFLINE:
            return self.failure(key, "HF_HUB_OFFLINE is set, and the cache has no such file or folder")
        return super().absent(key)

    def _resource(self, key: str) -> Resource:
        url = f"{self._settings.ENDPOINT}/{quote(self._repository)}/resolve/{self._commit}/{quote(key)}"
        return self._resources.setdefault(key, Resource(self._client, url))

    def stat(self, key: str) -> Stat | None:
        if key not in self._entries:
            return None
        if (size := self._entries[key].size) is None:
            with self._explaining(key):
                path = self._cached(key)
                size = path.stat().st_size if path else self._resource(key).stat().size
            self._entries[key] = self._entries[key]._replace(size=size)
        return Stat(size, self._commit)

    def names(self, key: str) -> list[str]:
        prefix = f"{key}/" if key else ""
        inside = (name.removeprefix(prefix) for name in self._entries if name.startswith(prefix))
        return sorted({name.partition("/")[0] for name in inside})

    def local_copy(self, key: str) -> File | None:
        if (path := self._cached(key)) is None:
            return None
        file = LocalFile(path)
        file.path, file.version = self.shown(key), self._commit  # as for a worker or a rerun that has no cache
        return file

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        """The commit fixes the content, while the ETag may differ between the Hub's servers."""
        with self._explaining(key):
            self._resource(key).read(offset, out, lambda found: found.size == self._entries[key].size)
