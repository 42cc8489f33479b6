"""A model on the Hugging Face Hub, at one commit. huggingface_hub finds the token, and retries."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from tensorsmith.errors import ArgumentError, TensorsmithError
from tensorsmith.extras import require
from tensorsmith.storage.remote.path import Stat, Store
from tensorsmith.storage.remote.web import checked_size, range_header

_URL = re.compile(r"(?:models/)?([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
_CAUSES = {
    "GatedRepoError": "the model is gated. Accept its terms on its page, and log in with `hf auth login` or HF_TOKEN",
    "RepositoryNotFoundError": "there is no such model, or it is private. If so, use `hf auth login` or HF_TOKEN",
    "RevisionNotFoundError": "the model has no such revision",
}


class Hub(Store):
    @classmethod
    def parse(cls, text: str) -> tuple[Hub, str]:
        if not (parts := _URL.fullmatch(text)):
            raise ArgumentError(f"a Hub model is hf://OWNER/MODEL[@REVISION][/FILE], not hf://{text}")
        return cls(parts[1], parts[2] and unquote(parts[2])), (parts[3] or "").strip("/")

    def __init__(self, model: str, revision: str | None) -> None:
        self._hub, self._http = (
            require(f"huggingface_hub{part}", "remote", "reading hf://") for part in ("", ".utils")
        )
        self._model, self._asked = model, f"@{revision}" if revision else ""
        with self._explaining(""):
            info = self._hub.model_info(model, revision=revision, files_metadata=True)
        self._commit: str = info.sha
        self._sizes: dict[str, int | None] = {file.rfilename: file.size for file in info.siblings}

    @contextmanager
    def _explaining(self, key: str) -> Iterator[None]:
        try:
            yield
        except TensorsmithError:
            raise
        except Exception as error:  # the library's text may quote a signed URL
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"the Hub answers {status}" if status else f"the request failed ({type(error).__name__})"
            raise self.failure(key, _CAUSES.get(type(error).__name__, cause)) from None

    def url(self, key: str) -> str:
        return f"hf://{self._model}@{self._commit}/{key}"

    def shown(self, key: str) -> str:
        return f"hf://{self._model}{self._asked}/{key}".rstrip("/")

    def stat(self, key: str) -> Stat | None:
        if key not in self._sizes:
            return None
        if (size := self._sizes[key]) is None:  # a mirror may list no sizes
            size = self._sizes[key] = self._request(key, 0, memoryview(bytearray(1)))
        return Stat(size, self._commit)

    def names(self, key: str) -> list[str]:
        prefix = f"{key}/" if key else ""
        return sorted({name.removeprefix(prefix).partition("/")[0] for name in self._sizes if name.startswith(prefix)})

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        if self._request(key, offset, out) != self._sizes[key]:
            raise self.changed(key)

    def _request(self, key: str, offset: int, out: memoryview) -> int:
        """Gives the file's size."""
        url = self._hub.hf_hub_url(self._model, key, revision=self._commit)
        headers = self._http.build_hf_headers() | range_header(offset, len(out))
        timeout = self._hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            self._explaining(key),
            self._http.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply,
        ):
            self._http.hf_raise_for_status(reply)
            size = checked_size(self, key, reply.status_code, reply.headers, offset, len(out))
            out = out[: size - offset]
            for data in reply.iter_bytes():
                out[: len(data)], out = data, out[len(data) :]
        if out:
            raise self.failure(key, "the Hub's reply was cut short")
        return size
