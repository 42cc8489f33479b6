"""What a tree is made of, and the one way to go through it: by making a changed copy."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import NoneType
from typing import Any, Literal

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import TensorName
from tensorsmith.core.nesting.inert import Inert
from tensorsmith.errors import ArgumentError

PLAIN = frozenset({str, int, float, bool, bytes, NoneType})
DICTS = (dict, OrderedDict, Counter, defaultdict)
CONTAINERS = (*DICTS, list, tuple, set, frozenset, deque)
DROPPED = object()  # in place of a leaf: it leaves a dict or a set, and becomes None where positions matter
_LONGEST_KEY = 1000  # values inside one key


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """A TensorName, with what else a pickle knows about the tensor."""

    names: tuple[str, ...]  # several, if there are several ways to the container that has it
    kind: Literal["tensor", "parameter", "array"] = "tensor"  # the last is NumPy's
    requires_grad: bool = False
    attributes: dict[str, Any] | None = None
    identity: int | None = None  # equal for leaves that are one Python object


@dataclass(frozen=True, slots=True)
class TorchValue:
    """A torch.Size, torch.device or torch.dtype, where torch may be missing. A dtype has no arguments."""

    name: str  # in the module `torch`
    arguments: tuple[Any, ...] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Packed:
    """A tree, and the tensors that it holds without a leaf: inside bytes, say, which the flat names look into."""

    tree: Any
    names: tuple[str, ...]


class Copier:
    """Copies a tree once, keeping what is shared and its cycles. A subclass changes it by overriding `made`.

    A container that can change is made empty and filled later, so only tuples take recursion.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id(): the value, which that keeps alive, and its copy
        self._pending: deque[Callable[[], None]] = deque()
        self._levels_left = limits.NESTING.value

    def run(self, tree: Any, place: Any = None) -> Any:
        copy = self.copied(tree, place)
        while self._pending:
            self._pending.popleft()()
        return copy

    def later(self, work: Callable[[], None]) -> None:
        """After the containers that have been made so far are filled."""
        self._pending.append(work)

    def beneath(self, place: Any, key: Any) -> Any:
        """A child's place, for a subclass that needs to know where it is."""
        return None

    def copied(self, value: Any, place: Any) -> Any:
        if type(value) in PLAIN:
            return value
        if known := self._copies.get(id(value)):
            return known[1]
        if self._levels_left < 0:
            raise limits.NESTING.refusal("the nested object")
        self._levels_left -= 1
        copy = self.made(Leaf((str(value),)) if isinstance(value, TensorName) else value, place)
        self._levels_left += 1
        if not isinstance(copy, Leaf):  # whose names depend on its place
            self._copies[id(value)] = value, copy
        return copy

    def made(self, value: Any, place: Any) -> Any:
        """The copy of one value. What has no children stays as it is."""
        kind = type(value)
        if kind is Leaf:
            return replace(value, attributes=self.copied(value.attributes, place))
        if kind is tuple:
            return tuple(self._items(value, place))
        if kind is frozenset:
            return frozenset(self._members(value, place))
        if kind is Inert:
            copy: Any = Inert(value._class_name, None)
        elif kind is defaultdict:
            copy = defaultdict(value.default_factory)
        elif kind is deque:
            copy = deque(maxlen=value.maxlen)
        elif kind in CONTAINERS:
            copy = kind()
        else:
            return value
        self.later(partial(self.fill, copy, value, place))
        return copy

    def fill(self, copy: Any, value: Any, place: Any) -> None:
        if isinstance(copy, dict):
            self._fill_dict(copy, value, place)
        elif isinstance(copy, set):
            copy.update(self._members(value, place))
        elif isinstance(copy, Inert):
            if value._arguments is not None:
                copy._arguments = tuple(self._items(value._arguments, place))
            copy._items = self._items(value._items, place)
            self._fill_dict(copy._entries, value._entries, place)
        else:
            copy.extend(self._items(value, place))
        if type(value) in (OrderedDict, Inert):  # a state dict has the attribute `_metadata`
            self._fill_dict(vars(copy), vars(value), place)

    def _child(self, value: Any, place: Any, key: Any) -> Any:
        return value if type(value) in PLAIN else self.copied(value, self.beneath(place, key))

    def _items(self, values: Iterable[Any], place: Any) -> list[Any]:
        items = (self._child(value, place, position) for position, value in enumerate(values))
        return [None if item is DROPPED else item for item in items]

    def _members(self, values: Iterable[Any], place: Any) -> list[Any]:
        members = (self._child(value, place, position) for position, value in enumerate(values))
        return [_as_key(member, position) for position, member in enumerate(members) if member is not DROPPED]

    def _fill_dict(self, copy: dict[Any, Any], entries: dict[Any, Any], place: Any) -> None:
        for position, (key, value) in enumerate(entries.items()):
            child = self._child(value, place, key)
            if child is not DROPPED:
                copy[_as_key(self._child(key, place, position), position)] = child


def _as_key(key: Any, position: int) -> Any:
    """Its position stands for a key that is gone, or that has become something without a hash, such as an array."""
    if type(key) in PLAIN:
        return key
    parts = [key]
    for part in parts:  # hashing a tuple goes through a shared part each time
        if type(part) is tuple:
            parts += part[: _LONGEST_KEY + 1]
        if len(parts) > _LONGEST_KEY:
            raise ArgumentError(f"a dict's key or a set's member has more than {_LONGEST_KEY:,} parts")
    is_usable = key is not DROPPED and all(type(part).__hash__ is not None for part in parts)
    return key if is_usable else f"key {position}"


class _Renamer(Copier):
    def __init__(self, rename: Callable[[str], str | None]) -> None:
        super().__init__()
        self._rename = rename
        self.packed: list[str] = []

    def _renamed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in map(self._rename, names) if name is not None)

    def made(self, value: Any, place: Any) -> Any:
        if isinstance(value, Packed):
            self.packed += self._renamed(value.names)
            return self.copied(value.tree, place)
        if isinstance(value, Leaf):
            value = replace(value, names=self._renamed(value.names))
        return super().made(value, place)


def renamed(tree: Any, rename: Callable[[str], str | None] = str) -> Packed:
    """With new names, where None takes one away. No Packed is left inside the result."""
    renamer = _Renamer(rename)
    return Packed(renamer.run(tree), tuple(renamer.packed))


class _Collector(Copier):
    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Leaf] = []

    def made(self, value: Any, place: Any) -> Any:
        if isinstance(value, Leaf):
            self.leaves.append(value)
        return super().made(value, place)


def leaves_of(tree: Any) -> list[Leaf]:
    collector = _Collector()
    collector.run(tree)
    return collector.leaves
