"""A Tensor's operators. Dtypes and shapes follow NumPy's rules, where a Python number takes the tensor's dtype."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsmith.base import indexing
from tensorsmith.dtype import DTYPES, DType, as_dtype
from tensorsmith.errors import ArgumentError, ArgumentTypeError
from tensorsmith.sources.cast import require_castable
from tensorsmith.sources.chain import Chain, continued
from tensorsmith.sources.computed import constant
from tensorsmith.sources.deferred import deferred_cast, rounded, unrounded, widened
from tensorsmith.sources.expression import Expression, Opcode, term
from tensorsmith.sources.product import held_if_vector, product
from tensorsmith.sources.source import Source, sources_under
from tensorsmith.sources.view import View, label

Value: TypeAlias = View | complex
Operation: TypeAlias = Callable[..., Any]  # from the operator module

_MOST_DEPTH = 80  # of Sources. Reading takes up to ten of Python's thousand frames for each
_MOST_REPEATS = 5000  # of results that are computed again, which each step such as `x = x @ x` doubles


def result_of(operation: Operation, *values: Value) -> View:
    """It is deferred, and has the name of the first tensor that has one."""
    tensors = [value for value in values if isinstance(value, View)]
    for tensor in tensors:
        _refuse_part(tensor)
    values = tuple(widened(value) if isinstance(value, View) else value for value in values)
    try:
        dtype = _result_dtype(operation, values)
        working = _working_dtype(dtype, tensors)
        if operation is operator.matmul:
            result = _matrix_product(tensors[0], tensors[1], working)
        else:
            expression = operation(*(_term(value, working) for value in values))
            result = Chain(expression, working, indexing.common_shape([tensor.shape for tensor in tensors])).view()
    except OverflowError as error:
        raise ArgumentError(f"{error}. Use a smaller number, or cast the tensor with astype() first.") from None
    result.name = next((tensor.name for tensor in tensors if tensor.name is not None), None)
    return rounded(result, dtype)


def _refuse_part(tensor: View) -> None:
    part = tensor.source.part
    if part is not None and part.scheme.decode is not None:
        raise ArgumentError(
            f"{label(tensor)} is part of a weight that is quantised with {part.scheme.label}, so arithmetic on it "
            f"would be wrong. Open the model with dequantize=True. To compute with the stored numbers, copy() it."
        )


def _refuse_unwieldy(tensor: View) -> None:
    seen: set[Source] = set()
    repeats = 0
    for depth, source in sources_under(tensor.source):
        repeats += bool(source.inputs) and source in seen
        seen.add(source)
        if depth > _MOST_DEPTH or repeats > _MOST_REPEATS:
            raise ArgumentError(
                f"{label(tensor)} is deferred through too many products, views and casts of earlier results. "
                f"Every few steps, copy() the result, or save it and open that."
            )


def _result_dtype(operation: Operation, values: Sequence[Value]) -> DType:
    dtypes = {value.dtype for value in values if isinstance(value, View)}
    if all(dtype.is_floating_point for dtype in dtypes) and complex not in map(type, values):
        return _common_float(dtypes)
    import numpy

    try:
        samples = [numpy.empty((0, 0), value.dtype.numpy()) if isinstance(value, View) else value for value in values]
        return as_dtype(operation(*samples).dtype)
    except TypeError as error:
        raise ArgumentTypeError(f"can't compute this with {' and '.join(sorted(map(str, dtypes)))}: {error}") from None


def _common_float(dtypes: set[DType]) -> DType:
    """The widest. Two of one width, such as float16 and bfloat16, meet in float32."""
    width = max(dtype.itemsize for dtype in dtypes)
    widest = [dtype for dtype in dtypes if dtype.itemsize == width]
    return widest[0] if len(widest) == 1 else DTYPES["float32"]


def _working_dtype(result: DType, tensors: Sequence[View]) -> DType:
    if result.name == "complex32":
        return DTYPES["complex64"]
    if not result.is_floating_point:
        return result
    names = {result.name, *(unrounded(tensor).dtype.name for tensor in tensors)}
    return DTYPES["float64" if "float64" in names else "float32"]


def _term(value: Value, working: DType) -> Expression:
    if not isinstance(value, View):
        return _number(value, working)
    tensor = unrounded(value)
    if steps := continued(tensor, working):
        return steps
    require_castable(tensor.source, working, tensor.name)
    _refuse_unwieldy(tensor)
    # The native kernel casts as it loads.
    return Expression(Opcode.LOAD, view=tensor if working.is_floating_point else deferred_cast(tensor, working))


def _number(value: complex, working: DType) -> Expression:
    if working.is_floating_point:
        return term(value.real)
    import numpy

    return Expression(Opcode.LOAD, view=constant(numpy.array(value, working.numpy()).tobytes(), working)[0])


def _matrix_product(left: View, right: View, dtype: DType) -> View:
    """A vector counts as a row on the left, and as a column on the right."""
    if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2 and left.shape[-1] == right.shape[0]):
        raise ArgumentError(
            f"can't multiply the shapes {left.shape} and {right.shape}: @ takes matrices and vectors, "
            f"with as many columns on the left as rows on the right"
        )
    for factor in (left, right):
        _refuse_unwieldy(factor)
    index = tuple(0 if factor.ndim == 1 else slice(None) for factor in (left, right))
    left = left[None] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    return held_if_vector(product(left, right, dtype))[index]
