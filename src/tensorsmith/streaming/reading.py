"""Getting at a tensor's bytes: a chunk at a time, or all of them into new memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from tensorsmith.base.layout import Layout
from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.engines.base import Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.view import AnyView, View, require_readable
from tensorsmith.streaming.executor import Executor


class chunk_of(Scratch):
    """A context that lends the bytes from one row-major position to another. They must not be written to."""

    __slots__ = ("_start", "_stop", "_tensor")

    def __init__(self, tensor: View, start: int, stop: int) -> None:
        Scratch.__init__(self, tensor.source.dtype.nbytes(stop - start))
        self._tensor, self._start, self._stop = tensor, start, stop

    def __enter__(self) -> memoryview:
        source, layout = self._tensor.source, self._tensor.layout
        if (memory := source.resident()) is not None and layout.is_contiguous:
            return memory[source.dtype.nbytes(layout.offset + self._start) :][: self._nbytes]
        chunk = Scratch.__enter__(self)
        source.read_range(layout, self._start, self._stop, chunk)  # if this fails, the buffer is just not reused
        return chunk


def materialized_together(tensors: Sequence[AnyView], engine: Engine, owner: Scope | None) -> list[AnyView]:
    """Row-major copies in new memory. All of it is allocated before anything is read."""
    buffers: list[Buffer] = []

    def fill(number: int, start: int, stop: int) -> None:
        tensor, nbytes = tensors[number], tensors[number].dtype.nbytes
        tensor.source.send(tensor.layout, start, stop, engine, buffers[number].block[nbytes(start) : nbytes(stop)])

    with ExitStack() as stack:
        for tensor in tensors:
            require_readable(tensor)
            buffers.append(
                stack.enter_context(closing_on_error(Buffer.allocate(engine, tensor.nbytes, owner, zeroed=False)))
            )
        if engine.is_parallel and all(tensor.source.is_on(engine) for tensor in tensors):
            for number, tensor in enumerate(tensors):
                fill(number, 0, tensor.size)
        else:
            Executor().run([(tensor,) for tensor in tensors], fill)
    return [
        type(tensor)(Memory(buffer, tensor.dtype), Layout.row_major(tensor.shape), tensor.name)
        for tensor, buffer in zip(tensors, buffers, strict=True)
    ]


def materialized(tensor: AnyView, engine: Engine = CPU, owner: Scope | None = None) -> AnyView:
    return materialized_together([tensor], engine, owner)[0]


def computed(original: View, deferred: AnyView) -> AnyView:
    """Work on a stored tensor stays deferred. In memory it is done now, for the same owner."""
    memory = original.memory
    return deferred if memory is None else materialized(deferred, memory.engine, memory.owner)


def computed_from(originals: Sequence[View], deferred: AnyView) -> AnyView:
    """As `computed`. It stays deferred if any of them is stored."""
    buffers = [original.memory for original in originals if original.memory]
    if len(buffers) < len(originals):
        return deferred
    return materialized(deferred, buffers[0].engine, next((buffer.owner for buffer in buffers if buffer.owner), None))


def to_bytes(tensor: View) -> bytes:
    is_dense = tensor.is_contiguous and tensor.source.resident() is not None
    with chunk_of(tensor if is_dense else materialized(tensor), 0, tensor.size) as data:
        return bytes(data)
