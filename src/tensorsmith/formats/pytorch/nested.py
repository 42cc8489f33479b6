"""A pickle's object as a tree: containers and values with their own types, leaves for tensors, and the rest inert."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tensorsmith.core.nesting.inert import Inert
from tensorsmith.core.nesting.tree import PLAIN, Copier, Leaf, Packed
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.pytorch import values
from tensorsmith.formats.pytorch.embedded import Embedder
from tensorsmith.formats.pytorch.flatten import Sighting, sightings
from tensorsmith.formats.pytorch.graph import fields
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Annotated, Blob, FrozenMembers, Global, Members, OldString, Record
from tensorsmith.formats.pytorch.storages import StorageView

# Protocol 2 has Python 2's names.
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (bool, dict, float, int, list, set, str, tuple)} | {
    "builtins.long": int,
    "builtins.unicode": str,
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
}
_SUBCLASS_CALLS = ("._rebuild_from_type", "._rebuild_from_type_v2")  # (function, class, its arguments, state)


class _Place(NamedTuple):
    container: int | None  # the id() of the nearest one around it that has tensors directly in it
    label: str | None


def tree_of(root: Any, rebuilder: Rebuilder, embedder: Embedder) -> Packed:
    found = sightings(root, rebuilder, embedder)
    builder = _Builder(rebuilder, found)
    tree = builder.run(root, _Place(None, None))
    return Packed(tree, tuple(each.name for each in found if each.name not in builder.named))


class _Builder(Copier):
    """Each record becomes a container whose children are still the pickle's, and is then copied as any other."""

    def __init__(self, rebuilder: Rebuilder, found: list[Sighting]) -> None:
        super().__init__()
        self._rebuilder = rebuilder
        self._containers = {id(each.container) for each in found}
        # By a tensor's id(), and with as much of its place as is known.
        self._names: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
        for name, tensor, container, label in found:
            for key in ((id(tensor),), (id(tensor), id(container)), (id(tensor), id(container), label)):
                self._names[key].append(name)
        self.named: set[str] = set()

    def beneath(self, place: _Place, key: Any) -> _Place:
        return _Place(place.container, str(key) if type(key) in PLAIN else None)

    def made(self, value: Any, place: _Place) -> Any:
        meaning = self._rebuilder.meaning(value)
        if id(meaning) in self._containers:
            place = _Place(id(meaning), None)
        if isinstance(value, Annotated):
            return self._with_appended(value, place)
        if isinstance(value, Record):
            return self._from_record(value, meaning, place)
        if isinstance(meaning, Tensor):
            return self._leaf(meaning, value, place)
        if isinstance(value, Global):
            return values.torch_dtype(value) or Inert(str(value), None)
        if isinstance(value, Blob):
            self._rebuilder.steps.header_bytes.spend(value.storage.size)
            return self.copied(value.load(), place)
        if isinstance(value, OldString):
            return value.raw if value.encode() != value.raw else str(value)
        if isinstance(value, Members):
            return self._set(value, place, is_frozen=isinstance(value, FrozenMembers))
        return super().made(meaning, place)

    def _from_record(self, record: Record, meaning: Any, place: _Place) -> Any:
        if isinstance(meaning, Tensor) and not meaning.source.problem:
            return self._leaf(meaning, record, place)
        # Any number of records can be given one large value.
        self._rebuilder.steps.spend(sum(map(_length, (record.arguments, *record.arguments, fields(record.state)))))
        value = values.value_of(record, self._rebuilder, partial(self.copied, place=place))
        if value is not values.UNKNOWN:
            return value
        if (content := _omegaconf_content(record)) is not values.UNKNOWN:
            return self.copied(content, place)
        if (container := self._container(record, place)) is not None:
            return container
        if isinstance(meaning, Tensor):
            return self._leaf(meaning, record, place)
        if isinstance(meaning, Annotated):
            return self._annotated(record, meaning, place)
        if meaning is record or record.name.endswith(values.NUMPY_SCALAR):
            return super().made(_inert(record), place)
        return self.copied(meaning, place)

    def _container(self, record: Record, place: _Place) -> Any:
        """None unless it is one of the standard library's."""
        entries = record.entries or {}
        match record.name, record.arguments:
            case "builtins.dict", _:
                return super().made(entries, place)
            case "collections.OrderedDict", _:
                ordered = OrderedDict(entries)
                vars(ordered).update(_attributes(record.state, OrderedDict))
                return super().made(ordered, place)
            case "collections.Counter", (dict() as counts,):
                return super().made(Counter(counts), place)
            case "collections.defaultdict", arguments:
                factory = _FACTORIES.get(arguments[0]) if arguments and isinstance(arguments[0], Global) else None
                return super().made(defaultdict(factory, entries), place)
            case "collections.deque", () | ((), int()) as arguments:
                return super().made(deque(record.items or (), *arguments[1:]), place)
            case "builtins.set" | "builtins.frozenset", (list() as members,):
                return self._set(members, place, is_frozen=record.name == "builtins.frozenset")
            case "", (list() as members,) if record.function is None:  # a frozenset that is a key
                return self._set(members, place, is_frozen=True)
        return None

    def _set(self, members: list[Any], place: _Place, *, is_frozen: bool) -> Any:
        copy: set[Any] = set()
        self.fill(copy, members, place)
        return frozenset(copy) if is_frozen else copy

    def _leaf(self, tensor: Tensor, pickled: Any, place: _Place) -> Leaf:
        keys = ((id(tensor), *place), (id(tensor), place.container), (id(tensor),))
        names = next((self._names[key] for key in keys if key in self._names), [])
        self._rebuilder.steps.spend(len(names))
        self.named.update(names)
        if not (isinstance(pickled, Record) and pickled.name.startswith("torch.")):
            return Leaf(tuple(names), "tensor" if isinstance(pickled, StorageView) else "array", identity=id(pickled))
        is_parameter, requires_grad = _autograd(pickled)
        return Leaf(tuple(names), "parameter" if is_parameter else "tensor", requires_grad, None, id(pickled))

    def _annotated(self, record: Record, meaning: Annotated, place: _Place) -> Any:
        """A torch tensor with attributes stays one. An array with some, or a subclass that is all in them, is inert."""
        if isinstance(meaning.tensor, Tensor) and record.name.startswith("torch.") and fields(meaning.state):
            leaf = self._leaf(meaning.tensor, record, place)
            return replace(leaf, attributes=self.copied(_attributes(meaning.state, object), place))
        subclass = record.arguments[1] if record.name.endswith(_SUBCLASS_CALLS) else None
        inert = Inert(str(subclass if isinstance(subclass, Global) else record.name))
        inert._arguments = () if meaning.tensor is None else (meaning.tensor,)
        _set_state(inert, meaning.state)
        return super().made(inert, place)

    def _with_appended(self, objects: Annotated, place: _Place) -> Any:
        """The other objects of the file are entries of the main one, as in their flat names."""
        main = self.copied(objects.tensor, place)
        if not objects.state:
            return main
        whole = main if isinstance(main, dict) else {"object": main}
        self.later(partial(self.fill, whole, objects.state, place))
        return whole


def _omegaconf_content(record: Record) -> Any:
    """The plain data inside one of OmegaConf's nodes, which Hydra's configs are. UNKNOWN for any other record."""
    state = (fields(record.state) or {}) if record.name.startswith("omegaconf.") else {}
    return state.get("_val", state.get("_content", values.UNKNOWN))


def _length(value: Any) -> int:
    return len(value) if isinstance(value, dict | list | tuple) else 0


def _autograd(record: Record) -> tuple[bool, bool]:
    """Whether a tensor is a Parameter, and whether it requires a gradient."""
    name, arguments = record.name, record.arguments
    is_parameter = "parameter" in name
    if name.endswith(_SUBCLASS_CALLS):
        name, arguments = arguments[0], arguments[2]
    if is_parameter:
        return True, len(arguments) < 2 or arguments[1] is True
    return False, isinstance(name, str) and name.endswith(("_v2", "_v3")) and arguments[4:5] == (True,)


def _attributes(state: Any, owner: type) -> dict[str, Any]:
    """Those that hide no method of their owner."""
    named = fields(state) or {}
    return {str(key): value for key, value in named.items() if isinstance(key, str) and not hasattr(owner, key)}


def _inert(record: Record) -> Inert:
    inert = Inert(str(record.name) or "object", record.arguments)
    inert._items, inert._entries = record.items or [], record.entries or {}
    match record.name, record.arguments:
        case "copyreg._reconstructor", (Global() as name, _, base_value):
            inert._class_name, inert._arguments = str(name), () if base_value is None else (base_value,)
    if isinstance(record.function, Record):
        vars(inert)["_function"] = record.function
    if record.keywords:
        vars(inert)["_keywords"] = record.keywords
    _set_state(inert, record.state)
    return inert


def _set_state(inert: Inert, state: Any) -> None:
    """A state that is no dict of attributes, as a class's own `__getstate__` may give, is the attribute `_state`."""
    named = fields(state)
    if named is not None and all(isinstance(key, str) for key in named):
        vars(inert).update((str(key), value) for key, value in named.items())
    elif state is not None:
        vars(inert)["_state"] = state
