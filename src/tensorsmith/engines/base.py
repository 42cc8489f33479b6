"""What a device must provide. The core reaches a tensor's memory only through this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType

# An engine's own handle on a run of its memory, which lives as long as the handle. It has a length in
# bytes, and can be sliced. On the CPU it is a memoryview.
Block: TypeAlias = Any

DLPACK_CUDA = 2  # the device type


class Engine(ABC):
    """One device, and one queue of work on it.

    Users see `name`, `version`, `device`, `devices` and `instruction_set`. A method that gives bytes to
    the host waits for them; the others may return while their work is still queued.
    """

    name: str
    device: str
    dlpack_device: tuple[int, int]
    stream: int | None = None  # the queue's handle, where the device has one
    # Whether one call keeps the whole device busy, so that cutting work into chunks would only slow it.
    is_parallel = False

    def __repr__(self) -> str:
        return f"<Engine {self.name} {self.version} on {self.device} ({self.instruction_set})>"

    @property
    @abstractmethod
    def version(self) -> str: ...

    @property
    @abstractmethod
    def devices(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def instruction_set(self) -> str: ...

    # Queues. The defaults are for a device that has none.

    def fork(self) -> Engine:
        """The same device with a queue and a memory pool of its own."""
        return self

    def trim(self) -> None:  # noqa: B027
        """Wait for the queue, and give unused memory back to the system."""

    def hand_over(self, stream: int | None) -> None:  # noqa: B027
        """Make a DLPack consumer's stream wait for the work that is queued here."""

    def selected(self) -> AbstractContextManager[object]:
        """A context in which this is the thread's device, for every library. Their queues stay their own."""
        return nullcontext()

    def current(self) -> AbstractContextManager[object]:
        """A context in which the array library uses this queue and pool."""
        return nullcontext()

    # Memory

    @abstractmethod
    def allocate(self, nbytes: int, *, zeroed: bool = True) -> Block:
        """Aligned to 64 bytes."""

    @abstractmethod
    def scratch(self, nbytes: int) -> AbstractContextManager[Block]: ...

    @abstractmethod
    def adopt(self, address: int, nbytes: int, keep_alive: object, *, readonly: bool) -> Block:
        """A handle on memory that someone else allocated."""

    @abstractmethod
    def address(self, block: Block) -> int: ...

    @abstractmethod
    def host_view(self, block: Block) -> memoryview | None:
        """The bytes, if the host can address them."""

    @abstractmethod
    def uploading(self, block: Block) -> AbstractContextManager[memoryview]:
        """Host bytes to fill, which go to the block when the context ends."""

    @abstractmethod
    def downloading(self, out: memoryview) -> AbstractContextManager[Block]:
        """A block to fill, whose bytes are in `out` when the context has ended."""

    # Kernels

    @abstractmethod
    def copy_runs(self, source: Block, offsets: Sequence[int], sizes: Sequence[int], target: Block) -> None:
        """Copy runs of bytes, end to end."""

    @abstractmethod
    def copy(self, source: Block, layout: Layout, target: Block, target_layout: Layout, item_bytes: int) -> None:
        """Copy between two views of one shape that don't overlap."""

    @abstractmethod
    def can_cast(self, source: DType, target: DType) -> bool: ...

    @abstractmethod
    def cast(self, source: Block, source_dtype: DType, target: Block, dtype: DType, overflow: str) -> int | None:
        """If `overflow` is "error", returns the position of the first value that overflowed."""

    # The array library

    @abstractmethod
    def array(self, block: Block, dtype: DType, layout: Layout) -> Any:
        """A view as an array of the engine's array library, sharing memory and keeping it alive."""

    @abstractmethod
    def operation(self, name: str) -> Callable[..., Any]:
        """The array library's function of this name."""
