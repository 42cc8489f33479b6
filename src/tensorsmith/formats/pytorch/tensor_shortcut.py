"""The shortcut for an ordinary tensor, which `torch.save` pickles as some thirty instructions.

Only a tensor's name, its storage's key and its offset are its own. The rest is its Form, of which a model has few.
"""

from __future__ import annotations

import re
import struct
from functools import cache
from typing import Any, NamedTuple

from tensorsmith.formats.pytorch import shortcuts
from tensorsmith.formats.pytorch.records import Global, Record
from tensorsmith.formats.pytorch.shortcuts import MismatchError, Shortcut, Skipped, integer_of, integers_of, text_of
from tensorsmith.formats.pytorch.storages import StorageTable, StorageView, TorchStorage

_V2, _V3 = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PATTERN = rb"""
    (?: (TEXT) PUT )?                               # the name, in a dict
    ( FETCH \(\( FETCH FETCH )                      # the function, "storage" and the storage's class
    (?: (TEXT) PUT | (FETCH) )                      # the storage's key, which is fetched if it is shared
    (?: (FETCH) | (TEXT) PUT )                      # the device
    (INTEGER) (N?) t PUT Q                          # the storage's size, and None in a legacy file
    (INTEGER)                                       # the offset
    (?: \) | (INTEGERS) PUT )                       # the shape
    (?: \) | (INTEGERS) PUT )                       # the strides
    ( [\x88\x89] FETCH ) \) R PUT                   # requires_grad, and an empty OrderedDict of hooks
    (FETCH)? t PUT R PUT                            # the dtype, if the storage has none
"""
_PUT = rb"(?: r(...\0) | \x94 )"  # from protocol 4 on, the index is implied
_MOST_PUTS = 9
_pack_indexes = [struct.Struct(f"<{count}I").pack for count in range(_MOST_PUTS + 1)]
_NEWTRUE = 0x88


@cache
def _pattern() -> re.Pattern[bytes]:
    return shortcuts.compiled(_PATTERN.replace(b"PUT", _PUT))


class Form(NamedTuple):
    function: Global
    storage_class: str
    storage_size: int
    later_arguments: tuple[Any, ...]  # from the shape on
    puts: int  # into the memo, apart from those of the name and the key
    steps: int  # instructions, apart from those of the name and the key


class TensorRecord(Record):
    """The Record of an ordinary tensor in a third of the memory. `tensor` is for the Rebuilder to keep its result."""

    __slots__ = ("form", "offset", "storage", "tensor")

    def __init__(self, form: Form, storage: TorchStorage, offset: int) -> None:
        self.function = form.function
        self.form = form
        self.storage = storage
        self.offset = offset
        self.tensor: Any = None
        self.keywords = self.state = self.items = self.entries = None

    @property
    def arguments(self) -> tuple[Any, ...]:  # type: ignore[override]
        whole = StorageView(self.storage, self.storage.dtype, 0, self.storage.size)
        return whole, self.offset, *self.form.later_arguments


def tensor_shortcuts(table: StorageTable) -> dict[str, Shortcut]:
    """For one pickle, whose storages go into `table`."""
    return dict.fromkeys((_V2, _V3), _TensorShortcut(table).read)


class _TensorShortcut:
    def __init__(self, table: StorageTable) -> None:
        self._table = table
        self._forms: dict[tuple[bytes, ...], Form] = {}  # by their instructions

    def read(self, window: bytes, at: int, index: int, stack: list[Any], memo: dict[int, Any]) -> Skipped:
        """Reads tensors for as long as they follow each other."""
        match_at, forms, storage_for, steps = _pattern().match, self._forms, self._table.storage, 0
        while match := match_at(window, at):
            (
                name_code, name_put, head, key_code, key_put, shared_key, device, new_device, device_put,
                size, view, identifier_put, offset, shape, shape_put, strides, strides_put,
                tail, hooks_put, dtype, arguments_put, tensor_put,
            ) = match.groups(b"")  # fmt: skip
            indexes = b"".join((
                name_put, key_put, device_put, identifier_put, shape_put, strides_put,
                hooks_put, arguments_put, tensor_put,
            ))  # fmt: skip
            try:
                code = head, device, new_device, size, view, shape, strides, tail, dtype
                form = forms.get(code) or forms.setdefault(code, _form(memo, *code))
                name = text_of(name_code) if name_code else None
                key = text_of(key_code) if key_code else shortcuts.fetched(shared_key, memo)
            except LookupError:
                break
            puts = form.puts + (name is not None) + (not shared_key)
            next_index = index + puts
            if indexes and indexes != _pack_indexes[puts](*range(index, next_index)):
                break
            if type(key) is not str:
                break
            storage = storage_for(key, form.storage_class, form.storage_size)
            if storage.size != form.storage_size or storage.class_name != form.storage_class:
                break

            if name is not None:
                stack.append(name)
                memo[index] = name
                index += 1
                steps += 2
            if key_code:
                memo[index] = key
                steps += 1
            record = TensorRecord(form, storage, 0 if offset == b"K\0" else integer_of(offset))
            stack.append(record)
            memo[next_index - 1] = record
            steps += form.steps + 1
            at, index = match.end(), next_index
        return Skipped(at, steps, index)


def _form(
    memo: dict[int, Any],
    head: bytes,
    device: bytes,
    new_device: bytes,
    size: bytes,
    view: bytes,
    shape: bytes,
    strides: bytes,
    tail: bytes,
    dtype: bytes,
) -> Form:
    """From the groups of the pattern. Raises a LookupError unless they are what they seem."""
    function, kind, storage_class = shortcuts.all_fetched(head, memo)
    hooks_class, *dtypes = shortcuts.all_fetched(tail + dtype, memo)
    if not all(type(name) is Global for name in (function, storage_class, hooks_class, *dtypes)):
        raise MismatchError
    if (function, kind, hooks_class) != (_V3 if dtype else _V2, "storage", "collections.OrderedDict"):
        raise MismatchError
    # The device is of no use, but must be sound.
    if device:
        shortcuts.fetched(device, memo)
    else:
        text_of(new_device)
    storage_size = integer_of(size)
    if storage_size < 0:
        raise MismatchError
    axes = integers_of(shape), integers_of(strides)
    later_arguments = (*axes, tail[0] == _NEWTRUE, Record(hooks_class, ()), *dtypes)

    # Always put are the identifier, the hooks, the arguments and the tensor.
    puts = 4 + bool(new_device) + bool(shape) + bool(strides)
    # Always there are five fetches or texts, two marks, the size, the offset, a flag, and the six of "tQ)RtR".
    steps = 16 + puts + bool(view) + len(dtypes) + sum(map(_steps_of_tuple, axes))
    return Form(function, storage_class, storage_size, later_arguments, puts, steps)


def _steps_of_tuple(values: tuple[int, ...]) -> int:
    needs_mark = len(values) > 3
    return len(values) + 1 + needs_mark
