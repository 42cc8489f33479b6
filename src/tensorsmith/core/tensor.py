"""The one Tensor: a View, with the methods that read, change and share it.

The modules behind most of them are imported on first use, since no command needs them to start.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from tensorsmith.base import indexing
from tensorsmith.base.layout import ShapeLike
from tensorsmith.base.scope import Closeable, Handle
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.engines import engine_for, kernels
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.dlpack import BufferExporter
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.cast import Overflow, as_overflow
from tensorsmith.sources.deferred import deferred_reshape, rearranged, requested_cast
from tensorsmith.sources.source import Closed
from tensorsmith.sources.view import View, label, spread
from tensorsmith.streaming.reading import computed, computed_from, materialized, to_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tensor(View, BufferExporter, Handle):
    """An n-dimensional array, stored in a file or in memory.

    A stored tensor is read-only, and operations on it read nothing until values are asked for.
    In memory, views share memory, and arithmetic, `astype`, `copy` and `copy_rows` compute at once.
    """

    __slots__ = ()

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """A view where the strides allow one, and otherwise a copy. One length may be -1."""
        result = deferred_reshape(self, indexing.resolved_shape(spread(shape), self.size))
        return result if result.source is self.source else computed(self, result)

    # New tensors

    def copy(self) -> Tensor:
        """A row-major copy in memory. This is how a stored tensor is read."""
        return computed(self, self) if self.memory else materialized(self)

    def to(self, device: str) -> Tensor:
        """The tensor in a device's memory: itself if it is there, and otherwise a copy with the same owner."""
        owner = self.memory.owner if self.memory else None
        engine = engine_for(device, getattr(owner, "engine", CPU))
        return self if self.memory and self.device == engine.device else materialized(self, engine, owner)

    def astype(self, dtype: DTypeLike, *, overflow: Overflow = "error", copy: bool = True) -> Tensor:
        """Round to nearest, ties to even. With `copy=False`, a tensor of that dtype already is shared."""
        cast = requested_cast(self, as_dtype(dtype), as_overflow(overflow))
        return cast if cast.source is self.source and not copy else computed(self, cast)

    def copy_rows(self, ranges: Iterable[Sequence[SupportsIndex]]) -> Tensor:
        """The half-open (start, stop) ranges of the first axis, in the order given."""
        starts, counts = indexing.row_ranges(self.shape, ranges)
        row = prod(self.shape[1:])
        if row % self.dtype.block_size:
            raise ArgumentError(
                f"the rows of {label(self)} end inside blocks of {self.dtype}. Cast it with astype() first."
            )
        shape = (sum(counts), *self.shape[1:])
        return computed(self, rearranged(self, [n * row for n in starts], [n * row for n in counts], shape))

    # Arithmetic. On stored tensors a chain of it is computed as it is read, and rounded once.

    def __add__(self, other: Tensor | complex) -> Tensor:
        return _arithmetic(operator.add, self, other)

    def __radd__(self, other: complex) -> Tensor:
        return _arithmetic(operator.add, other, self)

    def __sub__(self, other: Tensor | complex) -> Tensor:
        return _arithmetic(operator.sub, self, other)

    def __rsub__(self, other: complex) -> Tensor:
        return _arithmetic(operator.sub, other, self)

    def __mul__(self, other: Tensor | complex) -> Tensor:
        return _arithmetic(operator.mul, self, other)

    def __rmul__(self, other: complex) -> Tensor:
        return _arithmetic(operator.mul, other, self)

    def __truediv__(self, other: Tensor | complex) -> Tensor:
        return _arithmetic(operator.truediv, self, other)

    def __rtruediv__(self, other: complex) -> Tensor:
        return _arithmetic(operator.truediv, other, self)

    def __neg__(self) -> Tensor:
        return _arithmetic(operator.neg, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return _arithmetic(operator.matmul, self, other) if isinstance(other, Tensor) else NotImplemented

    # Changing it

    def __setitem__(self, index: indexing.Index, value: object) -> None:
        """The value is broadcast, and cast with overflow as an error."""
        from tensorsmith.core import assignment

        assignment.write(self[index], value)

    def assign(self, other: object) -> Self:
        """Copy in the values of a tensor of the same shape and dtype. Every view of this memory sees them."""
        from tensorsmith.core import assignment
        from tensorsmith.exchange import intake

        other = intake.as_view(other, self.dtype if isinstance(other, list | tuple | int | float) else None)
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise ArgumentError(
                f"can't assign {other.dtype} {other.shape} to {self.dtype} {self.shape}. "
                f"To cast and broadcast, write tensor[...] = other."
            )
        assignment.write(self, other)
        return self

    def swap(self, other: Tensor) -> Self:
        """Exchange what the two handles stand for. No data moves."""
        if not isinstance(other, Tensor):
            raise ArgumentError(f"a tensor can swap only with another, not with {type(other).__name__}")
        self.source, other.source = other.source, self.source
        self.layout, other.layout = other.layout, self.layout
        self.name, other.name = other.name, self.name
        return self

    def _resources(self) -> Sequence[Closeable]:
        return [self.memory or self]

    def close(self) -> None:
        """Free its memory now, for all its views. A stored tensor has none, and only this handle closes."""
        if self.memory:
            self.memory.close()
        else:
            self.source = Closed(self.dtype)

    # Values

    def item(self, *index: SupportsIndex | tuple[SupportsIndex, ...]) -> Any:
        """One element, by its index or its row-major position."""
        from tensorsmith.core import values

        return values.item(self, index)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def tolist(self) -> Any:
        from tensorsmith.core import values

        return values.nested_values(self)

    def tobytes(self) -> bytes:
        """Row-major and little-endian."""
        return to_bytes(self)

    def serialize(self) -> dict[str, Any]:
        """`value` (flat and row-major), `shape` and `dtype`. A complex number is a pair."""
        from tensorsmith.core import values

        return values.serialize(self)

    @staticmethod
    def deserialize(record: Mapping[str, Any], dtype: DTypeLike | None = None) -> Tensor:
        """From `serialize()`, or from either of Burn's forms. `dtype` casts, or stands in for a missing one."""
        from tensorsmith.core import values

        return as_tensor(values.deserialize(record, dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.deserialize, ({"bytes": self.tobytes(), "shape": self.shape, "dtype": self.dtype.name},)

    def __str__(self) -> str:
        from tensorsmith.core import values

        return values.printed(self)

    def __repr__(self) -> str:
        from tensorsmith.core import values

        if self.memory and self.memory.is_open and kernels.can_decode(self.dtype):
            return f"Tensor({values.printed(self, 'Tensor(')}, shape={self.shape}, dtype={self.dtype})"
        name = "" if self.name is None else f"{self.name!r} "
        state = "stored" if self.memory is None else "in memory" if self.memory.is_open else "closed"
        return f"<Tensor {name}{self.dtype} {list(self.shape)}, {state}>"

    # Comparing

    def equals(self, other: object, *, equal_nan: bool = False) -> bool:
        """Whether shapes and values are exactly equal. The dtypes may differ."""
        from tensorsmith.core import assertions

        return assertions.equals(self, other, equal_nan=equal_nan)

    def assert_approx_eq(self, other: object, precision: float) -> None:
        """Raise AssertionError unless |a - b| <= 10^-precision everywhere. NaN matches NaN."""
        from tensorsmith.core import assertions

        assertions.assert_close(self, other, rtol=0, atol=10.0 ** min(308, -precision))

    # Sharing memory with other libraries

    def numpy(self) -> NDArray[Any]:
        """Without a copy where possible. For a stored tensor the array is read-only, and maps the file."""
        from tensorsmith.exchange import export

        return export.to_numpy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        from tensorsmith.exchange import export

        return export.to_numpy(self, copy)  # NumPy applies the dtype itself

    def __buffer__(self, flags: int, /) -> memoryview:
        from tensorsmith.exchange import export

        return export.to_memoryview(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from tensorsmith.exchange import export

        return export.to_dlpack(self, dl_device, stream, versioned=bool(max_version and max_version[0] >= 1), copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from tensorsmith.exchange import export

        return export.cuda_array_interface(self)


def as_tensor(view: View) -> Tensor:
    return view if isinstance(view, Tensor) else Tensor(view.source, view.layout, view.name, view.history)


def _arithmetic(operation: Callable[..., Any], *values: Tensor | complex) -> Tensor:
    """An array or a scalar of NumPy's is left to NumPy, which reads the tensor and gives an array."""
    if not all(isinstance(value, Tensor) or type(value) in (bool, int, float, complex) for value in values):
        return NotImplemented  # type: ignore[no-any-return]  # only operators call this
    from tensorsmith.core.arithmetic import result_of

    tensors = [value for value in values if isinstance(value, Tensor)]
    return computed_from(tensors, as_tensor(result_of(operation, *values)))
