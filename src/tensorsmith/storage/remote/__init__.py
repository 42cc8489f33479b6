"""Files on web servers, on the Hugging Face Hub and in object stores."""

from urllib.parse import urlsplit

from tensorsmith.errors import ArgumentError
from tensorsmith.storage.places import without_secrets
from tensorsmith.storage.remote.path import RemotePath


def parse_url(url: str) -> RemotePath:
    """Each call has a store of its own, so that one job never sees what another one cached."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() == "hf":
        from tensorsmith.storage.remote.hub import Hub

        return RemotePath(*Hub.parse(rest))
    if scheme.lower() in ("http", "https"):
        from tensorsmith.storage.remote.web import Web

        try:
            parts = urlsplit(url)
        except ValueError:
            raise ArgumentError(f"{without_secrets(url)} is not a valid URL") from None
        return RemotePath(Web(parts), parts.path.strip("/"))
    from tensorsmith.storage.remote.objects import ObjectStore

    return RemotePath(ObjectStore(scheme.lower()), rest.strip("/"))
