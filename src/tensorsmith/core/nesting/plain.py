"""Turning inert objects into plain data, so that loading what we write never calls what a source named."""

from __future__ import annotations

from typing import Any

from tensorsmith.core.nesting.inert import Inert
from tensorsmith.core.nesting.tree import Copier

# They only hold attributes, and training code expects them as they were.
NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


def _is_namespace(value: Inert) -> bool:
    has_only_attributes = value._arguments == () and not value._items and not value._entries
    return value._class_name in NAMESPACES and has_only_attributes


class Simplifier(Copier):
    """Leaves no Inert but a namespace."""

    def __init__(self) -> None:
        super().__init__()
        self.classes: set[str] = set()  # of the objects that it changed

    def made(self, value: Any, place: Any) -> Any:
        if not isinstance(value, Inert) or _is_namespace(value):
            return super().made(value, place)
        self.classes.add(value._class_name)
        return self.copied(_data_of(value), place)


def _data_of(value: Inert) -> Any:
    """An enum's value, a named tuple's items, a class's name, or a dict of attributes."""
    arguments, items, entries, attributes = value._arguments, value._items, value._entries, vars(value)
    if arguments is None:
        return value._class_name
    if arguments and not (items or entries or attributes):
        return arguments[0] if len(arguments) == 1 else arguments
    if items and not (arguments or entries or attributes):
        return items
    others = {name: part for name, part in (("_arguments", arguments), ("_items", items)) if part}
    # A dict with attributes for keys, such as an EasyDict, has each value in both places.
    if any(entries[key] is not attributes[key] for key in entries.keys() & attributes.keys()):
        return others | {"_entries": entries} | attributes
    return others | entries | attributes
