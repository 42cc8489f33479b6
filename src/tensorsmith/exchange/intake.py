"""Tensors from other libraries' arrays, from buffers and from Python values."""

from __future__ import annotations

import math
import sys
from typing import Any

from tensorsmith.base import indexing
from tensorsmith.base.layout import Layout, ShapeLike, as_shape
from tensorsmith.dtype import DTYPES, DType, DTypeLike, as_dtype, from_typestr
from tensorsmith.engines import dlpack, engine_for
from tensorsmith.engines.base import DLPACK_CUDA, Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ArgumentError, CastOverflowError, ExchangeError
from tensorsmith.exchange.export import to_numpy
from tensorsmith.sources.cast import Overflow, as_overflow
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape, unpaired
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.view import View
from tensorsmith.streaming.reading import computed, materialized


def adopt(memory: dlpack.Foreign, preferred: Engine = CPU) -> View:
    """A tensor on someone else's memory. Its buffer is exactly what the layout reaches."""
    engine, width, span = engine_for(memory.device, preferred), memory.dtype.block_bytes, memory.layout.span
    start, nbytes = memory.address + span.start * width, len(span) * width
    block = engine.adopt(start, nbytes, memory.keep_alive, readonly=memory.readonly)
    source = Memory(Buffer(engine, block, nbytes, readonly=memory.readonly), memory.dtype)
    return unpaired(source, memory.layout._replace(offset=memory.layout.offset - span.start))


def _from_numpy(array: Any) -> View:
    import numpy

    dtype = DTYPES.get(array.dtype.name)
    if dtype is None:
        raise ArgumentError(f"an array of {array.dtype} doesn't hold numbers of a type that tensorsmith has")
    if dtype.block_size > 1:  # ml_dtypes gives each element a byte, and we pack them
        return materialized(deferred_cast(_from_numpy(array.astype(numpy.float32)), dtype))
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    layout = Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))
    return adopt(dlpack.Foreign(array, array.ctypes.data, CPU.dlpack_device, dtype, layout, not array.flags.writeable))


def _from_dlpack(array: Any, preferred: Engine) -> View:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):  # DLPack has no place for autograd or for sign flags
        array = array.detach().resolve_conj().resolve_neg()
    try:
        engine = engine_for(tuple(array.__dlpack_device__()), preferred)
        ordering = {} if engine.stream is None else {"stream": engine.stream}  # which the producer makes wait for it
        with engine.selected():  # torch exports only from the current device
            try:
                capsule = array.__dlpack__(max_version=(1, 1), **ordering)
            except TypeError:  # a producer from before versions
                capsule = array.__dlpack__(**ordering)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ExchangeError(f"the {type(array).__name__} can't be shared: {error}") from error
    return adopt(dlpack.from_capsule(capsule), engine)


def _from_cuda_array_interface(array: Any, preferred: Engine) -> View:
    from tensorsmith.engines.cuda import wait_for_producer

    described = array.__cuda_array_interface__
    dtype, (address, readonly) = from_typestr(described["typestr"]), described["data"]
    layout, strides = Layout.row_major(as_shape(described["shape"])), described.get("strides")
    if dtype.kind == "opaque" or described["typestr"].startswith(">") or described.get("mask") is not None:
        raise ExchangeError(f"an array of {described['typestr']!r}, or one with a mask, can't be shared")
    if strides is not None:
        if any(stride % dtype.block_bytes for stride in strides):
            raise ExchangeError(f"the strides {strides} are not whole elements of {dtype}")
        layout = Layout(layout.shape, tuple(stride // dtype.block_bytes for stride in strides))
    device = (DLPACK_CUDA, wait_for_producer(address, described.get("stream")))
    return adopt(dlpack.Foreign(array, address, device, dtype, layout, readonly), preferred)


def _from_bytes(data: memoryview, dtype: DType) -> View:
    if not data.c_contiguous or data.nbytes % dtype.block_bytes:
        raise ArgumentError(f"these {data.nbytes:,} bytes are not a whole, unbroken run of {dtype} values")
    source = Memory(Buffer(CPU, data.cast("B"), data.nbytes, readonly=data.readonly), dtype)
    return View(source, Layout.row_major((data.nbytes // dtype.block_bytes * dtype.block_size,)))


def _from_values(values: object, dtype: DType | None) -> View:
    import numpy

    if hasattr(values, "mask") and isinstance(values, numpy.ndarray):
        raise ArgumentError("a masked array would lose its mask. Pass its filled() values, or its data and mask apart.")
    try:
        array = numpy.asarray(values)
        is_guess = array.dtype.kind in "fO" and isinstance(values, list | tuple | int)
        if dtype and is_guess and dtype.kind in ("int", "uint") and dtype.block_bytes == 8:
            # NumPy takes integers beyond int64 for floats or objects, which would round them.
            exact = numpy.asarray(values, object)
            if all(
                isinstance(n, int | numpy.integer) or (isinstance(n, float) and math.isfinite(n)) for n in exact.flat
            ):
                array = numpy.array([int(value) for value in exact.flat], dtype.name).reshape(exact.shape)
        elif dtype and array.dtype.kind == "O" and all(isinstance(value, int | float) for value in array.flat):
            array = array.astype(numpy.float64)
    except OverflowError as error:
        if array.dtype.kind == "O":
            raise CastOverflowError(f"a value overflows {dtype}: {error}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"the values don't form a tensor: {error}") from error
    return _from_numpy(array)


def _tensor_of(data: object, dtype: DType | None, preferred: Engine) -> View:
    numpy = sys.modules.get("numpy")
    if isinstance(data, View):
        return data
    if hasattr(data, "to_dense") and not hasattr(data, "__dlpack__"):
        raise ArgumentError("a sparse tensor can't stand in for a dense one. Use its to_dense().")
    if isinstance(data, list | tuple):
        data = [to_numpy(part) if isinstance(part, View) else part for part in data]
    if isinstance(data, bytes | bytearray) or (isinstance(data, memoryview) and data.format == "B" and data.ndim == 1):
        return _from_bytes(memoryview(data), dtype or DTYPES["uint8"])
    if hasattr(data, "__dlpack__") and not (numpy and isinstance(data, numpy.ndarray)):
        return _from_dlpack(data, preferred)
    if hasattr(data, "__cuda_array_interface__"):
        return _from_cuda_array_interface(data, preferred)
    return _from_values(data, dtype)


def deferred_array(
    data: object,
    dtype: DTypeLike | None,
    shape: ShapeLike | None = None,
    overflow: Overflow = "error",
    preferred: Engine = CPU,
) -> tuple[View, View]:
    """What `data` is as a tensor, and the same with the dtype and shape applied but nothing computed.

    An array on the device of the `preferred` engine is given to that engine.
    """
    overflow = as_overflow(overflow)
    wanted = None if dtype is None else as_dtype(dtype)
    given = result = _tensor_of(data, wanted, preferred)
    if wanted is not None:
        result = deferred_cast(result, wanted, overflow)
    if shape is not None:
        result = deferred_reshape(result, indexing.resolved_shape(shape, result.size))
    return given, result


def as_view(
    data: object,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    overflow: Overflow = "error",
) -> View:
    given, result = deferred_array(data, dtype, shape, overflow)
    if dtype is None and shape is None:
        return given
    return result if result.memory else computed(given, result)
