"""The one Tensor: a Source and a Layout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tensorsmith import views
from tensorsmith.core.cast import Cast, Overflow, as_overflow
from tensorsmith.core.executor import Executor
from tensorsmith.core.memory import Buffer, Memory
from tensorsmith.core.rearranged import Rearranged
from tensorsmith.core.scope import Scope
from tensorsmith.core.source import Location, Source
from tensorsmith.dtype import DType, DTypeLike, as_dtype
from tensorsmith.engines.base import Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.layout import Layout, Shape, ShapeLike

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tensor:
    """An n-dimensional array, stored in a file or in memory.

    A stored tensor is read-only, and operations on it read nothing until values are asked for.
    In memory, views share memory, and `astype`, `copy` and `copy_rows` compute at once.
    """

    __slots__ = ("layout", "name", "source")

    def __init__(self, source: Source, layout: Layout, name: str | None = None) -> None:
        self.source = source
        self.layout = layout
        self.name = name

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

    # Views

    def _view(self, layout: Layout) -> Tensor:
        if layout.in_blocks(self.dtype.block_size) is None:
            raise ArgumentError(
                f"this view of {label(self)} would split blocks of {self.dtype}, which hold "
                f"{self.dtype.block_size} elements each. Cast it with astype() first."
            )
        return Tensor(self.source, layout, self.name)

    def __getitem__(self, index: views.Index) -> Tensor:
        return self._view(views.indexed(self.layout, index))

    def transpose(self, *axes: ShapeLike | None) -> Tensor:
        """Axis i of the result is axis `axes[i]`. Without any, the order is reversed."""
        order = range(self.ndim)[::-1] if not axes or axes[0] is None else _spread(axes)
        return self._view(views.permuted(self.layout, order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """A view where the strides allow one, and otherwise a copy. One length may be -1."""
        result = deferred_reshape(self, views.resolved_shape(_spread(shape), self.size))
        return result if result.source is self.source else self._computed(result)

    # New tensors

    def _computed(self, deferred: Tensor) -> Tensor:
        """Work on a stored tensor stays deferred. In memory it is done now, for the same owner."""
        memory = self.memory
        return deferred if memory is None else materialized(deferred, memory.engine, memory.owner)

    def copy(self) -> Tensor:
        """A row-major copy in memory. This is how a stored tensor is read."""
        return self._computed(self) if self.memory else materialized(self)

    def astype(self, dtype: DTypeLike, *, overflow: Overflow = "error", copy: bool = True) -> Tensor:
        """Round to nearest, ties to even. With `copy=False`, a tensor of that dtype already is shared."""
        cast = deferred_cast(self, as_dtype(dtype), as_overflow(overflow))
        return cast if cast.source is self.source and not copy else self._computed(cast)

    # Values

    def numpy(self) -> NDArray[Any]:
        """Without a copy where possible. For a stored tensor the array is read-only, and maps the file."""
        from tensorsmith.core import export

        return export.to_numpy(self)

    def tobytes(self) -> bytes:
        """Row-major and little-endian."""
        dense = self if self.layout.is_contiguous and self.source.resident() is not None else materialized(self)
        with chunk_of(dense, 0, self.size) as data:
            return bytes(data)


def _spread(arguments: tuple[ShapeLike | None, ...]) -> Any:
    """Lets a method take `(2, 3)` or `2, 3`."""
    return arguments[0] if len(arguments) == 1 else arguments


def label(tensor: Tensor) -> str:
    """What messages call it."""
    return "the tensor" if tensor.name is None else f"the tensor {tensor.name!r}"


def require_readable(tensor: Tensor) -> None:
    if problem := tensor.source.problem:
        raise FormatError(f"{label(tensor)} can't be read: {problem}")


def _in_order(tensor: Tensor) -> Source:
    """A source of the tensor's elements in row-major order."""
    return Rearranged(tensor.source, tensor.layout, [0], [tensor.size])


def deferred_reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """A view, or else a reordering that happens as the result is read."""
    if (layout := views.reshaped(tensor.layout, shape)) is not None:
        return tensor._view(layout)
    return Tensor(_in_order(tensor), Layout.row_major(shape), tensor.name)


def unpaired(source: Source, blocks: Layout) -> Tensor:
    """From a layout that counts blocks, as torch's does for float4, to one that counts elements on the last axis."""
    size = source.dtype.block_size
    if size == 1:
        return Tensor(source, blocks)
    strides = (*(size * stride for stride in blocks.strides), 1)
    tensor = Tensor(source, Layout((*blocks.shape, size), strides, size * blocks.offset))
    return deferred_reshape(tensor, (*blocks.shape[:-1], size * blocks.shape[-1])) if blocks.shape else tensor


def deferred_cast(tensor: Tensor, dtype: DType, overflow: Overflow = "error") -> Tensor:
    """A cast that happens as the result is read, even in memory."""
    if dtype.name == tensor.dtype.name:
        return Tensor(tensor.source, tensor.layout, tensor.name)
    if tensor.size % dtype.block_size:
        raise ArgumentError(
            f"{label(tensor)} has {tensor.size:,} elements, but {dtype} packs them {dtype.block_size} to a block"
        )
    if dtype.block_size > 1:  # blocks are made of neighbours in the result, and count from its start
        return Tensor(
            Cast(_in_order(tensor), dtype, overflow, label(tensor)),
            Layout.row_major(tensor.shape),
            tensor.name,
        )
    return Tensor(Cast(tensor.source, dtype, overflow, label(tensor)), tensor.layout, tensor.name)


@contextmanager
def chunk_of(tensor: Tensor, start: int, stop: int) -> Iterator[memoryview]:
    """Lends the bytes from one row-major position to another. They must not be written to."""
    source, layout, nbytes = tensor.source, tensor.layout, tensor.dtype.nbytes
    memory = source.resident()
    if memory is not None and layout.is_contiguous:
        yield memory[nbytes(layout.offset + start) : nbytes(layout.offset + stop)]
        return
    with Scratch(nbytes(stop - start)) as chunk:
        source.read_range(layout, start, stop, chunk)
        yield chunk


def materialized(tensor: Tensor, engine: Engine = CPU, owner: Scope | None = None) -> Tensor:
    """A row-major copy in new memory."""
    require_readable(tensor)
    buffer, nbytes = Buffer.allocate(engine, tensor.nbytes, owner), tensor.dtype.nbytes

    def fill(_: int, start: int, stop: int) -> None:
        with engine.staged(buffer.block, nbytes(start), nbytes(stop - start)) as out:
            tensor.source.read_range(tensor.layout, start, stop, out)

    try:
        Executor().run([[tensor]], fill)
    except BaseException:
        buffer.close()
        raise
    return Tensor(Memory(buffer, tensor.dtype), Layout.row_major(tensor.shape), tensor.name)
