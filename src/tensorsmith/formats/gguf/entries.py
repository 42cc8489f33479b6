"""Giving a metadata entry its GGUF type, and converting text or a Python value to that type.

A type is written as `uint32`, as `uint32[]` for an array, or as `uint32 or int32[]` where both are allowed.
"""

from __future__ import annotations

import json
import re
import struct
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from tensorsmith.core.metadata import as_text, plain
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.keys import ARCHITECTURE, NO_ARCHITECTURE, known_type
from tensorsmith.formats.gguf.values import KINDS, STRING, Value

_ALIASES = {
    "u8": "uint8", "i8": "int8", "u16": "uint16", "i16": "int16", "u32": "uint32", "i32": "int32", "u64": "uint64",
    "i64": "int64", "f32": "float32", "fp32": "float32", "f64": "float64", "fp64": "float64", "str": "string",
}  # fmt: skip
# As in llama.cpp's --override-kv, these leave the width to the key.
_ANY_WIDTH = {"int": "int32", "float": "float32"}
# Any other ending belongs to the key, as in `dc:title`.
_MISSPELT_TYPE = re.compile(r":\s*([a-z]+(8|16|32|64|128)|u?int|integer|double|boolean|array|list|.*\[\d*\])$", re.I)
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER_RANGES = {
    "uint32": range(2**32),
    "int32": range(-(2**31), 2**31),
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
}


class Entry(NamedTuple):
    """An entry that the user gives."""

    key: str
    value: object
    stated: str | None  # the TYPE of KEY:TYPE
    old: str | None  # the value that it replaces

    @classmethod
    def parse(cls, text: str, value: object, existing: Mapping[str, str]) -> Entry:
        """If no type follows the last colon, the colon belongs to the key."""
        key, _, suffix = text.rpartition(":")
        name, brackets, rest = suffix.strip().lower().partition("[]")
        name = _ALIASES.get(name, name)
        is_type = not rest and (name in KINDS or name in _ANY_WIDTH)
        if key and is_type and text not in existing:
            return cls(key, value, name + brackets, existing.get(key))
        return cls(text, value, None, existing.get(text))

    def as_value(self, architecture: str) -> Value:
        is_new = self.old is None and not isinstance(self.value, Value)
        if is_new and self.stated is None and _MISSPELT_TYPE.search(self.key):
            raise ArgumentError(
                f"{self.key.rpartition(':')[2]!r} is not a type. The types are {', '.join(KINDS)}, with [] for an "
                f"array. If the colon belongs to the key, state a type after it, as in '{self.key}:string'."
            )
        if architecture == NO_ARCHITECTURE:
            architecture = self.key.partition(".")[0]
        value = typed(self.key, self.value, architecture, self.stated, self.old)
        known = known_type(self.key, architecture)
        if not (known and self.stated):
            return value
        known_elements = known.replace("[]", "").split(" or ")
        if str(value.type_name).removesuffix("[]") not in known_elements:
            message = f"llama.cpp reads {self.key!r} as {known}, and may refuse {value.type_name}. Leave out the type."
            warnings.warn(message, stacklevel=1)
        return value

    def as_text(self) -> str:
        """For a format without types, where a stated one only checks the value."""
        if self.stated is not None:
            typed(self.key, self.value, NO_ARCHITECTURE, self.stated)
        return self.value if isinstance(self.value, Value) else as_text(self.value)


def architecture_of(entries: Iterable[Entry], existing: Mapping[str, str]) -> str:
    given = {entry.key: entry.value for entry in entries}
    return str(given.get(ARCHITECTURE, existing.get(ARCHITECTURE, NO_ARCHITECTURE)))


def typed(key: str, value: object, architecture: str, stated: str | None = None, old: str | None = None) -> Value:
    """The type is the stated one, or llama.cpp's for the key, or that of the `old` entry, or the value's own."""
    if isinstance(value, Value) and value.kind != STRING:
        if stated is None:
            return value
        value = value.load()
    usual = known_type(key, architecture) or (old.type_name if isinstance(old, Value) else None)
    type_name = _resolved(stated, usual) if stated else usual or _own_type(value)
    try:
        return Value.of(*_converted(value, type_name))
    except ArgumentError:
        raise
    except (ValueError, ArithmeticError, struct.error):
        reason = ", the entry's type, and that type must stay unless you state another" if usual and not stated else ""
        raise ArgumentError(f"{as_text(value)!r:.80} doesn't fit {type_name}{reason}") from None


def _resolved(stated: str, usual: str | None) -> str:
    name = stated.removesuffix("[]")
    if name in _ANY_WIDTH and usual and (name in usual or "float" in usual):
        return usual
    name = _ANY_WIDTH.get(name, name)
    if stated.endswith("[]"):
        return f"{name}[]"
    return name if name == "string" else f"{name} or {name}[]"


def _own_type(value: object) -> str:
    """Mappings, and nested or mixed lists, are JSON text: llama.cpp refuses a file that has an array of arrays."""
    content = plain(value)
    elements = content if isinstance(content, list) else [content]
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if any(isinstance(each, list) for each in elements):
        return "string"
    element = name if name in KINDS else _common_type(elements)
    if element is None:
        return "string"
    return f"{element}[]" if isinstance(content, list) else element


def _common_type(elements: list[Any]) -> str | None:
    """The 32-bit types that llama.cpp uses, unless a number needs more."""
    if all(isinstance(each, str) for each in elements):
        return "string"
    if all(isinstance(each, bool) for each in elements):
        return "bool"
    if any(isinstance(each, bool) or not isinstance(each, int | float) for each in elements):
        return None
    if all(isinstance(each, int) for each in elements):
        ends = int(min(elements)), int(max(elements))
        return next((name for name, span in _INTEGER_RANGES.items() if all(end in span for end in ends)), "int64")
    return "float32" if all(map(_survives_float32, elements)) else "float64"


def _survives_float32(number: float) -> bool:
    """Whether float32 holds it exactly, or to every digit that it is written with."""
    try:
        (narrow,) = struct.unpack("<f", struct.pack("<f", number))
    except (OverflowError, struct.error):
        return False
    return str(float(number)) in (str(narrow), str(float(f"{narrow:.7g}")))


def _converted(value: object, type_name: str) -> tuple[str, Any]:
    """The type of a scalar or of an array's elements, and the content in that type."""
    choices = type_name.split(" or ")
    scalar, element = choices[0], choices[-1].removesuffix("[]")
    if type_name == "string":
        return scalar, as_text(value)
    content = plain(value)
    is_list = isinstance(content, list) or (isinstance(content, str) and content.lstrip().startswith("["))
    if scalar.endswith("[]") or (is_list and len(choices) > 1):
        return element, [_scalar(each, element) for each in _elements(content, element)]
    return scalar, _scalar(content, scalar)


def _elements(content: Any, type_name: str) -> list[Any]:
    """Text is a JSON list, or values between commas."""
    if not isinstance(content, str):
        return content if isinstance(content, list) else [content]
    text = content.strip()
    if text.startswith("[") and text.endswith("]"):
        if type_name == "string" and '"' in text:
            return list(json.loads(text))
        text = text[1:-1].strip()
    elif text.startswith("["):
        raise ValueError(text)
    return [part.strip().strip("'\"") for part in text.split(",")] if text else []


def _scalar(content: Any, type_name: str) -> str | bool | int | float:
    if isinstance(content, list | dict):
        raise ValueError(content)
    text = str(content)
    if type_name == "string":
        return text
    if type_name == "bool":
        if text.strip().lower() not in _TRUTHS:
            raise ValueError(text)
        return _TRUTHS[text.strip().lower()]
    return _real(text, type_name) if type_name.startswith("float") else _integer(text)


def _integer(text: str) -> int:
    with suppress(ValueError):
        return int(text, 0)
    number = Decimal(text)  # which is exact, for 1e6 or 4096.0
    if abs(number) >= 2**64 or number % 1:
        raise ValueError(text)
    return int(number)


def _real(text: str, type_name: str) -> float:
    number, exact = float(text), Decimal(text)
    stored = struct.unpack("<f", struct.pack("<f", number))[0] if type_name == "float32" else number
    if exact.is_finite() and exact and not 0 < abs(stored) < float("inf"):
        raise ValueError(text)
    return number
