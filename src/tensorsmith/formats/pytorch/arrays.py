"""The arrays of NumPy, JAX and the standard library, and NumPy's scalars, as a pickle records them."""

from __future__ import annotations

import struct
from typing import Any

from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, from_typestr
from tensorsmith.engines import kernels
from tensorsmith.formats.base import stored_tensor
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


def is_dtype(value: Any) -> bool:
    return isinstance(value, Record) and value.name == "numpy.dtype"


def numpy_dtype(record: Record) -> tuple[DType, bool]:
    """The dtype, and whether it is big-endian. ml_dtypes' types are pickled by their class."""
    code = record.arguments[0]
    dtype = DTYPES.get(code.removeprefix("ml_dtypes."))
    if dtype is None or dtype.block_size > 1:  # ml_dtypes doesn't pack
        dtype = from_typestr(code)
    return dtype, record.state[1] == ">"


def _array(dtype_record: Record, shape: Any, column_major: bool, data: Any, rebuilder: Rebuilder) -> Tensor | list[Any]:
    if isinstance(data, list) and dtype_record.arguments[0].startswith("O"):
        return data  # of objects, which may hold tensors
    dtype, big_endian = numpy_dtype(dtype_record)
    layout = Layout.row_major(as_shape(shape))
    if dtype.kind == "opaque":
        return Tensor(Absent(dtype, f"it is a NumPy array of {dtype.name!r}, which is not a type of number"), layout)
    storage = rebuilder.stored_bytes(data, dtype.nbytes(layout.size))
    if storage.size != dtype.nbytes(layout.size):
        return Tensor(Broken(dtype, f"its {storage.size:,} bytes don't match its shape and dtype"), layout)
    return stored_tensor(storage, 0, dtype, layout.shape, column_major=column_major, big_endian=big_endian)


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


def jax_array(rebuilder: Rebuilder, record: Record) -> Any:
    """(function, arguments, state, flags), of which the first three are how NumPy would pickle it."""
    function, arguments, state = record.arguments[:3]
    in_numpy = Record(function, arguments)
    in_numpy.state = state
    return rebuilder.meaning(in_numpy)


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


def scalar(rebuilder: Rebuilder, record: Record) -> Any:
    dtype_record, data = record.arguments
    dtype, big_endian = numpy_dtype(dtype_record)
    if dtype.name.startswith("O"):
        return data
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
