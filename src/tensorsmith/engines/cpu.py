"""The engine for host memory: native kernels, with NumPy as its array library."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from tensorsmith import _native
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.base import Engine
from tensorsmith.errors import ArgumentError, MemoryLimitError, suggestion
from tensorsmith.layout import Layout
from tensorsmith.storage import system
from tensorsmith.units import KIB, MIB, format_size

_ALIGNMENT = 64
# From here up, memory comes straight from the system, and so goes back to it when it is freed.
_PAGED_FROM = 128 * KIB
_HUGE_PAGES_FROM = 4 * MIB
_OPERATION_FAMILIES = ("linalg", "fft")
# Functions that touch files, settings or the terminal instead of arrays.
_NOT_OPERATIONS = re.compile(
    r"(load|save|show_|set_?(print|err|bufsize)|get_?(print|err|bufsize|include)|printoptions|info$|test$"
    r"|(gen)?from(txt|file|regex|buffer))"
)


def _is_operation(module: ModuleType, name: str) -> bool:
    function = vars(module).get(name) if name in module.__all__ else None
    return callable(function) and not isinstance(function, type) and not _NOT_OPERATIONS.match(name)


class CpuEngine(Engine):
    name = "numpy"
    device = "cpu"
    dlpack_device = (1, 0)

    @property
    def version(self) -> str:
        import numpy

        return numpy.__version__

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device,)

    @property
    def instruction_set(self) -> str:
        return kernels.instruction_set()

    def allocate(self, nbytes: int) -> memoryview:
        if nbytes < _PAGED_FROM:
            padded = memoryview(bytearray(nbytes + _ALIGNMENT))
            return padded[-self.address(padded) % _ALIGNMENT :][:nbytes]
        try:
            return system.allocate_pages(nbytes, huge=nbytes >= _HUGE_PAGES_FROM)
        except (OSError, OverflowError) as error:
            raise MemoryLimitError(f"the system has no room for {format_size(nbytes)}") from error

    def adopt(self, address: int, nbytes: int, keep_alive: object, *, readonly: bool) -> memoryview:
        return _native.view_memory(address, nbytes, keep_alive, readonly)

    def address(self, block: memoryview) -> int:
        return _native.address_of(block)

    def host_view(self, block: memoryview) -> memoryview:
        return block

    def staged(self, block: memoryview, offset: int, nbytes: int) -> AbstractContextManager[memoryview]:
        return nullcontext(block[offset : offset + nbytes])

    def read_runs(self, block: memoryview, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        kernels.copy_runs(block, offsets, sizes, out)

    def gather(self, block: memoryview, layout: Layout, item_bytes: int, out: memoryview) -> None:
        kernels.copy(block, layout, out, Layout.row_major(layout.shape), item_bytes)

    def copy(
        self, source: memoryview, layout: Layout, target: memoryview, target_layout: Layout, item_bytes: int
    ) -> None:
        kernels.copy(source, layout, target, target_layout, item_bytes)

    def array(self, block: memoryview, dtype: DType, layout: Layout) -> Any:
        import numpy

        width = dtype.block_bytes
        if layout.size == 0:
            layout = Layout.row_major(layout.shape)
        # frombuffer holds the view itself, which pins the memory; ndarray alone would hold what is under it.
        data = numpy.frombuffer(block, numpy.uint8)
        strides = [stride * width for stride in layout.strides]
        return numpy.ndarray(layout.shape, dtype.numpy(), data, layout.offset * width, strides)

    def operation(self, name: str) -> Callable[..., Any]:
        import numpy

        family, _, last = name.rpartition(".")
        module = getattr(numpy, family) if family in _OPERATION_FAMILIES else None if family else numpy
        if module and _is_operation(module, last):
            function: Callable[..., Any] = getattr(module, last)
            return function
        known = [known for known in numpy.__all__ if _is_operation(numpy, known)]
        known += [f"{family}.{known}" for family in _OPERATION_FAMILIES for known in getattr(numpy, family).__all__]
        raise ArgumentError(f"NumPy has no operation {name!r}.{suggestion(name, known)}")


CPU = CpuEngine()
