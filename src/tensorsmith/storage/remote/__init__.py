"""Files on web servers, on the Hugging Face Hub and in object stores."""

from tensorsmith.base.extras import require
from tensorsmith.storage.remote.hub_pages import as_hub_url
from tensorsmith.storage.remote.path import RemotePath


def parse_url(url: str) -> RemotePath:
    url = as_hub_url(url) or url
    scheme = url.partition("://")[0].lower()
    if scheme in ("hf", "http", "https"):
        require("urllib3", "remote", f"reading {scheme}://")
        from tensorsmith.storage.remote.hub import Hub
        from tensorsmith.storage.remote.web import Web

        return RemotePath.parse(Hub if scheme == "hf" else Web, url)
    from tensorsmith.storage.remote.objects import ObjectStore
    from tensorsmith.storage.remote.s3 import S3

    return RemotePath.parse(S3 if scheme in ("s3", "s3a") else ObjectStore, url)
