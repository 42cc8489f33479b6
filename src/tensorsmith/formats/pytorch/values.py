"""The calls in a pickle that make a harmless value, such as a path, a date or a NumPy scalar.

Each value is made by a constructor that is listed here, from plain arguments. None is looked up by the pickle's name.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from tensorsmith.base.layout import as_shape
from tensorsmith.core.nesting.tree import PLAIN, TorchValue
from tensorsmith.formats.pytorch.numpy_dtypes import is_dtype, numpy_dtype
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Global, Record

UNKNOWN = object()
NUMPY_SCALAR = "core.multiarray.scalar"  # as its name ends, in NumPy 1 and 2
_TORCH_DTYPE = re.compile(r"torch\.(bool|q?u?int\d+(x\d)?|b?float\d+(_\w+)?|complex\d+)", re.ASCII)
_ARGUMENTS = PLAIN | {timedelta, timezone}
_LARGEST_SIZE = 1 << 63

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    **{f"datetime.{kind.__name__}": kind for kind in (date, datetime, time, timedelta, timezone)},
}
for _module in ("pathlib", "pathlib._local"):
    for _pure in (PurePosixPath, PureWindowsPath):
        _CONSTRUCTORS[f"{_module}.{_pure.__name__}"] = _pure
        # Another system's path can only be a pure one here.
        _CONSTRUCTORS[f"{_module}.{_pure.__name__.removeprefix('Pure')}"] = Path if isinstance(Path(), _pure) else _pure


def torch_dtype(name: Global) -> TorchValue | None:
    found = _TORCH_DTYPE.fullmatch(name)
    return found and TorchValue(found[1])


def value_of(record: Record, rebuilder: Rebuilder, converted: Callable[[Any], Any]) -> Any:
    """UNKNOWN unless the record is one of these calls, in its usual form. `converted` gives an argument's value."""
    if record.name.startswith("numpy."):
        return _numpy_value(record, rebuilder)
    if record.name in _CONSTRUCTORS:
        return _constructed(_CONSTRUCTORS[record.name], list(map(converted, record.arguments)), rebuilder)
    match record.name, record.arguments:
        case "builtins.bytearray", _:
            return _loaded_bytes(record, rebuilder)
        case "torch.Size", (tuple() | list() as lengths,) if all(map(_is_length, lengths)):
            return TorchValue("Size", tuple(lengths))
        case "torch.device", (str() as kind, *index) if len(index) < 2 and all(map(_is_length, index)):
            return TorchValue("device", (str(kind), *index))
    return UNKNOWN


def _loaded_bytes(pickled: Any, rebuilder: Rebuilder) -> bytearray:
    storage = rebuilder.stored_bytes(pickled)
    rebuilder.steps.header_bytes.spend(storage.size)
    return bytearray(storage.read(0, storage.size))


def _is_length(value: Any) -> bool:
    return type(value) is int and abs(value) < _LARGEST_SIZE


def _constructed(constructor: Callable[..., Any], arguments: list[Any], rebuilder: Rebuilder) -> Any:
    if not all(type(argument) in _ARGUMENTS for argument in arguments):
        return UNKNOWN
    rebuilder.steps.spend(sum(len(argument) for argument in arguments if type(argument) is str) // 8)
    try:
        return constructor(*arguments)
    except (TypeError, ValueError, OverflowError):
        return UNKNOWN


def _numpy_value(record: Record, rebuilder: Rebuilder) -> Any:
    """A dtype, a scalar or an array of text. An array of numbers is a tensor."""
    if is_dtype(record):
        dtype = _dtype(record)
        return UNKNOWN if dtype is None else dtype
    if record.name.endswith(NUMPY_SCALAR):
        dtype = _dtype(record.arguments[0])
        return UNKNOWN if dtype is None else dtype.type(rebuilder.meaning(record))
    match record.name.rpartition(".")[2], record.arguments, record.state:
        case "_reconstruct", _, (_, shape, pickled_dtype, is_column_major, data):
            order = "F" if is_column_major else "C"
        case "_frombuffer", (data, pickled_dtype, shape, "C" | "F" as order), _:
            pass
        case _:
            return UNKNOWN
    dtype = _dtype(pickled_dtype)
    if dtype is None or dtype.kind not in "US" or not dtype.itemsize:
        return UNKNOWN
    import numpy

    array: Any = numpy.frombuffer(_loaded_bytes(data, rebuilder), dtype)
    return array.reshape(as_shape(shape), order=order)


def _dtype(record: Any) -> Any:
    """None unless it is a type of number or of text. Nothing else of its state is trusted."""
    if not is_dtype(record):
        return None
    import numpy

    dtype, is_big_endian = numpy_dtype(record)
    if re.fullmatch(r"[US][0-9]{1,8}", dtype.name):
        return numpy.dtype(f"{'>' if is_big_endian else '<'}{dtype.name}")
    if dtype.kind in ("opaque", "quantized"):
        return None
    return dtype.numpy().newbyteorder(">") if is_big_endian else dtype.numpy()
