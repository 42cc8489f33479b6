"""The plain values of an object graph, as text. What is too large is left out, and reported."""

from __future__ import annotations

import json
from typing import Any

from tensorsmith.base.units import MIB
from tensorsmith.errors import some_of
from tensorsmith.formats.pytorch.records import Blob, FrozenMembers, Members

PLAIN = (str, int, float, bool, type(None))
_LONGEST_SPELLED_OUT_LIST = 64  # a longer list of plain values is one JSON value
_LARGEST_VALUE = 1 * MIB
_KEPT_BYTES = 16 * MIB  # in all; a safetensors header has room for 100 MB
_MADE_BYTES = 4 * _KEPT_BYTES  # kept or not, since one long value can be shared any number of times


class Metadata:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.too_large: list[str] = []
        self._clashing: list[str] = []
        self._kept = self._made = 0
        self._lengths: dict[int, int | None] = {}  # by id(), of containers that the pickle keeps alive

    def is_one_value(self, container: Any) -> bool:
        """Whether it is a long list of plain values, or of small records of them, like a training log."""
        is_long = isinstance(container, list | tuple) and len(container) > _LONGEST_SPELLED_OUT_LIST
        return is_long and self._least_length(container, levels=2) is not None

    def _least_length(self, value: Any, levels: int) -> int | None:
        """Of its JSON. None unless plain values are all that it has within this many levels of containers."""
        if isinstance(value, str):
            return 1 + len(value)
        if isinstance(value, PLAIN):
            return 1 + value.bit_length() // 4 if type(value) is int else 1
        if not levels or type(value) not in (dict, list, tuple, Members, FrozenMembers):
            return None
        if levels == 1 and len(value) > _LONGEST_SPELLED_OUT_LIST:
            return None
        if id(value) not in self._lengths:
            self._lengths[id(value)] = None  # unless all its parts pass
            parts = (*value, *value.values()) if type(value) is dict else value
            total = 2  # the brackets
            for part in parts:
                if (length := self._least_length(part, levels - 1)) is None:
                    return None
                total += length
            self._lengths[id(value)] = total
        return self._lengths[id(value)]

    def _text(self, value: Any) -> str | None:
        if not isinstance(value, Blob | list | tuple):
            return str(value)
        length = value.storage.size if isinstance(value, Blob) else self._lengths[id(value)]
        if length is None or length > _LARGEST_VALUE or self._made > _MADE_BYTES:
            return None
        text = str(value.load()) if isinstance(value, Blob) else json.dumps(value, ensure_ascii=False)
        self._made += len(text)
        return text

    def add(self, name: str, value: Any) -> None:
        """A list must have passed `is_one_value`."""
        text = self._text(value)
        if text is None or len(text) > _LARGEST_VALUE or self._kept + len(name) + len(text) > _KEPT_BYTES:
            self.too_large.append(name)
            return
        self._kept += len(name) + len(text)
        text = text.encode(errors="backslashreplace").decode()  # Python allows lone surrogates; files don't
        if self.values.setdefault(name, text) != text:
            self._clashing.append(name)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.too_large:
            notes.append(f"the metadata {some_of(self.too_large)}, which is too large or too often repeated")
        if self._clashing:
            notes.append(f"second values of the metadata {some_of(self._clashing)}")
        return tuple(notes)
