"""The one Tensor: a Source and a Layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from tensorsmith import core, views
from tensorsmith.core.cast import Overflow, as_overflow
from tensorsmith.core.memory import Buffer, Memory
from tensorsmith.core.rearranged import Rearranged
from tensorsmith.core.scope import Closeable, Handle
from tensorsmith.core.source import Closed, Location, Source
from tensorsmith.dtype import DType, DTypeLike, as_dtype
from tensorsmith.engines import engine_for, kernels
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.dlpack import BufferExporter
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.layout import Layout, Shape, ShapeLike

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tensor(BufferExporter, Handle):
    """An n-dimensional array, stored in a file or in memory.

    A stored tensor is read-only, and operations on it read nothing until values are asked for.
    In memory, views share memory, and `astype`, `copy` and `copy_rows` compute at once.
    """

    __slots__ = ("history", "layout", "name", "source")

    def __init__(self, source: Source, layout: Layout, name: str | None = None, history: tuple[str, ...] = ()) -> None:
        self.source = source
        self.layout = layout
        self.name = name
        self.history = history  # what transforms did to it, for the plan of a dry run

    # What it is

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """In elements, not bytes."""
        return self.layout.strides

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        """Of a dense copy, whatever the strides."""
        return self.source.dtype.nbytes(self.layout.size)

    @property
    def itemsize(self) -> int | float:
        return self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.layout.is_contiguous

    @property
    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    # Where it is

    @property
    def location(self) -> Location | None:
        """Its place in a file. None if it is in memory, or computed as it is read."""
        return self.source.location(self.layout)

    @property
    def memory(self) -> Buffer | None:
        """The buffer that its views share. None for a stored tensor."""
        return self.source.buffer if isinstance(self.source, Memory) else None

    @property
    def device(self) -> str:
        return self.memory.device if self.memory else CPU.device

    @property
    def stream(self) -> int | None:
        return self.memory.stream if self.memory else None

    @property
    def data_ptr(self) -> int | None:
        """The address of the first element. None for a stored tensor."""
        memory = self.memory
        return memory.engine.address(memory.block) + self.dtype.nbytes(self.layout.offset) if memory else None

    # Views

    def __getitem__(self, index: views.Index) -> Tensor:
        return view_of(self, views.indexed(self.layout, index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def slice(self, starts: ShapeLike, stops: ShapeLike) -> Tensor:
        """The box from `starts` up to `stops`. A negative number leaves that end open."""
        return view_of(self, views.boxed(self.layout, starts, stops))

    def broadcast_to(self, shape: ShapeLike) -> Tensor:
        """A read-only view, as in NumPy."""
        view = view_of(self, views.broadcast(self.layout, shape))
        if self.memory:
            view.source = Memory(self.memory, self.dtype, readonly=True)
        return view

    def transpose(self, *axes: ShapeLike | None) -> Tensor:
        """Axis i of the result is axis `axes[i]`. Without any, the order is reversed."""
        order = range(self.ndim)[::-1] if not axes or axes[0] is None else _spread(axes)
        return view_of(self, views.permuted(self.layout, order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """A view where the strides allow one, and otherwise a copy. One length may be -1."""
        result = core.deferred.deferred_reshape(self, views.resolved_shape(_spread(shape), self.size))
        return result if result.source is self.source else self._computed(result)

    # New tensors

    def _computed(self, deferred: Tensor) -> Tensor:
        """Work on a stored tensor stays deferred. In memory it is done now, for the same owner."""
        memory = self.memory
        return deferred if memory is None else core.reading.materialized(deferred, memory.engine, memory.owner)

    def copy(self) -> Tensor:
        """A row-major copy in memory. This is how a stored tensor is read."""
        return self._computed(self) if self.memory else core.reading.materialized(self)

    def to(self, device: str) -> Tensor:
        """The tensor in a device's memory: itself if it is there, and otherwise a copy with the same owner."""
        owner = self.memory.owner if self.memory else None
        engine = engine_for(device, getattr(owner, "engine", CPU))
        return self if self.memory and self.device == engine.device else core.reading.materialized(self, engine, owner)

    def astype(self, dtype: DTypeLike, *, overflow: Overflow = "error", copy: bool = True) -> Tensor:
        """Round to nearest, ties to even. With `copy=False`, a tensor of that dtype already is shared."""
        cast = core.deferred.deferred_cast(self, as_dtype(dtype), as_overflow(overflow))
        return cast if cast.source is self.source and not copy else self._computed(cast)

    def copy_rows(self, ranges: Iterable[Sequence[SupportsIndex]]) -> Tensor:
        """The half-open (start, stop) ranges of the first axis, in the order given."""
        starts, counts = views.row_ranges(self.shape, ranges)
        row = prod(self.shape[1:])
        if row % self.dtype.block_size:
            raise ArgumentError(
                f"the rows of {label(self)} end inside blocks of {self.dtype}. Cast it with astype() first."
            )
        source = Rearranged(self.source, self.layout, [n * row for n in starts], [n * row for n in counts])
        return self._computed(Tensor(source, Layout.row_major((sum(counts), *self.shape[1:])), self.name))

    # Changing it

    def __setitem__(self, index: views.Index, value: object) -> None:
        """The value is broadcast, and cast with overflow as an error."""
        core.assignment.write(self[index], value)

    def assign(self, other: object) -> Self:
        """Copy in the values of a tensor of the same shape and dtype. Every view of this memory sees them."""
        other = core.intake.asarray(other, self.dtype if isinstance(other, list | tuple | int | float) else None)
        if (other.shape, other.dtype) != (self.shape, self.dtype):
            raise ArgumentError(
                f"can't assign {other.dtype} {other.shape} to {self.dtype} {self.shape}. "
                f"To cast and broadcast, write tensor[...] = other."
            )
        core.assignment.write(self, other)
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
        return core.values.item(self, index)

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
        return core.values.nested_values(self)

    def tobytes(self) -> bytes:
        """Row-major and little-endian."""
        dense = self if self.is_contiguous and self.source.resident() is not None else core.reading.materialized(self)
        with core.reading.chunk_of(dense, 0, self.size) as data:
            return bytes(data)

    def serialize(self) -> dict[str, Any]:
        """`value` (flat and row-major), `shape` and `dtype`. A complex number is a pair."""
        return core.values.serialize(self)

    @staticmethod
    def deserialize(record: Mapping[str, Any], dtype: DTypeLike | None = None) -> Tensor:
        """From `serialize()`, or from either of Burn's forms. `dtype` casts, or stands in for a missing one."""
        return core.values.deserialize(record, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.deserialize, ({"bytes": self.tobytes(), "shape": self.shape, "dtype": self.dtype.name},)

    def __str__(self) -> str:
        return core.values.as_text(self)

    def __repr__(self) -> str:
        if self.memory and self.memory.is_open and kernels.can_decode(self.dtype):
            return f"Tensor({core.values.as_text(self, 'Tensor(')}, shape={self.shape}, dtype={self.dtype})"
        name = "" if self.name is None else f"{self.name!r} "
        state = "stored" if self.memory is None else "in memory" if self.memory.is_open else "closed"
        return f"<Tensor {name}{self.dtype} {list(self.shape)}, {state}>"

    # Comparing

    def equals(self, other: object, *, equal_nan: bool = False) -> bool:
        """Whether shapes and values are exactly equal. The dtypes may differ."""
        return core.assertions.equals(self, other, equal_nan=equal_nan)

    def assert_approx_eq(self, other: object, precision: float) -> None:
        """Raise AssertionError unless |a - b| <= 10^-precision everywhere. NaN matches NaN."""
        core.assertions.assert_close(self, other, rtol=0, atol=10.0 ** min(308, -precision))

    # Sharing memory with other libraries

    def numpy(self) -> NDArray[Any]:
        """Without a copy where possible. For a stored tensor the array is read-only, and maps the file."""
        return core.export.to_numpy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return core.export.to_numpy(self, copy)  # NumPy applies the dtype itself

    def __buffer__(self, flags: int, /) -> memoryview:
        return core.export.to_memoryview(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return core.export.to_dlpack(
            self, dl_device, stream, versioned=bool(max_version and max_version[0] >= 1), copy=copy
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return core.export.cuda_array_interface(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self.memory.engine if self.memory else CPU).dlpack_device


def _spread(arguments: tuple[ShapeLike | None, ...]) -> Any:
    """Lets a method take `(2, 3)` or `2, 3`."""
    return arguments[0] if len(arguments) == 1 else arguments


def label(tensor: Tensor) -> str:
    """What messages call it."""
    return "the tensor" if tensor.name is None else f"the tensor {tensor.name!r}"


def require_readable(tensor: Tensor) -> None:
    if problem := tensor.source.problem:
        raise FormatError(f"{label(tensor)} can't be read: {problem}")


def view_of(tensor: Tensor, layout: Layout) -> Tensor:
    if layout.in_blocks(tensor.dtype.block_size) is None:
        raise ArgumentError(
            f"this view of {label(tensor)} would split blocks of {tensor.dtype}, which hold "
            f"{tensor.dtype.block_size} elements each. Cast it with astype() first."
        )
    return Tensor(tensor.source, layout, tensor.name)
