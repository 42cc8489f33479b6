"""The addresses that a browser shows for the Hub. They lead to pages, and not to the files."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

_SITE = r"https?://(?:www\.)?(?:huggingface\.co|hf\.co)"
_PAGE = (
    r"/(?P<repository>(?:(?:datasets|spaces)/)?[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/(?:blob|tree)/(?P<revision>refs/(?:pr|convert)/[^/?#]+|[^/?#]+)(?P<key>/[^?#]*)?)?/?(?:[?#].*)?"
)


def as_hub_url(address: str) -> str | None:
    """For a repository's page, or that of a file or a folder in it. A mirror's counts if it is HF_ENDPOINT."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    sites = f"{_SITE}|{re.escape(mirror)}" if mirror else _SITE
    page = re.fullmatch(f"(?:{sites}){_PAGE}", address)
    if page is None:
        return None
    revision = f"@{page['revision']}" if page["revision"] else ""
    return f"hf://{page['repository']}{revision}{unquote(page['key'] or '')}"
