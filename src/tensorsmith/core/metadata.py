"""Python's values as metadata, which most formats hold as text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, is_dataclass
from numbers import Number
from typing import Any

from tensorsmith.errors import ArgumentError


def plain(value: Any) -> Any:
    """The value in JSON's types. An object with a text of its own, such as a path or a date, becomes that text."""
    if hasattr(value, "tolist"):  # an array or a scalar, of any library
        value = value.tolist()
    if is_dataclass(value) and not isinstance(value, type) and type(value).__str__ is object.__str__:
        value = asdict(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return _decoded(value)
    if isinstance(value, Mapping):
        return {as_text(key): plain(each) for key, each in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=json.dumps)
    if isinstance(value, Sequence):
        return [plain(each) for each in value]
    if " at 0x" in str(value):
        raise ArgumentError(f"a {type(value).__name__} has no text but its address. Give text, a number or a list")
    return str(value)


def _decoded(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ArgumentError("its bytes are not UTF-8 text. Give them as a list of numbers") from None


def as_text(value: object) -> str:
    """JSON for a list, an array or a mapping, and what `str` gives for a scalar."""
    content = value if isinstance(value, Number) else plain(value)
    return json.dumps(content, ensure_ascii=False) if isinstance(content, list | dict) else str(content)
