"""The native kernels, on host memory. Each checks its extents and runs with the GIL released."""

import os
from functools import cache

from tensorsmith import _native
from tensorsmith.base.extras import require
from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError

copy_runs = _native.copy_runs
same_bytes = _native.same_bytes
scale = _native.scale
unpack = _native.unpack
look_up = _native.look_up
decode_columns = _native.decode_columns
quantize = _native.quantize
largest_magnitude = _native.largest_magnitude
evaluate = _native.evaluate
totals = _native.totals
multiply = _native.multiply
uniform = _native.uniform
Tally = _native.Tally
instruction_set = _native.instruction_set

# Rare types, some with large code books, for which the gguf package stands in.
_DECODED_BY_GGUF = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0", "nvfp4")


def _obey_environment() -> None:
    wanted = os.environ.get("TENSORSMITH_ISA", "").strip().lower()
    if not wanted:
        return
    if wanted not in _native.instruction_sets():
        supported = ", ".join(_native.instruction_sets())
        raise ArgumentError(f"TENSORSMITH_ISA is {wanted!r}, but this processor runs only {supported}")
    _native.use_instruction_set(wanted)


_obey_environment()


# Each cast asks these, and the native core answers by searching its table.
_has_decoder = cache(_native.can_decode)
_has_encoder = cache(_native.can_encode)


def can_decode(dtype: DType) -> bool:
    return dtype.kind != "opaque" and (_has_decoder(dtype.name) or dtype.name in _DECODED_BY_GGUF)


def can_encode(dtype: DType) -> bool:
    return dtype.kind != "opaque" and _has_encoder(dtype.name)


def uses_importance(dtype: DType) -> bool:
    """Q8_0 is only ever rounded, and so has no search for importance to guide."""
    return can_encode(dtype) and dtype.block_size >= 32 and dtype.name != "q8_0"


def _native_form(data: memoryview, dtype: DType) -> tuple[memoryview, str]:
    if dtype.name not in _DECODED_BY_GGUF or not data:
        return data, dtype.name if data else "float32"
    import numpy

    gguf = require("gguf", "gguf", f"decoding {dtype}")
    with numpy.errstate(all="ignore"):
        values = gguf.dequantize(numpy.frombuffer(data, numpy.uint8), gguf.GGMLQuantizationType[dtype.name.upper()])
    return numpy.ascontiguousarray(values, numpy.float32).data.cast("B"), "float32"


def compare(
    a: memoryview, dtype_a: DType, b: memoryview, dtype_b: DType, rtol: float, atol: float, equal_nan: bool
) -> tuple[int, int, int, float, int, float, int, float, float, float, float]:
    return _native.compare(*_native_form(a, dtype_a), *_native_form(b, dtype_b), rtol, atol, equal_nan)


def summarize(
    data: memoryview, dtype: DType
) -> tuple[int, int, int, int, tuple[float, float], tuple[float, float], float, float]:
    return _native.summarize(*_native_form(data, dtype))


def follow(
    data: memoryview, dtype: DType, earlier: memoryview, earlier_dtype: DType
) -> tuple[int, int, int, int, float, float, float, float, int]:
    return _native.follow(*_native_form(data, dtype), *_native_form(earlier, earlier_dtype))


def histogram(data: memoryview, dtype: DType, low: float, high: float, bins: int) -> list[int]:
    return _native.histogram(*_native_form(data, dtype), low, high, bins)


def cast(source: memoryview, source_dtype: DType, out: memoryview, dtype: DType, *, saturate: bool) -> int | None:
    """Cast every element, and return the position of the first that overflowed."""
    position = _native.cast(*_native_form(source, source_dtype), out, dtype.name, saturate)
    return None if position < 0 else position


def weighted_cast(rows: memoryview, importance: memoryview, out: memoryview, dtype: DType) -> int | None:
    """As `cast`, from float32 to blocks. `importance` has a float32 for each column, finite and not negative."""
    position = _native.weighted_cast(rows, importance, out, dtype.name)
    return None if position < 0 else position


def copy(source: memoryview, layout: Layout, out: memoryview, out_layout: Layout, item_bytes: int) -> None:
    """Copy between two views of the same shape that don't overlap."""
    _native.copy(
        layout.shape,
        item_bytes,
        source,
        layout.strides,
        layout.offset,
        out,
        out_layout.strides,
        out_layout.offset,
    )


def _word_bytes(dtype: DType) -> int:
    return dtype.block_bytes // 2 if dtype.kind == "complex" else dtype.block_bytes


def swap_bytes(data: memoryview, dtype: DType) -> None:
    _native.swap_bytes(data, _word_bytes(dtype))


def negate(data: memoryview, dtype: DType) -> None:
    word = _word_bytes(dtype)
    _native.negate(data, word, word, dtype.kind in ("float", "complex"))


def conjugate(data: memoryview, dtype: DType) -> None:
    word = _word_bytes(dtype)
    _native.negate(data[word:], word, 2 * word, True)
