"""Names everything in an object graph: tensors become tensors, and other plain values metadata.

A shared object is named once for each way to reach it, so tied layers keep all their names. With
cycles that has no end, so a name never passes through an object twice, and among objects that lead
to a cycle it takes at most one step that isn't on a shortest path. Steps to submodules are free, so
a module always yields its `state_dict()` names.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorsmith import limits
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.pytorch.metadata import PLAIN, Metadata
from tensorsmith.formats.pytorch.rebuild import Annotated, Rebuilder
from tensorsmith.formats.pytorch.records import Record

_MOST_REPEATS = 16  # of a shared container that holds only metadata
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Flattened(NamedTuple):
    tensors: list[tuple[str, Tensor]]
    metadata: dict[str, str]
    notes: tuple[str, ...]


class _Edge(NamedTuple):
    label: str | None  # None where the child takes its parent's name
    child: Any  # a _Node, a Tensor or a plain value
    is_submodule: bool


class _Node:
    """A container, with what the walk needs to know about the graph around it."""

    __slots__ = ("depth", "edges", "holds_tensors", "leads_to_cycle", "on_path", "parents", "value", "visits")

    def __init__(self, value: Any, depth: int) -> None:
        self.value = value
        self.depth = depth
        self.edges: list[_Edge] = []
        self.parents: list[_Node] = []
        self.holds_tensors = self.on_path = False
        self.leads_to_cycle = True
        self.visits = 0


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
    tables = [
        table for table in _MODULE_TABLES if "_modules" in attributes and fields(attributes.get(table)) is not None
    ]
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
    elif isinstance(value, dict):
        yield from (("None" if key is None else key, child, False) for key, child in value.items())
    elif isinstance(value, list | tuple):
        yield from ((index, child, False) for index, child in enumerate(value))
    else:
        yield from _children(value.entries or {})
        yield from _children(value.items or ())
        if value.name == "copyreg._reconstructor":  # (class, base class, the base's value)
            yield None, value.arguments[2] or (), False
        elif value.items or value.entries or value.state is not None:
            yield from ((f"args.{index}", child, False) for index, child in enumerate(value.arguments))
        else:
            yield from _children(value.arguments)
        yield from _children(value.keywords or {})
        if isinstance(value.function, Record):
            yield "function", value.function, False
        for key, child, is_submodule in _state_children(value.state):
            # A state dict's `_metadata` has the version numbers of its modules' code.
            if key != "_metadata" or value.name != "collections.OrderedDict":
                yield key, child, is_submodule


class _Walk:
    def __init__(self, rebuilder: Rebuilder) -> None:
        self._rebuilder = rebuilder
        self._nodes: dict[int, _Node] = {}
        self._tensors: list[tuple[str, Tensor]] = []
        self._metadata = Metadata()
        self._name_bytes = limits.Budget(limits.HEADER_BYTES, rebuilder.path)

    def _label(self, key: Any, position: int) -> str | None:
        if key is None or type(key) is str:
            return key
        key = self._rebuilder.meaning(key)
        if isinstance(key, Record) and key.arguments and key.state is None:  # a member of an enum, or a named tuple
            key = key.arguments if len(key.arguments) > 1 else key.arguments[0]
        if type(key) is tuple:
            key = tuple(map(self._rebuilder.meaning, key))
            if all(isinstance(part, PLAIN) for part in key):
                self._name_bytes.spend(sum(len(str(part)) for part in key))
                return str(key)
        # An object has no text that is the same in every run, so its position stands for it.
        return str(key if isinstance(key, (*PLAIN, bytes)) else position)

    def _counter(self) -> Callable[[Any], None]:
        """Plain values are cheap, and a vocabulary has millions, so they count as steps and not as entries."""
        entries, steps = (limits.Budget(limit, self._rebuilder.path) for limit in (limits.ENTRIES, limits.STEPS))
        return lambda child: steps.spend(3) if isinstance(child, PLAIN) else entries.spend()

    def _explore(self, root: Any) -> _Node:
        """Breadth first, so that each node's depth is its least."""
        top = _Node(Annotated(None, None), 0)
        queue, spend = deque([top]), self._counter()
        while queue:
            node = queue.popleft()
            children = [(None, root, False)] if node is top else _children(node.value)
            for position, (key, child, is_submodule) in enumerate(children):
                child = self._rebuilder.meaning(child)
                spend(child)
                if isinstance(child, Tensor):
                    node.holds_tensors = True
                elif isinstance(child, dict | list | tuple | Record) and not self._metadata.is_one_value(child):
                    if id(child) not in self._nodes:
                        self._nodes[id(child)] = _Node(child, node.depth + 1)
                        queue.append(self._nodes[id(child)])
                    child = self._nodes[id(child)]
                    child.parents.append(node)
                node.edges.append(_Edge(self._label(key, position), child, is_submodule))
        return top

    def _classify(self) -> None:
        nodes = list(self._nodes.values())
        holders = [node for node in nodes if node.holds_tensors]
        for node in holders:
            for parent in node.parents:
                if not parent.holds_tensors:
                    parent.holds_tensors = True
                    holders.append(parent)
        # Peel off the nodes whose children are all peeled off. What is left leads to a cycle.
        waiting = {id(node): sum(isinstance(edge.child, _Node) for edge in node.edges) for node in nodes}
        peeled = [node for node in nodes if not waiting[id(node)]]
        for node in peeled:
            node.leads_to_cycle = False
            for parent in node.parents:
                waiting[id(parent)] = waiting.get(id(parent), 0) - 1
                if not waiting[id(parent)]:
                    peeled.append(parent)

    def run(self, root: Any) -> Flattened:
        top = self._explore(root)
        self._classify()
        spend, deepest = self._counter(), limits.NESTING.value
        path: list[tuple[_Node, Iterator[_Edge], str | None, bool]] = [(top, iter(top.edges), None, False)]
        while path:
            node, edges, prefix, has_detoured = path[-1]
            for label, child, is_submodule in edges:
                spend(child)
                name = prefix if label is None else label if prefix is None else f"{prefix}.{label}"
                self._name_bytes.spend(len(name or ""))
                if isinstance(child, Tensor):
                    self._tensors.append(("tensor" if name is None else name, child))
                elif not isinstance(child, _Node):
                    self._metadata.add("value" if name is None else name, child)
                elif not child.on_path:
                    is_detour = child.leads_to_cycle and child.depth <= node.depth and not is_submodule
                    if is_detour and (has_detoured or not child.holds_tensors):
                        continue
                    if not child.holds_tensors and (child.visits >= _MOST_REPEATS or len(path) > deepest):
                        self._metadata.too_large += [name or "value"] if child.edges else []
                        continue
                    if len(path) > deepest:
                        raise limits.NESTING.refusal(self._rebuilder.path)
                    child.on_path, child.visits = True, child.visits + 1
                    path.append((child, iter(child.edges), name, has_detoured or is_detour))
                    break
            else:
                path.pop()[0].on_path = False
        return Flattened(self._tensors, self._metadata.values, self._metadata.notes)


def flatten(root: Any, rebuilder: Rebuilder) -> Flattened:
    return _Walk(rebuilder).run(root)
