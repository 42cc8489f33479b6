"""A checkpoint and its tree, from the nested object that a caller would give to `torch.save`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.nesting.inert import Inert
from tensorsmith.core.nesting.tree import CONTAINERS, PLAIN, Copier, Leaf, TorchValue
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.exchange.intake import as_view

_VALUES = (bytearray, complex, range, slice, date, datetime, time, timedelta, timezone)
_NUMPY_VALUE_KINDS = "USMm"  # text, bytes and times: arrays that are no tensors, and hold no objects


def taken_in(value: object) -> Checkpoint:
    """Its tensors share the caller's memory."""
    intake = _Intake()
    tree = intake.run(value, "")
    return Checkpoint(intake.tensors.items(), {}, Origin(nested=lambda: tree), Scope())


class _Intake(Copier):
    """A place is a flat name."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Tensor] = {}
        self._by_memory: dict[Hashable, Tensor] = {}
        self._torch: Any = sys.modules.get("torch")
        self._numpy: Any = sys.modules.get("numpy")

    def beneath(self, place: str, key: Any) -> str:
        label = str(key) if type(key) in PLAIN or type(key) is tuple else "key"
        return f"{place}.{label}" if place else label

    def made(self, value: Any, place: str) -> Any:
        if type(value) in (*CONTAINERS, Inert):
            return super().made(value, place)
        if isinstance(value, Checkpoint):
            return super().made(dict(value.items()), place)
        if type(value) in _VALUES or isinstance(value, PurePath) or self._is_numpy_value(value):
            return value
        if self._torch and (known := _torch_value(self._torch, value)):
            return known
        if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
            return super().made(self._leaf(value, place or "tensor"), place)
        return super().made(_as_inert(value, place), place)

    def _is_numpy_value(self, value: Any) -> bool:
        if self._numpy is None:
            return False
        if isinstance(value, self._numpy.generic | self._numpy.dtype):
            return True
        return type(value) is self._numpy.ndarray and value.dtype.kind in _NUMPY_VALUE_KINDS

    def _leaf(self, value: Any, name: str) -> Leaf:
        try:
            tensor = as_tensor(as_view(value))
        except ArgumentError as error:
            raise ArgumentError(f"{name!r} is not a tensor: {error}") from error
        if tensor.memory:  # a state dict has a new object for each name of a tied weight
            address = tensor.data_ptr if tensor.size else id(value)
            memory = tensor.device, address, tensor.dtype, tensor.shape, tensor.strides
            tensor = self._by_memory.setdefault(memory, tensor)
        if name in self.tensors:
            name = f"{name} #{len(self.tensors)}"
        self.tensors[name] = tensor
        if self._torch and isinstance(value, self._torch.Tensor):
            is_parameter = isinstance(value, self._torch.nn.Parameter)
            return Leaf((name,), "parameter" if is_parameter else "tensor", value.requires_grad, vars(value), id(value))
        is_array = self._numpy and isinstance(value, self._numpy.ndarray)
        return Leaf((name,), "array" if is_array else "tensor", identity=id(value))


def _torch_value(torch: Any, value: Any) -> TorchValue | None:
    if isinstance(value, torch.Size):
        return TorchValue("Size", tuple(value))
    if isinstance(value, torch.device):
        return TorchValue("device", (value.type,) if value.index is None else (value.type, value.index))
    return TorchValue(str(value).removeprefix("torch.")) if isinstance(value, torch.dtype) else None


def _as_inert(value: Any, place: str) -> Inert:
    """For an object that is all data. Its children are still the caller's."""
    inert = Inert(f"{type(value).__module__}.{type(value).__qualname__}")
    if isinstance(value, Enum):
        inert._arguments = (value.value,)
    elif isinstance(value, str):  # as `torch.__version__` is
        inert._arguments = (str.__str__(value),)
    elif isinstance(value, tuple):
        inert._arguments = tuple(value)
    elif isinstance(value, list):
        inert._items = list(value)
    elif isinstance(value, Mapping):
        inert._entries = dict(value)
    elif isinstance(value, Namespace | SimpleNamespace):
        vars(inert).update(vars(value))
    elif is_dataclass(value) and not isinstance(value, type):
        vars(inert).update((field.name, getattr(value, field.name)) for field in fields(value))
    else:
        advice = "its state_dict()" if hasattr(value, "state_dict") else "its data as a dict"
        what = repr(place) if place else "the object"
        raise ArgumentError(f"{what} is a {inert._class_name}, which only its own code could load. Give {advice}.")
    return inert
