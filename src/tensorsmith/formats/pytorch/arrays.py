"""The arrays of NumPy, JAX and the standard library, and NumPy's scalars, as a pickle records them."""

from __future__ import annotations

import struct
from math import prod
from typing import Any

from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, from_typestr, opaque
from tensorsmith.engines import kernels
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.pytorch import joblib, structured
from tensorsmith.formats.pytorch.numpy_dtypes import field_names, holds_objects, is_dtype, item_bytes, numpy_dtype
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Annotated, Record
from tensorsmith.sources.cast import values_of
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import InMemory, Storage

# By the number that `array.array` pickles. Later ones are for characters.
_MACHINE_FORMATS = (
    "u1",
    "i1",
    *(order + code for code in ("u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8") for order in "<>"),
)
_TYPECODES = dict(zip("bBhHiIqQfd", ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"), strict=True))
_STEPS_OF_A_CONTAINER = 2


def _array(dtype_record: Record, shape: Any, column_major: bool, data: Any, rebuilder: Rebuilder) -> Any:
    layout = (Layout.column_major if column_major else Layout.row_major)(as_shape(shape))
    if isinstance(data, list):
        return _objects(data, layout.shape, field_names(dtype_record), rebuilder)
    dtype, big_endian = numpy_dtype(dtype_record)
    is_structured = dtype.kind == "opaque" and field_names(dtype_record)
    if dtype.kind == "opaque" and not is_structured:
        return structured.not_numbers(dtype, layout)
    size = item_bytes(dtype_record) * layout.size if is_structured else dtype.nbytes(layout.size)
    storage = rebuilder.stored_bytes(data, size)
    if storage.size != size:
        return Tensor(Broken(dtype, f"its {storage.size:,} bytes don't match its shape and dtype"), layout)
    if is_structured:
        return structured.by_field(storage, dtype_record, layout, rebuilder.steps)
    return stored_tensor(storage, 0, dtype, layout.shape, column_major=column_major, big_endian=big_endian)


def _objects(items: list[Any], shape: Shape, names: tuple[str, ...], rebuilder: Rebuilder) -> Any:
    """As `tolist()` gives them, with a dict for an item that has fields. They are row-major whatever the array was."""
    if len(items) != prod(shape):
        raise ValueError("an array with another number of objects than its shape has")
    if names:
        rebuilder.steps.spend(len(items) * (len(names) + _STEPS_OF_A_CONTAINER))
        items = [dict(zip(names, item, strict=True)) for item in items]
    if not shape:
        return rebuilder.meaning(items[0])
    for length in reversed(shape[1:] if items else ()):
        rebuilder.steps.spend(len(items) // 8 + len(items) // length * _STEPS_OF_A_CONTAINER)
        items = [items[start : start + length] for start in range(0, len(items), length)]
    return items


def reconstructed(rebuilder: Rebuilder, record: Record) -> Any:
    """`_reconstruct`, whose state is ([version,] shape, dtype, is column-major, data).

    A subclass may add values of its own at either end, or put that whole state first among them.
    """
    state = record.state
    if not isinstance(state, tuple):
        return Annotated(None, state)
    rebuilder.steps.spend(len(state))
    own: tuple[Any, ...] = ()
    if state and isinstance(state[0], tuple) and any(map(is_dtype, state[0][:3])):
        state, own = state[0], state[1:]
    at = next((position for position, part in enumerate(state) if position and is_dtype(part)), None)
    if at is None:
        return Annotated(None, record.state)
    shape, dtype, column_major, data = state[at - 1 : at + 3]
    array = _array(dtype, shape, bool(column_major), data, rebuilder)
    own = (*state[: max(0, at - 2)], *state[at + 3 :], *own)
    if len(own) == 1 and isinstance(own[0], dict):
        return Annotated(array, own[0])
    return Annotated(array, own) if own else array


def reduced_array(rebuilder: Rebuilder, record: Record) -> Any:
    """(function, arguments, state, ...), of which the first three are how NumPy would pickle it. JAX adds flags."""
    function, arguments, state = record.arguments[:3]
    in_numpy = Record(function, arguments)
    in_numpy.state = state
    return rebuilder.meaning(in_numpy)


def dill_array(rebuilder: Rebuilder, record: Record) -> Any:
    """dill adds the attributes of a subclass."""
    array, attributes = reduced_array(rebuilder, record), record.arguments[3:]
    return Annotated(array, attributes[0]) if any(attributes) else array


def flat_buffer(rebuilder: Rebuilder, record: Record) -> Any:
    """`numpy.frombuffer(data, dtype)`"""
    if len(record.arguments) != 2 or not is_dtype(record.arguments[1]):
        return record
    dtype, big_endian = numpy_dtype(record.arguments[1])
    if dtype.kind == "opaque":
        return record
    return _vector(rebuilder.stored_bytes(record.arguments[0]), dtype, big_endian, record.state)


def _vector(storage: Storage, dtype: DType, big_endian: bool, state: Any) -> Any:
    length, remainder = divmod(storage.size, dtype.block_bytes)
    if remainder:
        raise ValueError("array data that ends inside an element")
    tensor = stored_tensor(storage, 0, dtype, (length,), big_endian=big_endian)
    return Annotated(tensor, state) if state else tensor


def standard_array(rebuilder: Rebuilder, record: Record) -> Any:
    """`array._array_reconstructor(class, type code, machine format, data)`, from protocol 3 on."""
    _, _, number, data = record.arguments
    if number not in range(len(_MACHINE_FORMATS)):
        return record
    typestr = _MACHINE_FORMATS[number]
    return _vector(rebuilder.stored_bytes(data), from_typestr(typestr), typestr.startswith(">"), record.state)


def listed_array(rebuilder: Rebuilder, record: Record) -> Any:
    """`array.array(type code, list)`, up to protocol 2. The width of a C long isn't recorded, so it gets 64 bits."""
    if len(record.arguments) != 2 or not isinstance(record.arguments[1], list):
        return record
    code, numbers = record.arguments
    code = {"l": "q", "L": "Q"}.get(code, code)
    if code not in _TYPECODES:
        return record
    rebuilder.steps.spend(len(numbers) // 8)
    storage = InMemory(rebuilder.path, struct.pack(f"<{len(numbers)}{code}", *numbers))
    return _vector(storage, from_typestr(_TYPECODES[code]), False, record.state)


def masked(rebuilder: Rebuilder, record: Record) -> tuple[Any, Tensor]:
    """`_mareconstruct`, whose state has the mask after an ordinary array's. Gives the values and the mask."""
    _, shape, dtype, column_major, data, mask = record.state[:6]
    flags = rebuilder.stored_bytes(mask, Layout.row_major(as_shape(shape)).size)
    values = _array(dtype, shape, bool(column_major), data, rebuilder)
    return values, stored_tensor(flags, 0, DTYPES["bool"], shape, column_major=bool(column_major))


def from_buffer(rebuilder: Rebuilder, record: Record) -> Any:
    """`_frombuffer` of protocol 5. Order "K" comes with the shape in storage order and a permutation."""
    data, dtype, shape, order, *rest = record.arguments
    array = _array(dtype, shape, order == "F", data, rebuilder)
    if order == "K" and rest and isinstance(array, Tensor):
        return array.transpose(rest[0])
    return array


def in_side_file(rebuilder: Rebuilder, record: Record) -> Any:
    """joblib's NDArrayWrapper and ZNDArrayWrapper."""
    if not (isinstance(record.state, dict) and isinstance(record.state.get("filename"), str)):
        return record
    problem = (
        f"joblib before 0.10 put its data in the separate file {record.state['filename']!r}, which isn't followed. "
        f"{joblib.SAVE_AGAIN}"
    )
    return Tensor(Absent(opaque("unknown"), problem), Layout((), ()))


def scalar(rebuilder: Rebuilder, record: Record) -> Any:
    dtype_record, data = record.arguments
    if not is_dtype(dtype_record):  # another library's
        return record
    if holds_objects(dtype_record):
        return rebuilder.meaning(data)
    dtype, big_endian = numpy_dtype(dtype_record)
    storage = rebuilder.stored_bytes(data)
    rebuilder.steps.spend(storage.size // 64)
    raw = storage.read(0, storage.size)
    if dtype.name.startswith("U"):
        return raw.decode("utf-32-be" if big_endian else "utf-32-le").rstrip("\0")
    if dtype.kind == "opaque":
        return raw
    value = memoryview(bytearray(raw))
    if big_endian:
        kernels.swap_bytes(value, dtype)
    return values_of(value, dtype)[0]
