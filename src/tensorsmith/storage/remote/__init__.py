"""Files on web servers, on the Hugging Face Hub and in object stores."""

from tensorsmith.extras import require
from tensorsmith.storage.remote.path import RemotePath


def parse_url(url: str) -> RemotePath:
    """Each call has a store of its own, so that one job never sees what another one cached."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme in ("hf", "http", "https"):
        require("urllib3", "remote", f"reading {scheme}://")
        from tensorsmith.storage.remote.hub import Hub
        from tensorsmith.storage.remote.web import Web

        return (Hub if scheme == "hf" else Web).parse(url)
    from tensorsmith.storage.remote.objects import ObjectStore
    from tensorsmith.storage.remote.s3 import S3

    store = S3(scheme) if scheme in ("s3", "s3a") else ObjectStore(scheme)
    return RemotePath(store, rest.strip("/"))
