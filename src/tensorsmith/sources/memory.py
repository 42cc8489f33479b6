"""Elements in a device's memory, and the buffer that holds them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorsmith.base.layout import Layout
from tensorsmith.base.scope import Charged, Scope, closing_on_error, disown, owner_of
from tensorsmith.base.units import format_size
from tensorsmith.dtype import DType
from tensorsmith.engines.base import Block, Engine
from tensorsmith.errors import ClosedError
from tensorsmith.sources.source import CHUNK_BYTES, Source


class Buffer(Charged):
    """What `Tensor.memory` gives: `device`, `stream`, `owner`, `nbytes` and `readonly`. Views share one.

    Closing drops our handle on the block. An array that another library made from it has a handle
    of its own, so the memory is freed only when that goes too.
    """

    __slots__ = ("_block", "engine", "nbytes", "readonly")

    def __init__(self, engine: Engine, block: Block, nbytes: int, *, readonly: bool = False) -> None:
        self.engine = engine
        self.nbytes = nbytes
        self.readonly = readonly
        self._block = block

    @classmethod
    def allocate(cls, engine: Engine, nbytes: int, owner: Scope | None = None, *, zeroed: bool = True) -> Buffer:
        buffer = cls(engine, None, nbytes)
        if owner is not None:
            owner.attach(buffer)  # first, so that a limit refuses before anything is allocated
        with closing_on_error(buffer):
            buffer._block = engine.allocate(nbytes, zeroed=zeroed)
        if owner is not None and not owner.is_open:  # another thread closed it meanwhile
            buffer.close()
        return buffer

    def __repr__(self) -> str:
        return f"<Buffer of {format_size(self.nbytes)} on {self.device}{'' if self.is_open else ', closed'}>"

    @property
    def device(self) -> str:
        return self.engine.device

    @property
    def stream(self) -> int | None:
        return self.engine.stream

    @property
    def owner(self) -> Scope | None:
        return owner_of(self)

    @property
    def is_open(self) -> bool:
        return self._block is not None

    @property
    def block(self) -> Block:
        if (block := self._block) is None:
            raise ClosedError(
                "the tensor's memory was freed when it or its manager was closed. "
                "Use the manager's keep() or detach() to let a tensor outlive it."
            )
        return block

    def close(self) -> None:
        self._block = None
        disown(self)


class Memory(Source):
    __slots__ = ("buffer", "readonly")

    def __init__(self, buffer: Buffer, dtype: DType, *, readonly: bool = False) -> None:
        super().__init__(dtype)
        self.buffer = buffer
        self.readonly = readonly or buffer.readonly

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        with self.buffer.engine.downloading(out) as block:
            self.copy_runs(starts, counts, block)

    def gather(self, layout: Layout, out: memoryview) -> None:
        with self.buffer.engine.downloading(out) as block:
            self._copy(layout, block)

    @property
    def batch_key(self) -> Hashable:
        """Its reads gain nothing, but those of a cast around it do, and so do the writes that follow."""
        return Memory

    def copy_runs(self, starts: Sequence[int], counts: Sequence[int], out: Block) -> None:
        """Into a block of this memory's own engine."""
        self.buffer.engine.copy_runs(
            self.buffer.block, self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts), out
        )

    def _copy(self, layout: Layout, out: Block) -> None:
        blocks = layout.in_blocks(self.dtype.block_size)
        assert blocks is not None, "a tensor's view never splits a block"
        self.buffer.engine.copy(self.buffer.block, blocks, out, Layout.row_major(blocks.shape), self.dtype.block_bytes)

    def is_on(self, engine: Engine) -> bool:
        return engine is self.buffer.engine

    def send(self, layout: Layout, start: int, stop: int, engine: Engine, out: Block) -> None:
        if not self.is_on(engine):
            super().send(layout, start, stop, engine, out)
            return
        for box, part in self._boxes(layout, start, stop, out):
            self._copy(box, part)

    def resident(self) -> memoryview | None:
        return self.buffer.engine.host_view(self.buffer.block)

    @property
    def identity(self) -> Hashable:
        return self.buffer, self.dtype

    def chunk_bytes(self, layout: Layout) -> int:
        # Nothing passes through the cache twice, so fewer calls and longer runs count for more.
        return (8 if layout.is_transposed else 2) * CHUNK_BYTES
