"""A pickle's objects as a graph: containers are its nodes, and tensors and plain values its leaves."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, TypeAlias

from tensorsmith.base import limits
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.pytorch import raw_arrays
from tensorsmith.formats.pytorch.embedded import Binary, Embedded, Embedder, as_binary
from tensorsmith.formats.pytorch.metadata import PLAIN, Metadata
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Annotated, Blob, OldString, Record

_BYTES = (bytes, Blob, OldString)
_STEPS_OF_A_BINARY = 5
# Plain values are cheap, and a vocabulary has millions, so they count as steps and not as entries.
STEPS_OF_A_PLAIN_VALUE = 3
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


# A label is None where the child takes its parent's name. A child is a Node, a Tensor, a Binary or a plain value.
Edge: TypeAlias = tuple[str | None, Any, bool]  # label, child, whether it is a submodule


class Node:
    """A container, with what the walk needs to know about the graph around it."""

    __slots__ = (
        "are_submodules",
        "children",
        "depth",
        "files_around",
        "holds_tensors",
        "labels",
        "leads_to_cycle",
        "on_path",
        "parents",
        "value",
        "visits",
    )

    def __init__(self, value: Any, depth: int, files_around: int) -> None:
        self.value = value
        self.depth = depth
        self.files_around = files_around  # how many bytes values it lies inside
        # The edges, as columns, which take a quarter of the memory of a tuple for each.
        self.labels: list[str | None] = []
        self.children: list[Any] = []
        self.are_submodules: list[bool] = []
        self.parents: list[Node] = []
        self.holds_tensors = self.on_path = False
        self.leads_to_cycle = True
        self.visits = 0

    def edges(self) -> Iterator[Edge]:
        return zip(self.labels, self.children, self.are_submodules, strict=True)

    def remove_edge(self, position: int) -> None:
        del self.labels[position], self.children[position], self.are_submodules[position]


def fields(state: Any) -> dict[Any, Any] | None:
    """An object's attributes, if its state has one of the usual forms: a dict, or that and a dict of slots."""
    if isinstance(state, Record) and state.name == "collections.OrderedDict":
        return state.entries or {}
    if isinstance(state, tuple) and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
        attributes, slots = (part or {} for part in state)
        return attributes | slots if attributes.keys().isdisjoint(slots) else None
    return state if isinstance(state, dict) else None


def _state_children(state: Any) -> Iterator[tuple[Any, Any, bool]]:
    attributes = fields(state)
    if attributes is None:
        if state is not None:
            yield None, state, False
        return
    is_module = "_modules" in attributes
    tables = [table for table in _MODULE_TABLES if is_module and fields(attributes.get(table)) is not None]
    for table in tables:
        for key, value in (fields(attributes[table]) or {}).items():
            if value is not None:
                yield key, value, table == "_modules"
    for key, value in attributes.items():
        if key not in tables and (value is not None or not tables):
            yield key, value, False


def _children(value: Any) -> Iterator[tuple[Any, Any, bool]]:
    """(key, child, whether it is a submodule). The key None is a child that takes its parent's name."""
    if isinstance(value, Annotated):
        if value.tensor is not None:
            yield None, value.tensor, False
        yield from _state_children(value.state)
    elif isinstance(value, Embedded):
        yield None, value.content, False
    elif isinstance(value, dict):
        for key, child in value.items():
            yield "None" if key is None else key, child, False
    elif isinstance(value, list | tuple):
        yield from ((index, child, False) for index, child in enumerate(value))
    else:
        yield from _record_children(value)


def _record_children(record: Record) -> Iterator[tuple[Any, Any, bool]]:
    yield from _children(record.entries or {})
    yield from _children(record.items or ())
    if record.name == "copyreg._reconstructor":  # (class, base class, the base's value)
        yield None, record.arguments[2] or (), False
    elif record.items or record.entries or record.state is not None:
        yield from ((f"args.{index}", child, False) for index, child in enumerate(record.arguments))
    else:
        yield from _children(record.arguments)
    yield from _children(record.keywords or {})
    if isinstance(record.function, Record):
        yield "function", record.function, False
    for key, child, is_submodule in _state_children(record.state):
        # A state dict's `_metadata` has the version numbers of its modules' code.
        if key != "_metadata" or record.name != "collections.OrderedDict":
            yield key, child, is_submodule


class Graph:
    def __init__(self, rebuilder: Rebuilder, embedder: Embedder, metadata: Metadata) -> None:
        self.nodes: dict[int, Node] = {}  # by the id() of their values
        self.object_keys: list[Any] = []  # dict keys that aren't plain values
        self.name_bytes = limits.Budget(limits.HEADER_BYTES, rebuilder.path)
        self._rebuilder = rebuilder
        self._embedder = embedder
        self._metadata = metadata
        self._queue: deque[Node] = deque()
        self._binaries: dict[int, Binary | None] = {}  # by id(), of values that the pickle keeps alive

    def _label(self, key: Any, position: int) -> str | None:
        if key is None:
            return None
        key = self._rebuilder.meaning(key)
        if not isinstance(key, (*PLAIN, bytes)):
            self.object_keys.append(key)
        if isinstance(key, Record) and key.arguments and key.state is None:  # a member of an enum, or a named tuple
            key = key.arguments if len(key.arguments) > 1 else key.arguments[0]
        if type(key) is tuple:
            key = tuple(map(self._rebuilder.meaning, key))
            if all(isinstance(part, PLAIN) for part in key):
                self.name_bytes.spend(sum(len(str(part)) for part in key))
                return str(key)
        # An object has no text that is the same in every run, so its position stands for it.
        return str(key if isinstance(key, (*PLAIN, bytes)) else position)

    def budgets(self) -> tuple[limits.Budget, limits.Budget]:
        """Entries and steps, for one pass over the graph."""
        path = self._rebuilder.path
        return limits.Budget(limits.ENTRIES, path), limits.Budget(limits.STEPS, path)

    def explore(self, root: Any) -> Node:
        """Breadth first, so that each node's depth is its least."""
        top = Node(Annotated(None, None), 0, 0)
        self._queue.append(top)
        entries, steps = self.budgets()
        while self._queue:
            node = self._queue.popleft()
            children = [(None, root, False)] if node is top else _children(node.value)
            has_binary = False
            for position, (key, child, is_submodule) in enumerate(children):
                child = self._rebuilder.meaning(child)
                if type(child) is not Tensor and isinstance(child, PLAIN):
                    steps.spend(STEPS_OF_A_PLAIN_VALUE)
                else:
                    entries.spend()
                if isinstance(child, Tensor):
                    node.holds_tensors = True
                elif isinstance(child, _BYTES):
                    child = self._as_binary(child) or child
                    has_binary |= isinstance(child, Binary)
                elif isinstance(child, dict | list | tuple | Record) and not self._metadata.is_one_value(child):
                    child = self._node_under(node, child)
                node.labels.append(key if type(key) is str else self._label(key, position))
                node.children.append(child)
                node.are_submodules.append(is_submodule)
            if has_binary:
                self._find_raw_arrays(node)
                self._find_files(node)
        return top

    def _node_under(self, parent: Node, value: Any) -> Node:
        node = self.nodes.get(id(value))
        if node is None:
            files_around = parent.files_around + isinstance(value, Embedded)
            node = self.nodes[id(value)] = Node(value, parent.depth + 1, files_around)
            self._queue.append(node)
        node.parents.append(parent)
        return node

    def _as_binary(self, value: bytes | Blob | OldString) -> Binary | None:
        if id(value) not in self._binaries:
            self._rebuilder.steps.spend(_STEPS_OF_A_BINARY)
            self._binaries[id(value)] = as_binary(value, self._rebuilder.path)
        return self._binaries[id(value)]

    def _find_raw_arrays(self, node: Node) -> None:
        if len(node.children) > raw_arrays.MOST_FIELDS:
            return
        self._rebuilder.steps.spend(len(node.children) ** 2)
        values = [child.value if isinstance(child, Node) else child for child in node.children]
        redundant: set[int] = set()
        for tensor, data, description in raw_arrays.find(node.labels, values):
            if tensor.source.problem and isinstance(node.value, dict):  # more likely an image than a weight
                continue
            node.children[data] = tensor
            node.are_submodules[data] = False
            if description:
                node.labels[data] = None
            node.holds_tensors = True
            redundant.update(description)
        for position in sorted(redundant, reverse=True):
            node.remove_edge(position)

    def _find_files(self, node: Node) -> None:
        for position, child in enumerate(node.children):
            if isinstance(child, Binary) and (file := self._embedder.open(child, node.files_around)):
                node.children[position] = self._node_under(node, file)

    def release(self) -> None:
        """Parents and children refer to each other, which would keep the whole pickle until the next collection."""
        for node in self.nodes.values():
            node.parents.clear()
            node.children.clear()

    def classify(self) -> None:
        """Marks the nodes that lead to a tensor, and those that lead to a cycle."""
        nodes = list(self.nodes.values())
        holders = [node for node in nodes if node.holds_tensors]
        for node in holders:
            for parent in node.parents:
                if not parent.holds_tensors:
                    parent.holds_tensors = True
                    holders.append(parent)
        # Peel off the nodes whose children are all peeled off. What is left leads to a cycle.
        waiting = Counter(id(parent) for node in nodes for parent in node.parents)
        peeled = [node for node in nodes if not waiting[id(node)]]
        for node in peeled:
            node.leads_to_cycle = False
            for parent in node.parents:
                waiting[id(parent)] -= 1
                if not waiting[id(parent)]:
                    peeled.append(parent)
