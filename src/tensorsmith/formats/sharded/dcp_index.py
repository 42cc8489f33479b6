"""The pickled index of torch.distributed.checkpoint, as plain values.

It has a box and a place for each tensor on each rank. Shortcuts read those, each into one small object.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import as_count
from tensorsmith.formats.pytorch import shortcuts
from tensorsmith.formats.pytorch.records import Blob, Global
from tensorsmith.formats.pytorch.shortcuts import MismatchError, Shortcut, Skipped, integer_of, integers_of, text_of
from tensorsmith.formats.sharded.files import attributes


class Box(NamedTuple):
    corner: Shape
    extent: Shape


@dataclass(slots=True)
class Place:
    """Where an item lies in the data files."""

    file: str
    offset: int
    length: int


@dataclass(eq=False, slots=True)
class _Key:
    name: str
    corner: Shape


def shape_of(value: Any) -> Shape:
    """From a torch.Size or a sequence. A Rebuilder would remember each of the very many."""
    return as_shape(value if isinstance(value, tuple | list) else value.arguments[0])


def box_of(chunk: Any) -> Box:
    if type(chunk) is Box:
        return chunk
    described = attributes(chunk)
    return Box(shape_of(described["offsets"]), shape_of(described["sizes"]))


def transforms_of(entry: Any) -> Sequence[str]:
    """The encodings of the data that an entry of `storage_data` describes."""
    return () if type(entry) is Place else attributes(entry).get("transform_descriptors") or ()


def place_of(entry: Any) -> Place:
    if type(entry) is Place:
        return entry
    described = attributes(entry)
    return Place(_text(described["relative_path"]), as_count(described["offset"]), as_count(described["length"]))


def entries_by_name(storage_data: Any) -> dict[str, dict[Shape | None, Any]]:
    """And then by corner, which is None for a value that is not a tensor."""
    entries: dict[str, dict[Shape | None, Any]] = {}
    for key, entry in attributes(storage_data).items():
        name, corner = (key.name, key.corner) if type(key) is _Key else _name_and_corner(attributes(key))
        entries.setdefault(name, {})[corner] = entry
    return entries


def _name_and_corner(key: dict[str, Any]) -> tuple[str, Shape | None]:
    corner = key.get("offset")
    return _text(key["fqn"]), None if corner is None else shape_of(corner)


def _text(value: Any) -> str:
    return str(value.load() if isinstance(value, Blob) else value)


# The shortcuts. The patterns are for protocol 4 and later, the default of `pickle.dump`, where PUT has no index.

_MODULE = "torch.distributed.checkpoint.metadata"
_BOX_CLASS, _KEY_CLASS = f"{_MODULE}.ChunkStorageMetadata", f"{_MODULE}.MetadataIndex"
_BOX = rb"""
    (FETCH) OBJECT
        (FETCH) (FETCH) (SIZE)          # "offsets"
        (FETCH) (FETCH) (SIZE)          # "sizes"
    u b
"""
_KEY_AND_PLACE = rb"""
    ( FETCH OBJECT FETCH ) (?: (TEXT) PUT | (FETCH) )   # "fqn"
        (FETCH) (?: INTEGER | N )                       # "index"
        ( FETCH FETCH ) (SIZE)                          # "offset"
    u b
    ( FETCH OBJECT FETCH ) (FETCH)                      # "relative_path"
        (FETCH) (INTEGER)                               # "offset"
        (FETCH) (INTEGER)                               # "length"
    u b
"""
_PARTS = {
    b"OBJECT": rb"\) \x81 PUT \} PUT \(",  # after its class, and up to its first attribute
    b"SIZE": rb"(?: \) | INTEGERS PUT ) \x85 PUT R PUT",  # after the class torch.Size
    b"PUT": rb"\x94",
}
_BOX_NAMES = [_BOX_CLASS, "offsets", "torch.Size", "sizes", "torch.Size"]
_PLACE_CLASS = "torch.distributed.checkpoint.filesystem._StorageInfo"
_PLACE_NAMES = [_KEY_CLASS, "fqn", "index", "offset", "torch.Size", _PLACE_CLASS, "relative_path", "offset", "length"]
_PUTS_OF_AN_OBJECT = 2
# By their time and memory. Read one by one, the instructions would take about 30 and 45.
_STEPS_OF_A_BOX, _STEPS_OF_A_PLACE = 4, 10
_STEPS_OF_A_NEW_VALUE = 8  # that is decoded and cached


def index_shortcuts() -> dict[str, Shortcut]:
    """For one pickle."""
    return {_BOX_CLASS: _BoxShortcut().read, _KEY_CLASS: _PlaceShortcut().read}


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    for name, part in _PARTS.items():
        pattern = pattern.replace(name, part)
    return shortcuts.compiled(pattern)


def _require_names(fetches: Sequence[bytes], expected: list[str], memo: dict[int, Any]) -> None:
    """Those with a dot are classes."""
    names = shortcuts.all_fetched(b"".join(fetches), memo)
    if names != expected or any("." in name and type(name) is not Global for name in names):
        raise MismatchError


def _size(instructions: bytes) -> tuple[Shape, int]:
    """A torch.Size, and how many entries of the memo it takes."""
    try:
        shape = as_shape(integers_of(instructions))
    except ArgumentError:
        raise MismatchError from None
    return shape, 3 if shape else 2


class _BoxShortcut:
    """Tensors of one shape are cut alike, so they share their boxes."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[Box, int]] = {}  # by their instructions, with their entries of the memo

    def read(self, window: bytes, at: int, index: int, stack: list[Any], memo: dict[int, Any]) -> Skipped:
        match_at, steps = _compiled(_BOX).match, 0
        while match := match_at(window, at):
            if match[0] not in self._known:
                try:
                    self._known[match[0]] = self._decoded(match, memo)
                except LookupError:
                    break
                steps += _STEPS_OF_A_NEW_VALUE
            box, puts = self._known[match[0]]
            stack.append(box)
            at = match.end()
            index += puts
            steps += _STEPS_OF_A_BOX
        return Skipped(at, steps, index)

    def _decoded(self, match: re.Match[bytes], memo: dict[int, Any]) -> tuple[Box, int]:
        _require_names(match.group(1, 2, 3, 5, 6), _BOX_NAMES, memo)
        (corner, corner_puts), (extent, extent_puts) = _size(match[4]), _size(match[7])
        return Box(corner, extent), _PUTS_OF_AN_OBJECT + corner_puts + extent_puts


class _PlaceShortcut:
    """Reads the items of `storage_data`, each as a _Key and a Place."""

    def __init__(self) -> None:
        # All by their instructions.
        self._checked: tuple[bytes, ...] = ()
        self._names: dict[bytes, str] = {}
        self._corners: dict[bytes, tuple[Shape, int]] = {}

    def read(self, window: bytes, at: int, index: int, stack: list[Any], memo: dict[int, Any]) -> Skipped:
        match_at, steps = _compiled(_KEY_AND_PLACE).match, 0
        cached = len(self._names) + len(self._corners)
        while match := match_at(window, at):
            new_name, known_name, size, file_code, offset, length = match.group(2, 3, 6, 8, 10, 12)
            try:
                self._check(match.group(1, 4, 5, 7, 9, 11), memo)
                name = self._name(new_name) if new_name else shortcuts.fetched(known_name, memo)
                corner, puts = self._corners.get(size) or self._corners.setdefault(size, _size(size))
                place = Place(shortcuts.fetched(file_code, memo), integer_of(offset), integer_of(length))
            except LookupError:
                break
            if type(name) is not str or type(place.file) is not str or place.offset < 0 or place.length < 0:
                break
            stack += _Key(name, corner), place
            if new_name:
                memo[index + _PUTS_OF_AN_OBJECT] = name
                index += 1
            at = match.end()
            index += 2 * _PUTS_OF_AN_OBJECT + puts
            steps += _STEPS_OF_A_PLACE
        steps += _STEPS_OF_A_NEW_VALUE * (len(self._names) + len(self._corners) - cached)
        return Skipped(at, steps, index)

    def _check(self, fetches: tuple[bytes, ...], memo: dict[int, Any]) -> None:
        if fetches != self._checked:
            _require_names(fetches, _PLACE_NAMES, memo)
            self._checked = fetches

    def _name(self, instruction: bytes) -> str:
        """Each rank sent its own copy of the name."""
        return self._names.get(instruction) or self._names.setdefault(instruction, text_of(instruction))
