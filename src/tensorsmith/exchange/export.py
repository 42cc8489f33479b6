"""Handing a tensor's memory to other libraries. What they get keeps that memory alive."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DTYPES, NUMPY_DTYPES
from tensorsmith.engines import dlpack
from tensorsmith.engines.base import DLPACK_CUDA, Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ExchangeError
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.view import View, label, require_readable
from tensorsmith.streaming.reading import materialized

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _mapped(tensor: View) -> View | None:
    """A stored tensor on a map of its own, of just what it reaches."""
    span = tensor.layout.span if tensor.size else range(0)
    if (pages := tensor.source.mapped(span.start, span.stop)) is None:
        return None
    source = Memory(Buffer(CPU, pages, len(pages), readonly=True), tensor.dtype)
    offset = tensor.layout.offset - span.start if tensor.size else 0
    return View(source, tensor.layout._replace(offset=offset), tensor.name)


def _shareable(tensor: View) -> View | None:
    """The tensor in memory without a copy, unless that is impossible or would be misaligned."""
    require_readable(tensor)
    shared = tensor if tensor.memory else _mapped(tensor)
    if shared is None or not shared.size:
        return shared
    dtype = tensor.dtype
    alignment = 1 if dtype.block_size > 1 else dtype.block_bytes // (2 if dtype.kind == "complex" else 1)
    return None if (shared.data_ptr or 0) % alignment else shared


def is_readonly(tensor: View) -> bool:
    """Another library's broadcast view is too: several of its elements share one place."""
    repeats = any(length > 1 and stride == 0 for length, stride in zip(tensor.shape, tensor.strides, strict=True))
    return not isinstance(tensor.source, Memory) or tensor.source.readonly or (repeats and tensor.size > 0)


def _refuse_copy(tensor: View) -> ExchangeError:
    return ExchangeError(f"{label(tensor)} can't be shared as it is, and a copy was not allowed")


def to_numpy(tensor: View, copy: bool | None = None) -> NDArray[Any]:
    """`copy` is True for always, False for never and None for when it is needed."""
    numpy_dtype = tensor.dtype.numpy()
    shared = None if copy or tensor.dtype.block_size > 1 else _shareable(tensor)
    if shared is not None and (host := shared.source.resident()) is not None:
        array: NDArray[Any] = CPU.array(host.toreadonly() if is_readonly(shared) else host, shared.dtype, shared.layout)
        return array
    if copy is False:
        raise _refuse_copy(tensor)
    if tensor.dtype.block_size > 1:  # ml_dtypes gives each element a byte
        array = to_numpy(deferred_cast(tensor, DTYPES["float32"]), copy=True).astype(numpy_dtype)
    else:
        array = to_numpy(materialized(tensor))
    array.flags.writeable = bool(copy)  # a write to a copy that nobody asked for would be lost unnoticed
    return array


def to_array(tensor: View, engine: Engine, copy: bool | None = None) -> Any:
    """An array of the engine's library. A tensor elsewhere is copied there, unless `copy` is False."""
    if engine is CPU:
        return to_numpy(tensor, copy)
    if tensor.memory and tensor.memory.engine is engine and _shareable(tensor) is not None:
        return engine.array(tensor.memory.block, tensor.dtype, tensor.layout)
    if copy is False:
        raise _refuse_copy(tensor)
    return to_array(materialized(tensor, engine), engine)


def to_memoryview(tensor: View) -> memoryview:
    if tensor.dtype.name not in NUMPY_DTYPES:
        raise ExchangeError(f"the buffer protocol has no {tensor.dtype}. Use DLPack, numpy() or tobytes().")
    # A copy of a stored tensor is as good as the file, but one of memory would hide later writes.
    return to_numpy(tensor, copy=False if tensor.memory else None).data


def cuda_array_interface(tensor: View) -> dict[str, Any]:
    """Version 3. The consumer waits on the stream that is given."""
    if tensor.__dlpack_device__()[0] != DLPACK_CUDA or tensor.dtype.name not in NUMPY_DTYPES:
        raise AttributeError("only a tensor on a GPU, of a dtype that NumPy has, has __cuda_array_interface__")
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.typestr,
        "data": (tensor.data_ptr if tensor.size else 0, is_readonly(tensor)),
        "strides": None if tensor.is_contiguous else tuple(stride * tensor.itemsize for stride in tensor.strides),
        "stream": tensor.stream,
    }


def to_dlpack(
    tensor: View, device: tuple[int, int] | None, stream: int | None, *, versioned: bool, copy: bool | None
) -> object:
    is_leaving_device = device is not None and tuple(device) != tensor.__dlpack_device__()
    if is_leaving_device and (copy is False or tuple(device or ()) != CPU.dlpack_device):
        raise ExchangeError(f"{label(tensor)} is on {tensor.device}, not on the DLPack device {device}")
    block_size = tensor.dtype.block_size
    if block_size > 1 and (not tensor.shape or tensor.shape[-1] % block_size):
        raise ExchangeError(
            f"the rows of {label(tensor)} end inside blocks of {tensor.dtype}, which DLPack can't express"
        )
    readonly = is_readonly(tensor)
    # The old protocol can't say "read-only", and torch ends the process on a negative stride.
    needs_copy = is_leaving_device or (readonly and not versioned) or min(tensor.strides, default=0) < 0
    shared = None if copy or needs_copy else _shareable(tensor)
    copied = shared is None
    if shared is None:
        if copy is False:
            raise _refuse_copy(tensor)
        shared = materialized(tensor, tensor.memory.engine if tensor.memory and not is_leaving_device else CPU)
        readonly = not copy  # a write to a copy that nobody asked for would be lost unnoticed
    buffer = shared.memory
    assert buffer is not None
    shape, strides, offset = shared.layout
    if block_size > 1:
        shape = (*shape[:-1], shape[-1] // block_size)
        strides, offset = (*(stride // block_size for stride in strides[:-1]), 1), offset // block_size
    engine, block = buffer.engine, buffer.block
    engine.hand_over(stream)
    memory = dlpack.Foreign(
        block,
        engine.address(block),
        engine.dlpack_device,
        tensor.dtype,
        Layout(shape, strides, offset),
        readonly,
    )
    return dlpack.to_capsule(memory, versioned=versioned, copied=copied)
