"""Raw bytes beside a shape and a dtype, which is how classes that we don't know tend to pickle an array."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tensorsmith.base.layout import MAX_RANK, Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, from_typestr
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.pytorch.embedded import Binary
from tensorsmith.formats.pytorch.numpy_dtypes import is_dtype, numpy_dtype
from tensorsmith.sources.source import Absent

MOST_FIELDS = 16  # a container with more is a collection of things, and not one array
_HARMLESS_FIELDS = ("name", "device", "requires_grad")  # they can't change what the bytes mean
_UNKNOWN_LAYOUT = (
    "it is raw bytes with a shape and a dtype, beside other fields that may change their order or meaning. "
    "Load it with the library that wrote it, and save it as a NumPy array"
)


class RawArray(NamedTuple):
    tensor: Tensor
    data: int  # the position of the field that has the bytes
    description: tuple[int, ...]  # those of the fields that the tensor makes redundant. None do if it can't be read


def _as_dtype(value: Any) -> tuple[DType, bool] | None:
    """With whether it is big-endian. From NumPy's own dtype, a name such as `torch.float32`, or `<f4`."""
    if is_dtype(value):
        dtype, big_endian = numpy_dtype(value)
    elif isinstance(value, str):
        dtype, big_endian = DTYPES.get(value.rpartition(".")[2]) or from_typestr(value), value.startswith(">")
    else:
        return None
    return None if dtype.kind == "opaque" or dtype.block_size > 1 else (dtype, big_endian)


def _is_shape(value: Any) -> bool:
    if type(value) not in (tuple, list) or len(value) > MAX_RANK:
        return False
    return all(type(length) is int and length >= 0 for length in value)


def find(labels: Sequence[str | None], fields: Sequence[Any]) -> list[RawArray]:
    """The arrays among one container's fields. Their bytes must be exactly as many as shape and dtype need."""
    dtypes = {position: found for position, field in enumerate(fields) if (found := _as_dtype(field))}
    shapes = [position for position, field in enumerate(fields) if _is_shape(field)]
    found_arrays = []
    for data, field in enumerate(fields):
        if not isinstance(field, Binary):
            continue
        fitting = [
            (shape, dtype)
            for shape in shapes
            for dtype in dtypes
            if 0 < field.storage.size == dtypes[dtype][0].nbytes(prod(fields[shape]))
        ]
        if fitting:
            shape, dtype = fitting[0]
            found_arrays.append(_array(labels, fields, data, shape, dtype, *dtypes[dtype]))
    return found_arrays


def _array(
    labels: Sequence[str | None],
    fields: Sequence[Any],
    data: int,
    shape: int,
    spelling: int,
    dtype: DType,
    big_endian: bool,
) -> RawArray:
    """`data`, `shape` and `spelling` are positions among the fields."""
    others = [position for position in range(len(fields)) if position not in (data, shape, spelling)]
    description: tuple[int, ...]
    if len(fields) == 5 and (shape, spelling, data) == (1, 2, 4) and is_dtype(fields[2]):
        # An ndarray's own state, which is (version, shape, dtype, is column-major, data).
        column_major, description = bool(fields[3]), (0, 1, 2, 3)
    elif all(labels[position] in _HARMLESS_FIELDS for position in others):
        # With no field for an order, it is that of Python's buffers and of `tobytes()`.
        column_major, description = False, (shape, spelling)
    else:
        return RawArray(Tensor(Absent(dtype, _UNKNOWN_LAYOUT), Layout.row_major(as_shape(fields[shape]))), data, ())
    storage = fields[data].storage
    tensor = stored_tensor(storage, 0, dtype, fields[shape], column_major=column_major, big_endian=big_endian)
    return RawArray(tensor, data, description)
