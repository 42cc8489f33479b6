"""The engine for host memory: native kernels, with NumPy as its array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensorsmith import _native
from tensorsmith.base.layout import Layout
from tensorsmith.base.units import KIB, MIB, format_size
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.base import Engine
from tensorsmith.engines.library import find_operation
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import MemoryLimitError
from tensorsmith.storage import system

_ALIGNMENT = 64
# From here up, memory comes straight from the system, and so goes back to it when it is freed.
_PAGED_FROM = 128 * KIB
_HUGE_PAGES_FROM = 4 * MIB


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

    def allocate(self, nbytes: int, *, zeroed: bool = True) -> memoryview:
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

    def scratch(self, nbytes: int) -> AbstractContextManager[memoryview]:
        return Scratch(nbytes)

    def uploading(self, block: memoryview) -> AbstractContextManager[memoryview]:
        return nullcontext(block)

    def downloading(self, out: memoryview) -> AbstractContextManager[memoryview]:
        return nullcontext(out)

    def can_cast(self, source: DType, target: DType) -> bool:
        return kernels.can_decode(source) and kernels.can_encode(target)

    def cast(
        self, source: memoryview, source_dtype: DType, target: memoryview, dtype: DType, overflow: str
    ) -> int | None:
        position = kernels.cast(source, source_dtype, target, dtype, saturate=overflow == "saturate")
        return position if overflow == "error" else None

    def copy_runs(self, source: memoryview, offsets: Sequence[int], sizes: Sequence[int], target: memoryview) -> None:
        kernels.copy_runs(source, offsets, sizes, target)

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

        return find_operation(numpy, name)


CPU = CpuEngine()
