"""A structured array, such as the nodes of scikit-learn's trees, as a tensor for each field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.formats.pytorch import numpy_dtypes
from tensorsmith.formats.pytorch.records import Record
from tensorsmith.sources.computed import Operand, Output, computed
from tensorsmith.sources.source import Absent
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import Storage

_STEPS_OF_A_FIELD = 20


def not_numbers(dtype: DType, layout: Layout) -> Tensor:
    return Tensor(Absent(dtype, f"it is a NumPy array of {dtype.name!r}, which is not a type of number"), layout)


def by_field(storage: Storage, dtype: Record, items: Layout, steps: limits.Budget) -> Any:
    """A dict of tensors, and of such dicts. `items` counts whole items, and the storage has all of them."""
    return _part(storage, dtype, _in_bytes(items, numpy_dtypes.item_bytes(dtype)), steps)


def _in_bytes(items: Layout, item_bytes: int) -> Layout:
    return Layout(items.shape, tuple(stride * item_bytes for stride in items.strides))


def _part(storage: Storage, record: Record, starts: Layout, steps: limits.Budget) -> Any:
    """`starts` gives the first byte of each item."""
    steps.spend(_STEPS_OF_A_FIELD)
    if subarray := numpy_dtypes.subarray(record):
        base, shape = subarray
        inner = _in_bytes(Layout.row_major(as_shape(shape)), numpy_dtypes.item_bytes(base))
        starts = Layout(as_shape(starts.shape + inner.shape), starts.strides + inner.strides, starts.offset)
        return _part(storage, base, starts, steps)
    parts = {}
    for name in numpy_dtypes.field_names(record):
        field, offset = numpy_dtypes.field(record, name)
        parts[name] = _part(storage, field, starts._replace(offset=starts.offset + offset), steps)
    return parts or _numbers(storage, *numpy_dtypes.numpy_dtype(record), starts)


def _numbers(storage: Storage, dtype: DType, big_endian: bool, starts: Layout) -> Tensor:
    if dtype.kind == "opaque":
        return not_numbers(dtype, Layout.row_major(starts.shape))
    if not starts.size:
        return Tensor(Stored(storage, dtype), Layout.row_major(starts.shape))
    width = dtype.block_bytes
    every_byte = Layout((*starts.shape, width), (*starts.strides, 1), starts.offset)
    data = storage.window(every_byte.span.start, len(every_byte.span))
    if all(stride % width == 0 for stride in starts.strides):
        strides = tuple(stride // width for stride in starts.strides)
        return Tensor(Stored(data, dtype, big_endian=big_endian), Layout(starts.shape, strides))
    # The items are packed, so that no stride in elements leads from one to the next.
    tile = (1,) * len(starts.shape)
    raw = Operand(Tensor(Stored(data, DTYPES["uint8"]), every_byte._replace(offset=0)), (*tile, width))
    numbers = computed(_Unpack(dtype, big_endian), [raw], Output(dtype, (*starts.shape, 1), (*tile, 1)))[0]
    return as_tensor(numbers[..., 0])


class _Unpack(NamedTuple):
    dtype: DType
    big_endian: bool

    def __call__(self, extent: Sequence[int], operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        outputs[0][:] = operands[0]
        if self.big_endian:
            kernels.swap_bytes(outputs[0], self.dtype)
