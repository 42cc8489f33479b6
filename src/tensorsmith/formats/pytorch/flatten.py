"""Names everything in an object graph: tensors become tensors, and other plain values metadata.

A shared object is named once for each way to reach it, so tied layers keep all their names. With
cycles that has no end, so a name never passes through an object twice, and among objects that lead
to a cycle it takes at most one step that isn't on a shortest path. Steps to submodules are free, so
a module always yields its `state_dict()` names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import counted
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.pytorch.embedded import Binary, Embedded, Embedder
from tensorsmith.formats.pytorch.graph import STEPS_OF_A_PLAIN_VALUE, Edge, Graph, Node
from tensorsmith.formats.pytorch.metadata import PLAIN, Metadata
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Record
from tensorsmith.formats.unlisted import Unlisted, binary_values
from tensorsmith.sources.view import tie_key
from tensorsmith.storage.base import Storage

_MOST_REPEATS = 16  # of a shared container that holds only metadata
_LONGEST_DIGEST = 64  # bytes
_DIGEST_NAME = r"(?i)(hash|digest|checksum|sha\d*|md5|uuid|fingerprint)$"


class Flattened(NamedTuple):
    names: list[str]  # of the tensors. Two may be the same
    tensors: list[Tensor]
    metadata: dict[str, str]
    notes: tuple[str, ...]
    notes_on_values: tuple[str, ...]  # those of them that are not about tensors

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self.names, self.tensors, strict=True)


class Sighting(NamedTuple):
    """Where in the graph a name was given."""

    name: str
    tensor: Tensor
    container: Any
    label: str | None


class _Walk:
    def __init__(self, rebuilder: Rebuilder, embedder: Embedder, seen: list[Sighting] | None = None) -> None:
        self._seen = seen
        self._rebuilder = rebuilder
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._metadata = Metadata()
        self._undecoded: dict[str, Storage] = {}
        self._graph = Graph(rebuilder, embedder, self._metadata)

    def _add_value(self, name: str, value: Any, parent: Node) -> None:
        if isinstance(value, Binary):
            is_date = isinstance(parent.value, Record) and parent.value.name.startswith("datetime.")
            is_digest = value.storage.size <= _LONGEST_DIGEST and re.search(_DIGEST_NAME, name)
            if not (is_date or is_digest or value.is_text):
                self._add_undecoded(name, value)
            value = value.value
        self._metadata.add(name, value)

    def _add_undecoded(self, name: str, binary: Binary) -> None:
        if self._undecoded.setdefault(name, binary.storage) is not binary.storage:
            self._undecoded[f"{name} #{len(self._undecoded)}"] = binary.storage

    def _tensors_in_keys(self) -> list[str]:
        """The note for those that only a dict's key leads to, which gives them no name."""
        if not self._graph.object_keys:
            return []
        known = len(self._graph.nodes)
        self._graph.explore({str(number): key for number, key in enumerate(self._graph.object_keys)})
        named = set(map(tie_key, self._tensors))
        children = (child for node in list(self._graph.nodes.values())[known:] for child in node.children)
        found = {tie_key(child): child for child in children if isinstance(child, Tensor)}
        unnamed = [tensor for key, tensor in found.items() if key not in named]
        if not unnamed:
            return []
        readable = {f"(key {number})": each for number, each in enumerate(unnamed) if not each.source.problem}
        return [Unlisted.of(f"{counted(len(unnamed), 'tensor')} with no name, in the keys of a dict", readable)]

    def _enter(self, node: Node, name: str, *, is_too_deep: bool) -> bool:
        """False if it is left out, which only a container without tensors may be."""
        if not node.holds_tensors and (node.visits >= _MOST_REPEATS or is_too_deep):
            if node.children:
                self._metadata.too_large.append(name)
            return False
        if is_too_deep:
            raise limits.NESTING.refusal(self._rebuilder.path)
        if isinstance(node.value, Embedded) and node.value.is_partial:
            self._add_undecoded(name, node.value.binary)
        node.on_path = True
        node.visits += 1
        return True

    def run(self, root: Any) -> Flattened:
        """Depth first. `path` has each node with its remaining edges, its name, and whether a detour led to it."""
        top = self._graph.explore(root)
        self._graph.classify()
        entries, steps = self._graph.budgets()
        name_bytes, deepest = self._graph.name_bytes, limits.NESTING.value
        path: list[tuple[Node, Iterator[Edge], str | None, bool]] = [(top, top.edges(), None, False)]
        while path:
            node, edges, prefix, has_detoured = path[-1]
            for label, child, is_submodule in edges:
                if type(child) is not Tensor and isinstance(child, PLAIN):
                    steps.spend(STEPS_OF_A_PLAIN_VALUE)
                else:
                    entries.spend()
                name = prefix
                if label is not None:
                    name = label if prefix is None else f"{prefix}.{label}"
                name_bytes.spend(len(name or ""))
                if isinstance(child, Tensor):
                    self._names.append("tensor" if name is None else name)
                    self._tensors.append(child)
                    if self._seen is not None:
                        self._seen.append(Sighting(self._names[-1], child, node.value, label))
                elif not isinstance(child, Node):
                    self._add_value("value" if name is None else name, child, node)
                elif isinstance(child.value, Embedded) and not child.holds_tensors:
                    self._add_value("value" if name is None else name, child.value.binary, node)
                elif not child.on_path:
                    is_detour = child.leads_to_cycle and child.depth <= node.depth and not is_submodule
                    if is_detour and (has_detoured or not child.holds_tensors):
                        continue
                    if self._enter(child, name or "value", is_too_deep=len(path) > deepest):
                        path.append((child, child.edges(), name, has_detoured or is_detour))
                        break
            else:
                path.pop()[0].on_path = False
        on_values = (*self._metadata.notes, *binary_values(self._undecoded))
        notes = (*on_values, *self._tensors_in_keys())
        self._graph.release()
        return Flattened(self._names, self._tensors, self._metadata.values, notes, on_values)


def flatten(root: Any, rebuilder: Rebuilder, embedder: Embedder | None = None) -> Flattened:
    return _Walk(rebuilder, embedder or Embedder(rebuilder, Scope())).run(root)


def sightings(root: Any, rebuilder: Rebuilder, embedder: Embedder) -> list[Sighting]:
    """One for each name that `flatten` gives to a tensor."""
    seen: list[Sighting] = []
    _Walk(rebuilder, embedder, seen).run(root)
    return seen
