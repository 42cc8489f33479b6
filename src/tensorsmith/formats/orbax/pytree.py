"""A tree's structure, and what is at its leaves.

`_METADATA` lists each leaf with its keys and its type. An array or a number is a zarr array, named by its dotted keys,
and text is in `_strings.json`. Older releases write the *aggregate* file `checkpoint` too, or that alone. It has the
whole tree as Flax's MessagePack, with a placeholder for each leaf that is stored elsewhere.
"""

from __future__ import annotations

import struct
from types import NoneType
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.flax import serialization, trees
from tensorsmith.formats.orbax import folders, zarr
from tensorsmith.formats.orbax.stores import open_store

_STRINGS = "_strings.json"
_SEQUENCE = 1  # as a key's type
_EMPTY: dict[str, type] = {"Dict": dict, "List": list, "Tuple": tuple, "None": NoneType, "NamedTuple": NoneType}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
# The codes with which struct unpacks a number.
_NUMBERS = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "ff",
    "complex128": "dd",
}


class Tree(NamedTuple):
    root: Any
    notes: list[str]
    custom_metadata: Any


def read_tree(source: Input, tally: zarr.Tally) -> Tree:
    """`source` is the tree's folder, or a file in it."""
    structure, aggregate = source.child(folders.STRUCTURE), source.child(folders.AGGREGATE)
    record = structure.json() if structure.exists else {}
    entries = list(record.get("tree_metadata", {}).values())
    limits.ENTRIES.check(len(entries), structure.path)
    leaves = _Leaves(source, record, tally)
    notes: list[str] = []
    if entries and not any(map(_is_aggregated, entries)):
        root = _nested([(entry["key_metadata"], leaves.listed(entry)) for entry in entries], structure)
    elif aggregate.exists and not aggregate.is_folder:
        saved, notes = serialization.parse(aggregate.storage)
        root = leaves.filled_in(saved, {_name(entry): entry for entry in entries})
    elif entries:
        raise source.error(f"its file {folders.AGGREGATE!r} is missing, which has some of the tree's values")
    else:
        root = leaves.unstructured()
        notes = [f"the tree's structure and plain values, as it has no {folders.STRUCTURE}"]
    return Tree(root, [*notes, *leaves.notes], record.get("custom_metadata"))


def _name(entry: dict[str, Any]) -> str:
    return ".".join(str(key["key"]) for key in entry["key_metadata"])


def _is_aggregated(entry: dict[str, Any]) -> bool:
    value = entry["value_metadata"]
    return bool(value.get("skip_deserialize")) and value["value_type"] not in _EMPTY


class _Sequence(dict[Any, Any]):
    """A list while it is built, by position."""


def _nested(leaves: list[tuple[list[dict[str, Any]], Any]], structure: Input) -> Any:
    """As Orbax restores a tree without a target: any sequence is a list, and any other container a dict."""
    top: dict[Any, Any] = {}
    for keys, leaf in leaves:
        limits.NESTING.check(len(keys), structure.path)
        parent, slot = top, None
        for key in keys:
            is_position = key["key_type"] == _SEQUENCE
            parent = parent.setdefault(slot, _Sequence() if is_position else {})
            slot = int(key["key"]) if is_position else key["key"]
        if slot in parent:
            raise structure.error(f"the file is damaged: it lists the key {slot!r} twice")
        parent[slot] = leaf
    return _with_lists(top[None], limits.Budget(limits.ENTRIES, structure.path))


def _with_lists(node: Any, entries: limits.Budget) -> Any:
    if not isinstance(node, dict):
        return node
    children = {key: _with_lists(child, entries) for key, child in node.items()}
    if not isinstance(node, _Sequence):
        return children
    if min(children) < 0:
        raise ValueError("a list has a negative position")
    entries.spend(max(children) + 1)
    return [children.get(position) for position in range(max(children) + 1)]


class _Leaves:
    def __init__(self, source: Input, record: dict[str, Any], tally: zarr.Tally) -> None:
        self._store = open_store(source)
        self._is_complete = bool(record.get("store_array_data_equal_to_fill_value"))
        self._tally = tally
        strings = source.child(_STRINGS)
        self._strings: dict[str, str] = strings.json() if strings.exists else {}
        self._lacks_manifest = bool(record.get("use_ocdbt")) and not source.child(folders.MANIFEST).exists
        self._source = source
        self._read: set[str] = set()

    @property
    def notes(self) -> list[str]:
        unlisted = [name for name in zarr.arrays_in(self._store) if name not in self._read]
        return [f"the arrays {some_of(unlisted)}, which the tree doesn't list"] if unlisted else []

    def unstructured(self) -> dict[str, Any]:
        """The store's arrays, for want of a tree."""
        arrays = {name: self._stored(name, None) for name in zarr.arrays_in(self._store)}
        if not arrays:
            raise self._source.error(
                f"this Orbax tree lacks its {folders.STRUCTURE}, which says what it holds. "
                f"If it was copied or downloaded, that is incomplete."
            )
        return arrays

    def listed(self, entry: dict[str, Any]) -> Any:
        kind = entry["value_metadata"]["value_type"]
        return _EMPTY[kind]() if kind in _EMPTY else self._stored(_name(entry), kind)

    def filled_in(self, node: Any, entries: dict[str, Any]) -> Any:
        """The aggregate file's tree, with what its placeholders stand for."""
        if trees.is_placeholder(node):
            name = node.partition("://")[2]
            return self._stored(name, entries[name]["value_metadata"]["value_type"] if name in entries else None)
        if isinstance(node, list | tuple):
            return type(node)(self.filled_in(child, entries) for child in node)
        if not isinstance(node, dict):
            return node
        if node.get("driver") == "zarr" and "kvstore" in node:  # T5X's placeholder is a tensorstore spec
            return self._stored(node["kvstore"]["path"].rstrip("/"), None)
        return {key: self.filled_in(child, entries) for key, child in node.items()}

    def _stored(self, name: str, kind: str | None) -> Any:
        """`kind` is None where the tree doesn't say."""
        if kind in ("string", None) and name in self._strings:
            return self._strings[name]
        self._read.add(name)
        tensor = zarr.read_array(self._store, name, self._tally, is_complete=self._is_complete)
        if tensor is not None:
            return _number(tensor) if kind == "scalar" else tensor
        if kind not in (*_ARRAY_TYPES, "string", None):
            return trees.absent(f"it is of the type {kind!r}, which only the program that saved it can read")
        if self._lacks_manifest and kind != "string":
            raise self._source.error(
                f"its {folders.MANIFEST} is missing, which Orbax writes last. "
                f"Its save, or its copying or downloading, is unfinished."
            )
        return zarr.missing(f"the tree lists it, but {_STRINGS if kind == 'string' else 'the folder'} lacks it")


def _number(tensor: Tensor) -> Any:
    """Orbax restores it as a Python number."""
    if tensor.ndim or tensor.source.problem or tensor.dtype.name not in _NUMBERS:
        return tensor
    parts = struct.unpack(f"<{_NUMBERS[tensor.dtype.name]}", tensor.tobytes())
    return complex(*parts) if len(parts) == 2 else parts[0]
