"""A tensor's elements as Python values and as text."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from tensorsmith.base.layout import as_integers, as_shape, unravel
from tensorsmith.dtype import DTYPES, NUMPY_DTYPES, DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError, BoundsError
from tensorsmith.exchange.export import to_numpy
from tensorsmith.exchange.intake import as_view
from tensorsmith.sources.cast import values_of
from tensorsmith.sources.deferred import deferred_cast, widened
from tensorsmith.sources.view import View
from tensorsmith.streaming.reading import materialized, to_bytes

_PRINTED_WHOLE = 1000  # NumPy's thresholds
_EDGE = 3


def flat_values(tensor: View) -> list[Any]:
    tensor = widened(tensor)
    return values_of(memoryview(to_bytes(tensor)), tensor.dtype)


def item(tensor: View, given: tuple[Any, ...]) -> Any:
    index = as_integers(given[0] if len(given) == 1 else given)
    if not index and tensor.size != 1:
        raise BoundsError(f"a tensor of shape {tensor.shape} is not a single value, so an index is needed")
    if len(index) <= 1 and tensor.ndim != len(index):  # a row-major position, as in NumPy
        position = index[0] if index else 0
        if not -tensor.size <= position < tensor.size:
            raise BoundsError(f"position {position} is out of range for {tensor.size:,} elements")
        index = unravel(position % tensor.size, tensor.shape)
    if len(index) != tensor.ndim:
        raise BoundsError(f"the index {index} doesn't match the shape {tensor.shape}")
    return flat_values(widened(tensor)[index])[0]


def nested_values(tensor: View) -> Any:
    values = flat_values(tensor)
    for axis in reversed(range(tensor.ndim)):
        length = tensor.shape[axis]
        values = [values[row * length : (row + 1) * length] for row in range(prod(tensor.shape[:axis]))]
    return values[0]


def serialize(tensor: View) -> dict[str, Any]:
    values = flat_values(tensor)
    if tensor.dtype.kind == "quantized":
        tensor = widened(tensor)
    if tensor.dtype.kind == "complex":
        values = [[value.real, value.imag] for value in values]
    return {"value": values, "shape": list(tensor.shape), "dtype": tensor.dtype.name}


def deserialize(record: Mapping[str, Any], dtype: DTypeLike | None) -> View:
    if not isinstance(record, Mapping) or "shape" not in record or not ("value" in record or "bytes" in record):
        raise ArgumentError("a serialised tensor is a mapping with 'shape', and 'value' or 'bytes'")
    shape, spelling = as_shape(record["shape"]), record.get("dtype")
    is_burn_bool = isinstance(spelling, Mapping) and "Bool" in spelling
    if is_burn_bool:
        spelling = "uint32" if record["dtype"]["Bool"] == "U32" else "uint8"
    spelling = "float32" if spelling == "Flex32" else spelling or dtype
    stored = None if spelling is None else as_dtype(spelling)
    try:
        if "value" not in record:
            if stored is None or isinstance(record["bytes"], int):
                raise ValueError("'bytes' must be a sequence, and needs a dtype")
            data: object = bytearray(record["bytes"])
        elif stored is not None and stored.kind == "complex":
            data = [complex(*pair) if isinstance(pair, list | tuple) else pair for pair in record["value"]]
        else:
            data = record["value"]
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the serialised tensor is malformed: {error}") from error
    tensor = as_view(data, stored, shape=shape)
    return as_view(tensor, dtype or ("bool" if is_burn_bool else None))


def _edges(tensor: View, axis: int = 0) -> Any:
    """An array with the ends of each long axis, and one element between them that printing leaves out."""
    import numpy

    if axis == tensor.ndim:
        return to_numpy(tensor if tensor.memory else materialized(tensor))
    if tensor.shape[axis] <= 2 * _EDGE:
        return _edges(tensor, axis + 1)
    ends = (tensor[(*[slice(None)] * axis, end)] for end in (slice(_EDGE + 1), slice(-_EDGE, None)))
    return numpy.concatenate([_edges(end, axis + 1) for end in ends], axis)


def printed(tensor: View, prefix: str = "") -> str:
    """As NumPy prints it. Only what is shown is read."""
    import numpy

    if tensor.dtype.name not in NUMPY_DTYPES:
        tensor = deferred_cast(tensor, DTYPES["complex64" if tensor.dtype.kind == "complex" else "float32"])
    is_long = tensor.size > _PRINTED_WHOLE
    array = _edges(tensor, 0 if is_long else tensor.ndim)
    threshold, separator = 0 if is_long else _PRINTED_WHOLE, ", " if prefix else " "
    if not prefix and not tensor.ndim:
        return str(array)
    return numpy.array2string(array, threshold=threshold, edgeitems=_EDGE, separator=separator, prefix=prefix)
