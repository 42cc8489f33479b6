"""The engine for NVIDIA GPUs: our kernels, compiled at run time, with CuPy for memory and operations.

A block is a one-dimensional uint8 array of CuPy. Its pool reuses freed memory only on the stream that
allocated it, and so only after the work that was queued on it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import numpy

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import format_size
from tensorsmith.dtype import NUMPY_DTYPES, DType
from tensorsmith.engines.base import DLPACK_CUDA, Block, Engine
from tensorsmith.engines.cuda import launches
from tensorsmith.engines.cuda.staging import BUFFER_BYTES, PinnedBuffers
from tensorsmith.engines.library import find_operation
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import DeviceError, ExchangeError, MemoryLimitError, MissingExtraError

_THREADS_IN_A_BLOCK = 256
_MOST_BLOCKS = 1 << 20
_LEGACY_DEFAULT_STREAM, _NO_ORDERING = 1, -1  # in DLPack's numbering, where CUDA's handles are the same
_NO_OVERFLOW = 2**64 - 1
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # cudaError_t


def _cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise MissingExtraError(
            "a cuda device needs CuPy, which is missing or fails to load. Install tensorsmith with the extra "
            "for your CUDA version: [cuda12] or [cuda13]."
        ) from error


def _device_count() -> int:
    runtime = _cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return 0
        if error.status == _INSUFFICIENT_DRIVER:
            raise DeviceError(
                "a cuda device needs NVIDIA's driver, which is missing or is older than CuPy's CUDA version. "
                "Install a current driver."
            ) from error
        raise DeviceError(f"CUDA doesn't start: {error}") from error


@cache
def default_engine(index: int) -> CudaEngine:
    """For the tensors on a device that no manager there owns."""
    if index >= (count := _device_count()):
        visible = f"only {count} are visible" if count else "the driver sees no GPU. Check CUDA_VISIBLE_DEVICES"
        raise DeviceError(f"there is no GPU cuda:{index}: {visible}.")
    return CudaEngine(index, PinnedBuffers(_cupy()))


def wait_for_producer(address: int, stream: int | None) -> int:
    """Order a consumer of `__cuda_array_interface__` after its stream. Gives the index of the memory's device."""
    runtime = _cupy().cuda.runtime
    if stream == 0:
        raise ExchangeError("the CUDA array interface forbids the stream 0, which is ambiguous")
    index = int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())
    if stream is not None:
        with _cupy().cuda.Device(index):
            runtime.streamSynchronize(stream)
    return index


@cache
def _kernel(index: int, definitions: str) -> Any:
    """RawKernel always adds -ftz=true, so this goes to the compiler beneath it."""
    cuda = _cupy().cuda
    compiler = import_module("cupy.cuda.compiler")
    try:
        binary, _ = compiler.compile_using_nvrtc(launches.source_of(definitions), launches.COMPILER_OPTIONS)
    except compiler.CompileException as error:
        raise DeviceError(
            f"the kernels don't compile for cuda:{index}. Check that the CUDA toolkit matches CuPy and knows this GPU. "
            f"NVRTC says: {error}"
        ) from error
    except (OSError, RuntimeError, ImportError) as error:
        raise DeviceError(f"compiling for cuda:{index} needs NVRTC, from the CUDA toolkit: {error}") from error
    module = cuda.function.Module()
    module.load(binary)
    return module.get_function("kernel")


class _Borrowed:
    """Keeps another library's memory until our queue has finished with it."""

    def __init__(self, keep_alive: object, stream: Any) -> None:
        self._keep_alive, self._stream = keep_alive, stream

    def __del__(self) -> None:
        self._stream.synchronize()


class CudaEngine(Engine):
    name = "cupy"
    is_parallel = True

    def __init__(self, index: int, pinned: PinnedBuffers) -> None:
        self._cupy, self._index, self._pinned = _cupy(), index, pinned
        self.device, self.dlpack_device = f"cuda:{index}", (DLPACK_CUDA, index)
        with self.selected():
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
            self._pool = self._cupy.cuda.MemoryPool()
        self.stream = int(self._stream.ptr)

    @property
    def version(self) -> str:
        return str(self._cupy.__version__)

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(f"cuda:{index}" for index in range(_device_count()))

    @property
    def instruction_set(self) -> str:
        return f"sm_{self._cupy.cuda.Device(self._index).compute_capability}"

    def fork(self) -> CudaEngine:
        return CudaEngine(self._index, self._pinned)

    def trim(self) -> None:
        with self.current():
            self._stream.synchronize()
            self._pool.free_all_blocks()

    def hand_over(self, stream: int | None) -> None:
        if stream == 0 or (stream or 0) < _NO_ORDERING:
            raise ExchangeError(f"DLPack has no CUDA stream {stream}")
        if stream not in (_NO_ORDERING, self.stream):
            with self.current():
                event = self._stream.record(self._cupy.cuda.Event(disable_timing=True))
                self._cupy.cuda.runtime.streamWaitEvent(stream or _LEGACY_DEFAULT_STREAM, event.ptr)

    def selected(self) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self._cupy.cuda.Device(self._index)
        return device

    @contextmanager
    def current(self) -> Iterator[None]:
        with self.selected(), self._stream, self._cupy.cuda.using_allocator(self._pool.malloc):
            yield

    def allocate(self, nbytes: int, *, zeroed: bool = True) -> Block:
        try:
            with self.current():
                return (self._cupy.zeros if zeroed else self._cupy.empty)(nbytes, numpy.uint8)
        except MemoryError as error:
            raise MemoryLimitError(f"{self.device} has no room for {format_size(nbytes)}") from error

    def scratch(self, nbytes: int) -> AbstractContextManager[Block]:
        return nullcontext(self.allocate(nbytes, zeroed=False))

    def adopt(self, address: int, nbytes: int, keep_alive: object, *, readonly: bool) -> Block:
        if not nbytes:
            return self.allocate(0)
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(address, nbytes, _Borrowed(keep_alive, self._stream), self._index)
        with self.current():
            return self._cupy.ndarray((nbytes,), numpy.uint8, cuda.MemoryPointer(memory, 0))

    def address(self, block: Block) -> int:
        return int(block.data.ptr)

    def host_view(self, block: Block) -> None:
        return None

    @contextmanager
    def uploading(self, block: Block) -> Iterator[memoryview]:
        if len(block) > BUFFER_BYTES:  # as for a transposed tensor; it goes up a buffer at a time
            with Scratch(len(block)) as host:
                yield host
                for start in range(0, len(block), BUFFER_BYTES):
                    with self.uploading(block[start : start + BUFFER_BYTES]) as part:
                        part[:] = host[start : start + BUFFER_BYTES]
            return
        with self.current(), self._pinned.lend(len(block), self._stream) as (address, host):
            yield host
            if host:
                block.data.copy_from_host_async(address, len(host), self._stream)

    @contextmanager
    def downloading(self, out: memoryview) -> Iterator[Block]:
        # Not through a pinned buffer: the caller may hold one already, and waiting for another could deadlock.
        block = self.allocate(len(out), zeroed=False)
        yield block
        if out:
            with self.current():
                block.get(stream=self._stream, out=numpy.frombuffer(out, numpy.uint8), blocking=True)

    def _launch(self, launch: launches.Launch) -> None:
        if launch.threads:
            blocks = min(_MOST_BLOCKS, -(-launch.threads // _THREADS_IN_A_BLOCK))
            arguments = tuple(numpy.uint64(number % 2**64) for number in launch.arguments)
            with self.current():
                _kernel(self._index, launch.definitions)(
                    (blocks,), (_THREADS_IN_A_BLOCK,), arguments, stream=self._stream
                )

    def _uploaded(self, data: bytes) -> Block:
        block = self.allocate(len(data), zeroed=False)
        with self.current():
            block.set(numpy.frombuffer(data, numpy.uint8), stream=self._stream)
        return block

    def copy_runs(self, source: Block, offsets: Sequence[int], sizes: Sequence[int], target: Block) -> None:
        if len(offsets) == 1:
            self.copy(source, Layout((sizes[0],), (1,), offsets[0]), target, Layout((sizes[0],), (1,)), 1)
        elif len(target):
            addresses = self.address(source), self.address(target)
            word, numbers = launches.runs_table(addresses[0], offsets, sizes, addresses[1])
            table = self._uploaded(struct.pack(f"<{len(numbers)}q", *numbers))
            self._launch(launches.copy_runs(*addresses, len(target), word, self.address(table), len(offsets)))

    def copy(self, source: Block, layout: Layout, target: Block, target_layout: Layout, item_bytes: int) -> None:
        for block, view in ((source, layout), (target, target_layout)):
            if view.span and (view.span.start < 0 or view.span.stop * item_bytes > len(block)):
                raise ValueError("the view reaches outside its buffer")
        for launch in launches.copy(self.address(source), layout, self.address(target), target_layout, item_bytes):
            self._launch(launch)

    def can_cast(self, source: DType, target: DType) -> bool:
        return source.name in launches.SCALAR_TYPES and target.name in launches.SCALAR_TYPES

    def cast(self, source: Block, source_dtype: DType, target: Block, dtype: DType, overflow: str) -> int | None:
        count = len(target) // dtype.block_bytes
        if len(source) != source_dtype.nbytes(count):
            raise ValueError("the buffers hold different numbers of elements")
        if self.address(source) % source_dtype.block_bytes:  # a device faults on that; our own targets are aligned
            self.copy_runs(source, [0], [len(source)], source := self.allocate(len(source), zeroed=False))
        arguments = (self.address(source), source_dtype, self.address(target), dtype, count, overflow == "saturate")
        if overflow != "error":
            self._launch(launches.cast(*arguments, 0))
            return None
        found = bytearray(8)
        with self.downloading(memoryview(found)) as report, self.current():
            report.data.memset_async(0xFF, 8, self._stream)
            self._launch(launches.cast(*arguments, self.address(report)))
        return None if (position := int.from_bytes(found, "little")) == _NO_OVERFLOW else position

    def array(self, block: Block, dtype: DType, layout: Layout) -> Any:
        if dtype.name not in NUMPY_DTYPES:
            raise ExchangeError(f"CuPy's operations don't take {dtype}. Cast the tensor with astype() first.")
        start = block.data + (layout.offset * dtype.block_bytes if layout.size else 0)
        strides = tuple(stride * dtype.block_bytes for stride in layout.strides)
        with self.current():
            return self._cupy.ndarray(layout.shape, dtype.numpy(), start, strides)

    def operation(self, name: str) -> Callable[..., Any]:
        operation = find_operation(self._cupy, name)
        return self._taking_where(operation) if isinstance(operation, self._cupy.ufunc) else operation

    def _taking_where(self, ufunc: Callable[..., Any]) -> Callable[..., Any]:
        """CuPy's ufuncs lack NumPy's `where`. Without `out`, NumPy leaves the other elements undefined."""

        def call(*arguments: Any, where: Any = True, **keywords: Any) -> Any:
            if where is True or keywords.get("out") is None:
                return ufunc(*arguments, **keywords)
            out, mask = keywords.pop("out"), self._cupy.asarray(where)
            results = ufunc(*arguments, **keywords)
            pairs = zip(out, results, strict=True) if isinstance(results, tuple) else [(out, results)]
            for target, result in pairs:
                self._cupy.copyto(target, result, keywords.get("casting", "same_kind"), mask)
            return out

        return call
