"""A Tensor's operators. Dtypes and shapes follow NumPy's rules, where a Python number takes the tensor's dtype."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorsmith.base import indexing
from tensorsmith.base.layout import Shape
from tensorsmith.dtype import DTYPES, DType, as_dtype
from tensorsmith.errors import ArgumentError, ArgumentTypeError
from tensorsmith.sources.computed import Operand, Output, computed
from tensorsmith.sources.deferred import deferred_cast, rounded, unrounded, widened
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.product import product
from tensorsmith.sources.view import View, label

Value: TypeAlias = View | complex
Operation: TypeAlias = Callable[..., Any]  # from the operator module


def result_of(operation: Operation, *values: Value) -> View:
    """It is deferred, and has the name of the first tensor that has one."""
    tensors = [value for value in values if isinstance(value, View)]
    for tensor in tensors:
        _refuse_part(tensor)
    values = tuple(widened(value) if isinstance(value, View) else value for value in values)
    dtype = _result_dtype(operation, values)
    is_double = "float64" in (dtype.name, *(unrounded(tensor).dtype.name for tensor in tensors))
    working = DTYPES["float64" if is_double else "float32"] if dtype.is_floating_point else dtype
    if operation is operator.matmul:
        result = _matrix_product(tensors[0], tensors[1], working)
    elif dtype.is_floating_point:
        result = evaluated(
            operation(*(term(value if isinstance(value, View) else value.real) for value in values)), working
        )
    else:
        result = _in_numpy(operation, values, dtype)
    result.name = next((tensor.name for tensor in tensors if tensor.name is not None), None)
    return rounded(result, dtype)


def _refuse_part(tensor: View) -> None:
    part = tensor.source.part
    if part is not None and part.scheme.decode is not None:
        raise ArgumentError(
            f"{label(tensor)} is part of a weight that is quantised with {part.scheme.label}, so arithmetic on it "
            f"would be wrong. Open the model with dequantize=True. To compute with the stored numbers, copy() it."
        )


def _result_dtype(operation: Operation, values: Sequence[Value]) -> DType:
    dtypes = {value.dtype for value in values if isinstance(value, View)}
    if all(dtype.is_floating_point for dtype in dtypes) and complex not in map(type, values):
        return common_float(dtypes)
    import numpy

    samples = [numpy.empty((0, 0), value.dtype.numpy()) if isinstance(value, View) else value for value in values]
    try:
        return as_dtype(operation(*samples).dtype)
    except TypeError as error:
        raise ArgumentTypeError(f"can't compute this with {' and '.join(sorted(map(str, dtypes)))}: {error}") from None
    except OverflowError as error:
        raise ArgumentError(f"{error}. Cast the tensor with astype() first.") from None


def common_float(dtypes: set[DType]) -> DType:
    """The widest. Two of one width, such as float16 and bfloat16, meet in float32."""
    width = max(dtype.itemsize for dtype in dtypes)
    widest = [dtype for dtype in dtypes if dtype.itemsize == width]
    return widest[0] if len(widest) == 1 else DTYPES["float32"]


def _matrix_product(left: View, right: View, dtype: DType) -> View:
    """A vector counts as a row on the left, and as a column on the right."""
    if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2 and left.shape[-1] == right.shape[0]):
        raise ArgumentError(
            f"can't multiply the shapes {left.shape} and {right.shape}: @ takes matrices and vectors, "
            f"with as many columns on the left as rows on the right"
        )
    result = product(left if left.ndim == 2 else left[None], right if right.ndim == 2 else right[:, None], dtype)
    return result[slice(None) if left.ndim == 2 else 0, slice(None) if right.ndim == 2 else 0]


class _InNumPy(NamedTuple):
    """For integers, which floats would round, and for booleans and complex numbers."""

    operation: Operation
    numbers: tuple[complex | None, ...]  # for each of its arguments. None for a tensor
    dtype: DType  # of the tensors and of the result

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        import numpy

        arrays = (numpy.frombuffer(operand, self.dtype.numpy()) for operand in operands)
        with numpy.errstate(all="ignore"):
            result = self.operation(*(next(arrays) if number is None else number for number in self.numbers))
        numpy.frombuffer(outputs[0], self.dtype.numpy())[:] = result


def _in_numpy(operation: Operation, values: Sequence[Value], dtype: DType) -> View:
    tensors = [deferred_cast(value, dtype) for value in values if isinstance(value, View)]
    shape = indexing.common_shape([tensor.shape for tensor in tensors])
    tile = (1,) * len(shape)
    kernel = _InNumPy(operation, tuple(None if isinstance(value, View) else value for value in values), dtype)
    operands = [Operand(View(tensor.source, indexing.broadcast(tensor.layout, shape)), tile) for tensor in tensors]
    return computed(kernel, operands, Output(dtype, shape, tile))[0]
