"""A pickled `numpy.dtype`: a call with a code such as "f4", and a state.

The state is (version, byte order, subarray, names, fields, item size, alignment, flags). A subarray is (dtype, shape),
each field is (dtype, offset), and the item size is -1 where the code gives it.
"""

from __future__ import annotations

from typing import Any

from tensorsmith.dtype import DTYPES, DType, from_typestr
from tensorsmith.formats.pytorch.records import Record

_HAS_OBJECTS = 1  # among the flags
_STRING_DTYPE = "._convert_to_stringdtype_kwargs"  # how NumPy 2's strings of any length are pickled


def is_dtype(value: Any) -> bool:
    return isinstance(value, Record) and value.name == "numpy.dtype"


def numpy_dtype(record: Record) -> tuple[DType, bool]:
    """The dtype, and whether it is big-endian. ml_dtypes' types are pickled by their class."""
    code = record.arguments[0]
    dtype = DTYPES.get(code.removeprefix("ml_dtypes."))
    if dtype is None or dtype.block_size > 1:  # ml_dtypes doesn't pack
        dtype = from_typestr(code)
    byte_order = code[:1] if record.state is None else record.state[1]
    return dtype, byte_order == ">"


def holds_objects(record: Record) -> bool:
    """Whether its items refer to Python's objects, so that an array of them has no bytes to save."""
    return bool(record.state[7] & _HAS_OBJECTS) if is_dtype(record) else record.name.endswith(_STRING_DTYPE)


def item_bytes(record: Record) -> int:
    size: int = record.state[5]
    return size if size >= 0 else int(record.arguments[0][1:])


def subarray(record: Record) -> tuple[Record, Any] | None:
    """The dtype and shape of a field that is an array itself."""
    found: tuple[Record, Any] | None = record.state[2]
    return found


def field_names(record: Record) -> tuple[str, ...]:
    """Empty unless it is structured."""
    return tuple(record.state[3] or ())


def field(record: Record, name: str) -> tuple[Record, int]:
    """Its dtype, and its offset in bytes."""
    dtype, offset = record.state[4][name][:2]
    return dtype, offset
