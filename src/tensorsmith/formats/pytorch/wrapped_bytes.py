"""Protocols before 3 have no bytes, so they pickle them as Latin-1 text inside a call."""

from __future__ import annotations

from typing import Any

from tensorsmith.base.units import MIB
from tensorsmith.formats.pytorch.records import Blob, Record
from tensorsmith.storage.decoded import Decoded, Latin1Decoder

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


def _class_name(record: Record) -> str:
    """dill fetches a built-in class with a call."""
    match record.function:
        case Record(name="dill._dill._load_type" | "dill.dill._load_type", arguments=(str(name),)):
            return f"builtins.{name}"
    return record.name


def unwrapped_bytes(value: Any) -> Any:
    """The bytes, or the Latin-1 text, inside the calls that older protocols wrap bytes in."""
    if isinstance(value, Record) and _class_name(value) in ("builtins.bytes", "builtins.bytearray"):
        value = value.arguments[0] if value.arguments else b""
    if isinstance(value, Record) and value.name == "_codecs.encode":  # protocol 2 has no bytes
        value = value.arguments[0]
    return value


def latin1_bytes(text: Blob) -> Blob:
    """The bytes that protocol 2 wrote as text. Their number isn't recorded, so the text is read through once."""
    if text.as_latin1 is None:
        encoded, size = text.storage, 0
        for start in range(0, encoded.size, MIB):
            size += len(encoded.read(start, min(MIB, encoded.size - start)).translate(None, _CONTINUATION_BYTES))
        text.as_latin1 = Blob(Decoded(encoded, size, Latin1Decoder), "bytes")
    return text.as_latin1
