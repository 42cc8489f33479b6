"""What stands in for an object whose class was never imported."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from reprlib import Repr, recursive_repr
from typing import Any

MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where an nn.Module keeps what look like its attributes
_READING_METHODS = ("keys", "values", "items", "get")
_MOST_SHOWN = 40


class Inert:
    """An object as its pickle describes it. Its attributes are read as usual, and `vars()` gives them all.

    `_class_name` is what would have been called, with `_arguments`. They are None if the pickle only names a class or a
    function. `_items` and `_entries` are what it would hold as a list and as a dict, and can be indexed.
    """

    __slots__ = ("__dict__", "_arguments", "_class_name", "_entries", "_items")

    def __init__(self, class_name: str, arguments: tuple[Any, ...] | None = ()) -> None:
        self._class_name = class_name
        self._arguments = arguments
        self._items: list[Any] = []
        self._entries: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Inert.__slots__:  # which copying asks for, before the slots are set
            raise AttributeError(name)
        if self._entries and name in _READING_METHODS:
            return getattr(self._entries, name)
        for table in (self._entries, *map(vars(self).get, MODULE_TABLES)):
            if isinstance(table, dict) and name in table:
                return table[name]
        if name == "value" and len(self._arguments or ()) == 1:  # an enum's
            return self[0]
        if name == "state_dict" and "_modules" in vars(self):
            return lambda: OrderedDict(_state_of(self, ""))
        hint = ". tensorsmith.open() gives its tensors under their state dict's names" if name == "state_dict" else ""
        raise AttributeError(
            f"the file has no attribute {name!r} for this {self._class_name}, and no code is loaded{hint}"
        )

    def _content(self) -> Any:
        return self._entries or self._items or self._arguments or {}

    def __getitem__(self, key: Any) -> Any:
        return self._content()[key]

    def __len__(self) -> int:
        return len(self._content())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        yield from self._content()

    @recursive_repr()
    def __repr__(self) -> str:
        if self._arguments is None:
            return f"<inert {self._class_name}>"
        parts = [_brief(each) for each in self._arguments[:_MOST_SHOWN]]
        parts += [_brief(each) for each in (self._items, self._entries) if each]
        parts += [f"{name}={_brief(value)}" for name, value in vars(self).items()]
        shown = parts if len(parts) <= _MOST_SHOWN else [*parts[:_MOST_SHOWN], "..."]
        return f"<inert {self._class_name}({', '.join(shown)})>"


def _state_of(module: Inert, prefix: str) -> Iterator[tuple[str, Any]]:
    """As `nn.Module.state_dict` gives it, unless the class has a method or hooks of its own for that."""
    parameters, buffers, modules = (vars(module).get(table) or {} for table in MODULE_TABLES)
    unsaved = vars(module).get("_non_persistent_buffers_set") or ()
    for name, tensor in (*parameters.items(), *buffers.items()):
        if tensor is not None and name not in unsaved:
            yield f"{prefix}{name}", tensor
    for name, child in modules.items():
        if isinstance(child, Inert):
            yield from _state_of(child, f"{prefix}{name}.")


class _Brief(Repr):
    """Objects refer to each other, so those inside another are only named."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 60

    def repr_instance(self, value: Any, level: int) -> str:
        if isinstance(value, Inert):
            return f"<inert {value._class_name}>"
        if isinstance(value, dict):
            return self.repr_dict(value, level)
        if getattr(value, "ndim", 0):
            return f"<{value.dtype} {list(value.shape)}>"
        return super().repr_instance(value, level)


_brief = _Brief().repr
