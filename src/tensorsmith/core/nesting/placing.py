"""Following a flat name into a tree: to find a subtree, and to put a tensor where its name says."""

from __future__ import annotations

import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.nesting.inert import MODULE_TABLES, Inert
from tensorsmith.core.nesting.tree import DROPPED, PLAIN, Copier, Leaf
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.view import tie_key

_SEPARATORS = re.compile(r"[./]")  # HDF5 names are paths


def _labelled(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            parts = key if type(key) is tuple else (key,)
            if all(type(part) in PLAIN for part in parts):
                yield str(key), child
    elif isinstance(value, list | tuple | deque):
        yield from ((str(position), child) for position, child in enumerate(value))
    elif isinstance(value, Inert):
        tables = map(vars(value).get, MODULE_TABLES)
        for part in (value._arguments, value._items, value._entries, vars(value), *tables):
            if not isinstance(part, Inert):
                yield from _labelled(part)


class Paths:
    """Leads through a tree, whose keys may have dots of their own."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._children: dict[int, dict[str, Any]] = {}  # by id() of a value in the tree

    def children(self, value: Any) -> dict[str, Any]:
        """By their labels in flat names."""
        if id(value) not in self._children:
            self._children[id(value)] = dict(_labelled(value))
        return self._children[id(value)]

    def along(self, name: str) -> Iterator[tuple[Any, str]]:
        """From the top down, each value whose path is a prefix of the name, with the rest of the name."""
        value = self._tree
        while True:
            yield value, name
            children = self.children(value)
            ends = [found.start() for found in _SEPARATORS.finditer(name) if name[: found.start()] in children]
            if not ends:
                return
            value, name = children[name[: ends[-1]]], name[ends[-1] + 1 :]


def subtree(tree: Any, root: str) -> Any:
    """What is under a path, which may end inside a dict's keys. DROPPED if there is nothing."""
    paths = Paths(tree)
    for value, rest in reversed(list(paths.along(root))):
        if rest in paths.children(value):
            return paths.children(value)[rest]
        if isinstance(value, dict) and (entries := _entries_under(value, rest)):
            return _like(value, entries, rest)
    return DROPPED


def _entries_under(entries: dict[Any, Any], path: str) -> dict[str, Any]:
    starts = (f"{path}.", f"{path}/")
    return {key[len(path) + 1 :]: each for key, each in entries.items() if type(key) is str and key.startswith(starts)}


def _like(whole: dict[Any, Any], entries: dict[str, Any], path: str) -> dict[str, Any]:
    """Part of a state dict gets its part of `_metadata`, which has each module's version by its path."""
    if type(whole) is not OrderedDict:
        return entries
    part, versions = OrderedDict(entries), vars(whole).get("_metadata")
    if isinstance(versions, dict):
        own = {"": versions[path]} if path in versions else {}
        vars(part)["_metadata"] = OrderedDict(own | _entries_under(versions, path))
    return part


class _Binder(Copier):
    """Leaves each leaf one name, of a tensor that the checkpoint has."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self.bound: set[str] = set()

    def made(self, value: Any, place: Any) -> Any:
        if not isinstance(value, Leaf):
            return super().made(value, place)
        names = [name for name in value.names if name in self._checkpoint]
        if not names:
            return DROPPED
        for name in names[1:]:
            if tie_key(self._checkpoint[name]) != tie_key(self._checkpoint[names[0]]):
                raise ArgumentError(
                    f"{self._checkpoint.where}{names[0]!r} and {name!r} are one entry of a shared container, and would "
                    f"now differ. Let the patterns match both."
                )
        self.bound.update(names)
        return super().made(replace(value, names=(names[0],)), place)


def placed(tree: Any, checkpoint: Checkpoint) -> Any:
    """The tree with exactly the checkpoint's tensors. One that is new goes into the deepest dict on its path."""
    binder = _Binder(checkpoint)
    tree = binder.run(tree)
    tree = {} if tree is DROPPED else tree
    paths = Paths(tree)
    for name in checkpoint:
        if name not in binder.bound:
            _insert(name, paths, checkpoint.where)
    return tree


def _insert(name: str, paths: Paths, where: str) -> None:
    homes = [(value, key) for value, key in paths.along(name) if isinstance(value, dict)]
    if not homes:
        raise ArgumentError(f"{where}the nested object has no dict that the new name {name!r} could go into")
    home, key = homes[-1]
    # An Inert there is a tensor subclass, whose parts have been decoded.
    if key in home and not isinstance(home[key], Inert):
        raise ArgumentError(f"{where}the new name {name!r} is taken by another value of the nested object")
    home[key] = Leaf((name,))
