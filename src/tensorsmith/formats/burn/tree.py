"""Names everything in a record's tree: tensors become tensors, and other plain values metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tensorsmith.base import limits
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats.burn.numbers import listed
from tensorsmith.formats.burn.tensors import described
from tensorsmith.formats.unlisted import binary_values
from tensorsmith.storage.base import InMemory, Storage

_LONGEST_SPELLED_OUT_LIST = 64  # a longer list of plain values is one JSON value
_PLAIN = (str, int, float, type(None))


def from_state(node: dict[str, Any]) -> Any:
    """A state of Burn 0.6, as the tree that later releases write."""
    ((kind, content),) = node.items()
    if kind != "StateNamed":
        return content["value"] if kind == "ParamId" else content
    children = {name: from_state(child) for name, child in content["values"].items()}
    if children.keys() == {"id", "data"} and isinstance(children["id"], str):
        return {"id": children["id"], "param": children["data"]}
    return children


def _is_long_plain_list(node: Any) -> bool:
    return len(node) > _LONGEST_SPELLED_OUT_LIST and all(isinstance(each, _PLAIN) for each in node)


class Walk:
    def __init__(self, path: str, settings: Mapping[str, Any]) -> None:
        self.tensors: list[tuple[str, Tensor]] = []
        self.metadata: dict[str, str] = {}
        self._path = path
        self._settings = settings
        self._lost: dict[str, list[str]] = {}
        self._binary: dict[str, Storage] = {}
        self._entries, self._names = limits.Budget(limits.ENTRIES, path), limits.Budget(limits.HEADER_BYTES, path)
        self._deepest = limits.NESTING.value

    @property
    def notes(self) -> list[str]:
        return [f"{what} {some_of(names)}" for what, names in self._lost.items()] + binary_values(self._binary)

    def _lose(self, what: str, name: str) -> None:
        self._lost.setdefault(what, []).append(name)

    def visit(self, node: Any, keys: tuple[str, ...] = ()) -> None:
        self._entries.spend()
        self._names.spend(sum(map(len, keys)) + len(keys))
        if len(keys) > self._deepest:
            raise limits.NESTING.refusal(self._path)
        if isinstance(node, dict):
            self._visit_map(node, keys)
        elif isinstance(node, list) and not _is_long_plain_list(node):
            for position, child in enumerate(node):
                self.visit(child, (*keys, str(position)))
        else:
            self._record(".".join(keys) or "value", node)

    def _visit_map(self, node: dict[Any, Any], keys: tuple[str, ...]) -> None:
        name = ".".join(keys) or "tensor"
        if node.keys() == {"id", "param"} and isinstance(node["id"], str):
            self._lose("Burn's parameter ids of", name)
            self.visit(node["param"], keys)
        elif node.keys() == {"bytes", "shape", "dtype"} and isinstance(data := node["bytes"], Storage | list):
            storage = InMemory(self._path, bytes(data)) if isinstance(data, list) else data
            self.tensors.append((name, described(storage, 0, storage.size, node["dtype"], node["shape"])))
        elif node.keys() == {"value", "shape"} and all(isinstance(part, list) for part in node.values()):
            if None in node["value"]:
                self._lose("the difference between NaN and infinity, which JSON doesn't keep, in", name)
            self.tensors.append((name, listed(node["value"], node["shape"], self._settings, self._path)))
        else:
            for key, child in node.items():
                self.visit(child, (*keys, str(key)))

    def _record(self, name: str, value: Any) -> None:
        # Burn writes nil in place of a module's constants, so it tells nothing.
        if value is None or (isinstance(value, list) and value.count(None) == len(value)):
            return
        if isinstance(value, Storage):
            self._binary[name] = value
            return
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
        if self.metadata.setdefault(name, text) != text:
            self._lose("second values of the metadata", name)
