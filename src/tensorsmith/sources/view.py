"""A View is a Source and a Layout: all that a tensor is, without the methods that read it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, Self, TypeVar

from tensorsmith.base import indexing
from tensorsmith.base.layout import Layout, Shape, ShapeLike
from tensorsmith.dtype import DType
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.source import Location, Source

# A function that makes a view from another keeps its class, so that a Tensor gives a Tensor.
AnyView = TypeVar("AnyView", bound="View")


class View:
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

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self.memory.engine if self.memory else CPU).dlpack_device

    # Views

    def __getitem__(self, index: indexing.Index) -> Self:
        return view_of(self, indexing.indexed(self.layout, index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def slice(self, starts: ShapeLike, stops: ShapeLike) -> Self:
        """The box from `starts` up to `stops`. A negative number leaves that end open."""
        return view_of(self, indexing.boxed(self.layout, starts, stops))

    def broadcast_to(self, shape: ShapeLike) -> Self:
        """A read-only view, as in NumPy."""
        view = view_of(self, indexing.broadcast(self.layout, shape))
        if self.memory:
            view.source = Memory(self.memory, self.dtype, readonly=True)
        return view

    def transpose(self, *axes: ShapeLike | None) -> Self:
        """Axis i of the result is axis `axes[i]`. Without any, the order is reversed."""
        order = range(self.ndim)[::-1] if not axes or axes[0] is None else spread(axes)
        return view_of(self, indexing.permuted(self.layout, order))

    @property
    def T(self) -> Self:
        return self.transpose()


def spread(arguments: tuple[ShapeLike | None, ...]) -> Any:
    """Lets a method take `(2, 3)` or `2, 3`."""
    return arguments[0] if len(arguments) == 1 else arguments


def label(tensor: View) -> str:
    """What messages call it."""
    return label_for(tensor.name)


def label_for(name: str | None) -> str:
    return "the tensor" if name is None else f"the tensor {name!r}"


class Incidental(str):
    """A tensor's name, in a kernel that needs it for messages alone. All are equal, so that tied tensors stay tied."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Incidental)

    def __hash__(self) -> int:
        return 0


def require_readable(tensor: View) -> None:
    if problem := tensor.source.problem:
        raise FormatError(f"{label(tensor)} can't be read: {problem}")


def view_of(tensor: AnyView, layout: Layout) -> AnyView:
    if layout.in_blocks(tensor.dtype.block_size) is None:
        raise ArgumentError(
            f"this view of {label(tensor)} would split blocks of {tensor.dtype}, which hold "
            f"{tensor.dtype.block_size} elements each. Cast it with astype() first."
        )
    return type(tensor)(tensor.source, layout, tensor.name)


def after_step(before: View, step: str, result: AnyView) -> AnyView:
    """The result of a transform, with the name and the history of what it came from."""
    return type(result)(result.source, result.layout, before.name, (*before.history, step))


def tie_key(tensor: View) -> Hashable:
    """Equal for views that are known, without reading them, to be one and the same."""
    return tensor.source.identity, tensor.layout
