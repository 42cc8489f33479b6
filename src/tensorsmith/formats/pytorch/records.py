"""What stands in for the names, calls and long values of a pickle. None of it does anything."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.storage.base import Storage


class Global(str):
    """The dotted name of a class or function."""

    __slots__ = ()


class Record:
    """An object that was never built: a call, then what was appended to its result or set on it."""

    __slots__ = ("arguments", "entries", "function", "items", "keywords", "state")

    def __init__(self, function: Any, arguments: tuple[Any, ...], keywords: Any = None) -> None:
        self.function = function
        self.arguments = arguments
        self.keywords = keywords
        self.state: Any = None
        self.items: list[Any] | None = None
        self.entries: dict[Any, Any] | None = None

    @property
    def name(self) -> str:
        """Of what was called, or "" if that was itself the result of a call."""
        return self.function if isinstance(self.function, Global) else ""


class Annotated(NamedTuple):
    """A tensor with Python attributes. `tensor` is None for a subclass whose data is all in them."""

    tensor: Any
    state: Any


class Members(list[Any]):
    """Those of a set, which may have no hash."""

    __slots__ = ()


class FrozenMembers(Members):
    __slots__ = ()


class Blob:
    """A long value left in the file. `kind` is "bytes", "text" (UTF-8) or "str" (Python 2's, either one)."""

    __slots__ = ("as_latin1", "kind", "storage")

    def __init__(self, storage: Storage, kind: str) -> None:
        self.storage = storage
        self.kind = kind
        self.as_latin1: Blob | None = None  # the bytes that text stands for, once they have been counted

    def load(self) -> bytes | str:
        limits.HEADER_BYTES.check(self.storage.size, self.storage.path)
        return decode_value(self.storage.read(0, self.storage.size), self.kind)


def decode_value(data: bytes, kind: str) -> bytes | str:
    if kind == "bytes":
        return data
    if kind == "text":
        return data.decode("utf-8", "surrogatepass")
    text = OldString(data.decode("utf-8", "backslashreplace"))
    text.raw = data
    return text


class OldString(str):
    """A Python 2 string, which may be text or raw data. Only its use tells."""

    raw: bytes
