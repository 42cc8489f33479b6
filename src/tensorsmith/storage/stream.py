"""What the storages have in common whose bytes can only be decoded from their start."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorsmith.storage.base import Network, Storage

if TYPE_CHECKING:
    from tensorsmith.storage.read_ahead import ReadAhead

_FETCHED_AHEAD = Network(requests=6, chunk_bytes=0)  # readers only decode, since other threads wait for the network


def fetched_ahead(encoded: Storage) -> ReadAhead | None:
    """For bytes that come straight from a network."""
    if not encoded.network or encoded.sequential:
        return None
    from tensorsmith.storage.read_ahead import ReadAhead

    return ReadAhead(encoded)


class Stream(Storage):
    """What `encoded` decodes to. If that is in a stream itself, the outer one decides the order of reading."""

    def __init__(self, encoded: Storage, size: int) -> None:
        super().__init__(encoded.path, size)
        self._encoded = encoded

    @property
    def inner(self) -> Storage:
        return self._encoded

    @property
    def network(self) -> Network | None:
        return self._encoded.network and _FETCHED_AHEAD

    @property
    def sequential(self) -> Storage:
        return self._encoded.sequential or self

    @property
    def stream_position(self) -> int:
        return self._encoded.stream_position if self._encoded.sequential else 0
