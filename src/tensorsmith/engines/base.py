"""What a device must provide. The core reaches a tensor's memory only through this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from tensorsmith.dtype import DType
from tensorsmith.layout import Layout

# An engine's own handle on a run of its memory, which lives as long as the handle. On the CPU it is
# a memoryview of bytes.
Block: TypeAlias = Any


class Engine(ABC):
    """One device. Users see `name`, `version`, `device`, `devices` and `instruction_set`."""

    name: str
    device: str
    dlpack_device: tuple[int, int]
    stream: int | None = None  # the queue that work is ordered on, where the device has one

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

    @abstractmethod
    def allocate(self, nbytes: int) -> Block:
        """Zeroed memory, aligned to 64 bytes."""

    @abstractmethod
    def adopt(self, address: int, nbytes: int, keep_alive: object, *, readonly: bool) -> Block:
        """A handle on memory that someone else allocated."""

    @abstractmethod
    def address(self, block: Block) -> int: ...

    @abstractmethod
    def host_view(self, block: Block) -> memoryview | None:
        """The bytes, if the host can address them."""

    @abstractmethod
    def staged(self, block: Block, offset: int, nbytes: int) -> AbstractContextManager[memoryview]:
        """Host bytes to fill, which are in the block once the context ends."""

    @abstractmethod
    def read_runs(self, block: Block, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        """Copy runs of bytes to the host, end to end."""

    @abstractmethod
    def gather(self, block: Block, layout: Layout, item_bytes: int, out: memoryview) -> None:
        """Copy a view to the host, in row-major order."""

    @abstractmethod
    def copy(self, source: Block, layout: Layout, target: Block, target_layout: Layout, item_bytes: int) -> None:
        """Copy between two views of one shape that don't overlap."""

    @abstractmethod
    def array(self, block: Block, dtype: DType, layout: Layout) -> Any:
        """A view as an array of the engine's array library, sharing memory and keeping it alive."""

    @abstractmethod
    def operation(self, name: str) -> Callable[..., Any]:
        """The array library's function of this name."""
