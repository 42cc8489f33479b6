"""The native kernels, on host memory. Each checks its extents and runs with the GIL released."""

import os

from tensorsmith import _native
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError
from tensorsmith.layout import Layout

compare = _native.compare
copy_runs = _native.copy_runs
histogram = _native.histogram
same_bytes = _native.same_bytes
scale = _native.scale
summarize = _native.summarize
instruction_set = _native.instruction_set


def _obey_environment() -> None:
    wanted = os.environ.get("TENSORSMITH_ISA", "").strip().lower()
    if not wanted:
        return
    if wanted not in _native.instruction_sets():
        supported = ", ".join(_native.instruction_sets())
        raise ArgumentError(f"TENSORSMITH_ISA is {wanted!r}, but this processor runs only {supported}")
    _native.use_instruction_set(wanted)


_obey_environment()


def can_decode(dtype: DType) -> bool:
    return dtype.kind != "opaque" and _native.can_decode(dtype.name)


def can_encode(dtype: DType) -> bool:
    return dtype.kind != "opaque" and _native.can_encode(dtype.name)


def cast(source: memoryview, source_dtype: DType, out: memoryview, dtype: DType, *, saturate: bool) -> int | None:
    """Cast every element, and return the position of the first that overflowed."""
    position = _native.cast(source, source_dtype.name, out, dtype.name, saturate)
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
