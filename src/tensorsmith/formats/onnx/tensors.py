"""Where the values of one ONNX tensor lie: in raw bytes, in a field of numbers, or in another file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from tensorsmith.base.layout import MAX_RANK, Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.errors import FormatError, StorageError
from tensorsmith.formats.base import Input, stored_tensor
from tensorsmith.formats.protobuf import BYTES, FIXED32, FIXED64, VARINT, Field, Wire
from tensorsmith.formats.protobuf_values import (
    Repeated,
    Run,
    add_run,
    of_unknown_type,
    of_wrong_size,
    raw_tensor,
    repeated_tensor,
)
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import Storage

# The fields of TensorProto.
_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOATS, _INT32S, _INT64S, _DOUBLES, _UINT64S = 4, 5, 7, 10, 11
_WIRES = {_FLOATS: FIXED32, _INT32S: VARINT, _INT64S: VARINT, _DOUBLES: FIXED64, _UINT64S: VARINT}
_FIELD_OF = {
    **dict.fromkeys(("float32", "complex64"), _FLOATS),
    **dict.fromkeys(("float64", "complex128"), _DOUBLES),
    **dict.fromkeys(("uint32", "uint64"), _UINT64S),
    "int64": _INT64S,
}
_DTYPE_NAMES = {
    **dict(enumerate(("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string"))),
    **dict(enumerate(("bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"), 9)),
    **dict(enumerate(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"), 17)),
    **dict(enumerate(("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"), 23)),
}


def pairs(wire: Wire, entries: Iterable[Field]) -> dict[str, str]:
    """From StringStringEntryProtos."""
    grouped = (wire.grouped(entry, 1, 2) for entry in entries)
    return {wire.text(*key): wire.text(*value) for key, value in grouped}


class Tensors:
    """Each method takes a message, and gives a name and a tensor."""

    def __init__(self, source: Input, wire: Wire) -> None:
        self._source, self._wire = source, wire
        self._side_files: dict[str, Storage] = {}
        self._shared: dict[tuple[str, int, DType, Layout], Tensor] = {}

    def _layout(self, dims: Iterable[Field]) -> Layout:
        lengths = (length for field in dims for length in self._wire.integers(field))
        return Layout.row_major(as_shape(tuple(islice(lengths, MAX_RANK + 1))))

    def dense(self, message: Field, name: str = "") -> tuple[str, Tensor]:
        fields, runs = defaultdict[int, list[Field]](list), defaultdict[int, list[Run]](list)
        for field in self._wire.fields(message):
            if field.number in _WIRES and field.wire in (BYTES, _WIRES[field.number]):
                self._wire.steps.spend()
                add_run(runs[field.number], field, self._wire.steps)
            elif field.number in (_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION):
                self._wire.steps.spend(3)
                fields[field.number].append(field)
        name, layout = name or self._wire.text(*fields[_NAME]), self._layout(fields[_DIMS])
        code, is_external = (fields[number][-1].value if fields[number] else 0 for number in (_DATA_TYPE, _LOCATION))
        kind = _DTYPE_NAMES.get(code, f"onnx_type_{code}")
        if kind not in DTYPES:
            return name, of_unknown_type(opaque(kind), layout)
        dtype = DTYPES[kind]
        if fields[_SEGMENT]:
            return name, Tensor(Absent(dtype, "it is one segment of a tensor, and those aren't joined"), layout)
        if layout.size % dtype.block_size:  # ONNX pads the last block, so the file isn't at fault
            return name, Tensor(Absent(dtype, f"its shape {layout.shape} ends inside a block of {dtype}"), layout)
        if is_external:
            return name, self._external(pairs(self._wire, fields[_EXTERNAL]), dtype, layout)
        if fields[_RAW]:
            raw = fields[_RAW][-1]
            return name, raw_tensor(self._source.storage, raw.start, raw.stop, dtype, layout)
        number = _FIELD_OF.get(kind, _INT32S)
        return name, repeated_tensor(self._source.storage, name, runs[number], _WIRES[number], dtype, layout)

    def sparse(self, message: Field, name: str = "") -> tuple[str, Tensor]:
        values, dims = self._wire.grouped(message, 1, 3)
        name, held = self.dense(values[-1], name)
        absent = Absent(held.dtype, "it is a sparse ONNX tensor, and those are listed but not read")
        return name, Tensor(absent, self._layout(dims))

    def listed(self, attribute: Field, name: str, number: int, kind: str, *, is_scalar: bool) -> tuple[str, Tensor]:
        """For a constant whose values are the attribute's own field `number`."""
        fields = (field for field in self._wire.fields(attribute) if field.number == number)
        if kind not in DTYPES:
            length = () if is_scalar else (sum(1 for _ in fields),)
            return name, of_unknown_type(opaque(kind), Layout.row_major(length))
        runs, wire = list[Run](), _WIRES[_FIELD_OF[kind]]
        for field in fields:
            add_run(runs, field, self._wire.steps)
        shape = () if is_scalar else (Repeated(self._source.storage, runs, wire).count(),)
        return name, repeated_tensor(self._source.storage, name, runs, wire, DTYPES[kind], Layout.row_major(shape))

    def _external(self, where: dict[str, str], dtype: DType, layout: Layout) -> Tensor:
        location, offset = where.get("location", ""), int(where.get("offset") or 0)
        if where.get("length") and int(where["length"]) != dtype.nbytes(layout.size):
            return of_wrong_size(dtype, layout, int(where["length"]))
        try:
            if location not in self._side_files:
                if not (file := self._source.child(location)).exists:
                    raise FormatError(f"{location!r} is missing. Put that file beside the model")
                self._side_files[location] = file.storage
            self._side_files[location].require(offset, dtype.nbytes(layout.size))
        except (FormatError, StorageError) as error:
            cause = str(error).removeprefix(f"{self._source.path}: ").rstrip(".")
            return Tensor(Broken(dtype, f"its data is external, and {cause}"), layout)
        tensor = stored_tensor(self._side_files[location], offset, dtype, layout.shape)
        return self._shared.setdefault((location, offset, dtype, layout), tensor)
