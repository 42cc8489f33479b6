"""A position in a pickle's file. It reads a window at a time and never goes back, as the file may be compressed."""

from __future__ import annotations

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.storage.base import Storage

_WINDOW_BYTES = 256 * KIB
# At the start, since a legacy file is a row of mostly tiny pickles, and after a large array, since another may follow.
_SMALL_WINDOW_BYTES = 8 * KIB


class Cursor:
    """`at` counts from the window's start, and may lie past its end. What is taken is charged to `header_bytes`."""

    __slots__ = ("_paid_up_to", "_window_start", "at", "header_bytes", "storage", "window")

    def __init__(self, storage: Storage, offset: int, header_bytes: limits.Budget) -> None:
        self.storage = storage
        self.window, self.at = b"", 0
        self._window_start = self._paid_up_to = offset
        self.header_bytes = header_bytes

    @property
    def position(self) -> int:
        return self._window_start + self.at

    def pay(self) -> None:
        self.header_bytes.spend(self.position - self._paid_up_to)
        self._paid_up_to = self.position

    def _slide(self) -> None:
        """Start the window at the current position."""
        self.pay()
        kept = self.window[self.at :]
        start = self.position + len(kept)
        self.storage.require(start, 1)
        is_dense = self.window and self.at < len(self.window) + _WINDOW_BYTES
        size = min(_WINDOW_BYTES if is_dense else _SMALL_WINDOW_BYTES, self.storage.size - start)
        self.window, self._window_start, self.at = kept + self.storage.read(start, size), self.position, 0

    def take(self, size: int) -> bytes:
        """No more than a small window."""
        if self.at + size > len(self.window):
            self.storage.require(self.position, size)
            self._slide()
        self.at += size
        return self.window[self.at - size : self.at]

    def integer(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def line(self) -> bytes:
        pieces = []
        while (end := self.window.find(b"\n", self.at)) < 0:
            pieces.append(self.window[self.at :])
            self.at = max(self.at, len(self.window))
            self._slide()
        pieces.append(self.window[self.at : end])
        self.at = end + 1
        return b"".join(pieces)

    def pass_over(self, size: int) -> Storage:
        """Bytes that stay in the file, and so cost nothing."""
        data = self.storage.window(self.position, size)
        self.at += size
        self._paid_up_to += size
        return data
