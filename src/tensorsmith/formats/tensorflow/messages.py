"""What all of TensorFlow's files share: its dtypes, and its messages for a shape, a slice and a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.errors import some_of
from tensorsmith.formats.protobuf import BYTES, FIXED32, FIXED64, VARINT, WIDTHS, Field, Wire, decoded
from tensorsmith.formats.protobuf_values import Repeated, Run, add_run, of_unknown_type, raw_tensor, repeated_tensor
from tensorsmith.formats.unlisted import Unlisted
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import InMemory

FORMAT = "tensorflow"
WHOLE_AXIS = -1  # as the length of a slice
Extents: TypeAlias = list[tuple[int, int]]  # a start and a length for each axis

# By their codes. The quantised types (11 to 13, 15 and 16) are plain integers, whose ranges are other tensors.
_DTYPE_NAMES = {
    **dict(enumerate(("float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64"), 1)),
    **dict(enumerate(("bool", "int8", "uint8", "int32", "bfloat16", "int16", "uint16", "uint16", "complex128"), 10)),
    **dict(enumerate(("float16", "resource", "variant", "uint32", "uint64", "float8_e5m2", "float8_e4m3fn"), 19)),
    **dict(enumerate(("float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4", "uint4", "int2"), 26)),
    **dict(enumerate(("uint2", "unpacked_float4_e2m1fn"), 32)),
}
_NOT_NUMBERS = ("string", "resource", "variant")
# The fields of TensorProto. Its values are raw bytes, or else in the field of their dtype.
_DTYPE, _SHAPE, _RAW, _INTS, _HALVES, _FLOAT8S = 1, 2, 4, 7, 13, 18
_FIELD_OF = {"float32": 5, "float64": 6, "complex64": 9, "int64": 10, "bool": 11, "complex128": 12}
_FIELD_OF |= {"float16": _HALVES, "bfloat16": _HALVES, "uint32": 16, "uint64": 17}
_WIRES = {5: FIXED32, 6: FIXED64, 9: FIXED32, 12: FIXED64} | dict.fromkeys((_INTS, 10, 11, _HALVES, 16, 17), VARINT)


def dtype_of(code: int) -> DType:
    name = _DTYPE_NAMES.get(code, f"tensorflow_type_{code}")
    return DTYPES.get(name) or opaque(name)


def has_no_numbers(dtype: DType) -> bool:
    """Such entries are left out, with a note. Numbers of a type that we lack are listed, and stop a conversion."""
    return dtype.name in _NOT_NUMBERS


def without_numbers(names: Sequence[str], data: Mapping[str, Tensor]) -> list[str]:
    """The note, if one is needed."""
    return [Unlisted.of(f"the strings and other values that aren't numbers: {some_of(names)}", data)] if names else []


def _axes(message: bytes, number: int, steps: limits.Budget) -> list[dict[int, int]]:
    """The numbers in each of the messages that have this field number."""
    _, contents = decoded(message, steps)
    return [decoded(axis, steps)[0] for axis in contents.get(number, ())]


def shape_of(message: bytes, steps: limits.Budget) -> Shape:
    """From a TensorShapeProto."""
    return as_shape([axis.get(1, 0) for axis in _axes(message, 2, steps)])


def extents_of(message: bytes, steps: limits.Budget) -> Extents:
    """From a TensorSliceProto."""
    return [(axis.get(1, 0), axis.get(2, WHOLE_AXIS)) for axis in _axes(message, 1, steps)]


def box_of(extents: Extents, shape: Shape) -> tuple[Shape, Shape]:
    """The corner and the shape of a slice."""
    lengths = [whole if length == WHOLE_AXIS else length for (_, length), whole in zip(extents, shape, strict=True)]
    return tuple(start for start, _ in extents), as_shape(lengths)


class TensorProto:
    def __init__(self, wire: Wire, message: Field, name: str) -> None:
        self._wire, self._name = wire, name
        self._fields: dict[int, Field] = {}
        self._runs = defaultdict[int, list[Run]](list)
        for field in wire.fields(message):
            if field.number in _WIRES and field.wire in (BYTES, _WIRES[field.number]):
                add_run(self._runs[field.number], field, wire.steps)
            elif field.number in (_DTYPE, _SHAPE, _RAW, _FLOAT8S):
                self._fields[field.number] = field
        self._raw = self._fields.get(_RAW) or self._fields.get(_FLOAT8S)

    def constant(self) -> Tensor:
        """With its own dtype and shape. The last value given stands for all that follow, and no value for zeros."""
        dtype = dtype_of(self._fields[_DTYPE].value)
        shape = shape_of(self._wire.content(self._fields[_SHAPE]), self._wire.steps) if _SHAPE in self._fields else ()
        if dtype.kind == "opaque":
            return of_unknown_type(dtype, Layout.row_major(shape))
        count, size = self._count(dtype), Layout.row_major(shape).size
        if count >= size or _RAW in self._fields:
            return self.values(dtype, shape)
        if count == 0:
            zero = InMemory(self._wire.storage.path, bytes(dtype.block_bytes))
            return Tensor(Stored(zero, dtype), Layout(shape, (0,) * len(shape), 0))
        given = self.values(dtype, (count,))
        rest = Tensor(given.source, Layout((size - count,), (0,), count - 1))
        return as_tensor(deferred_reshape(joined([given, rest]), shape))

    def _count(self, dtype: DType) -> int:
        if self._raw:
            return (self._raw.stop - self._raw.start) // dtype.block_bytes
        runs, wire = self._numbers(dtype)
        if wire in WIDTHS and all(run.packed for run in runs):
            return sum(run.stop - run.start for run in runs) // dtype.block_bytes
        return Repeated(self._wire.storage, runs, wire).count() // (2 if dtype.kind == "complex" else 1)

    def _numbers(self, dtype: DType) -> tuple[list[Run], int]:
        """With their wire type."""
        number = _FIELD_OF.get(dtype.name, _INTS)
        return self._runs[number], _WIRES[number]

    def values(self, dtype: DType, shape: Shape) -> Tensor:
        """All of which must be there."""
        storage, layout = self._wire.storage, Layout.row_major(shape)
        if self._raw:
            return raw_tensor(storage, self._raw.start, self._raw.stop, dtype, layout)
        runs, wire = self._numbers(dtype)
        return repeated_tensor(storage, self._name, runs, wire, dtype, layout)
