"""Python's values as metadata, which most formats hold as text."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, is_dataclass
from numbers import Number
from typing import Any


def plain(value: Any) -> Any:
    """The value in JSON's types. Any other object, such as a path or a date, becomes its text."""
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
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # an address would differ between runs


def _decoded(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return str(data)


def as_text(value: object) -> str:
    """JSON for a list, an array or a mapping, and what `str` gives for a scalar."""
    content = value if isinstance(value, Number) else plain(value)
    return json.dumps(content, ensure_ascii=False) if isinstance(content, list | dict) else str(content)
