"""Which device kernel a piece of work needs, and with which arguments. Nothing here needs a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, product
from math import gcd, prod
from pathlib import Path
from typing import NamedTuple

from tensorsmith import _native
from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType

# Without these, subnormals would be flushed and products fused, and the bits would differ from the CPU's.
COMPILER_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")

_MOST_AXES = 6
_WIDEST_WORD = 16
_LANES = 4
# Each dtype's conversion in scalar.h.
SCALAR_TYPES = {
    "bool": "Bool",
    **{f"{sign}int{bits}": f"Integer<{sign or 'i'}{bits}, float>" for sign in ("", "u") for bits in (8, 16)},
    **{f"{sign}int32": f"Integer<{sign or 'i'}32, double>" for sign in ("", "u")},
    **{f"{sign}int64": f"Integer<{sign or 'i'}64, {sign or 'i'}64>" for sign in ("", "u")},
    "float64": "NativeFloat<double>",
    "float32": "NativeFloat<float>",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float8_e4m3fn": "Float8E4M3",
    "float8_e4m3fnuz": "Float8E4M3Uz",
    "float8_e5m2": "Float8E5M2",
    "float8_e5m2fnuz": "Float8E5M2Uz",
    "float8_e8m0fnu": "Float8E8M0",
    "complex32": "ComplexOf<Float16>",
    "complex64": "ComplexOf<NativeFloat<float>>",
    "complex128": "ComplexOf<NativeFloat<double>>",
}


class Launch(NamedTuple):
    definitions: str  # which choose the kernel and specialise it
    threads: int
    arguments: tuple[int, ...]  # each 64 bits wide


@cache
def source_of(definitions: str) -> str:
    scalar = Path(_native.__file__).with_name("scalar.h").read_text()
    kernels = Path(__file__).with_name("kernels.cu").read_text()
    return "\n".join(("#define TS_INLINE inline __device__", scalar.replace("#pragma once", ""), definitions, kernels))


def cast(
    source: int, source_dtype: DType, target: int, dtype: DType, count: int, saturate: bool, report: int
) -> Launch:
    """Both addresses must be aligned to their elements. The first overflow goes to `report`, unless that is 0."""
    is_packed = count % _LANES == 0 and not (source | target) % _WIDEST_WORD
    lanes = _LANES if is_packed else 1
    types = f"using From = {SCALAR_TYPES[source_dtype.name]}; using To = {SCALAR_TYPES[dtype.name]};"
    arguments = (source, target, count // lanes, saturate, report)
    return Launch(f"#define TS_CAST\n{types} constexpr int kLanes = {lanes};", count // lanes, arguments)


def _merged_axes(layout: Layout, target: Layout, item_bytes: int) -> list[tuple[int, int, int]]:
    """(length, source stride, target stride) in bytes, innermost first. The first is dense on both sides."""
    axes = [(item_bytes, 1, 1)]
    given = sorted(zip(layout.shape, layout.strides, target.strides, strict=True), key=lambda axis: abs(axis[2]))
    for length, source_step, target_step in given:
        inner, inner_source, inner_target = axes[-1]
        steps = (source_step * item_bytes, target_step * item_bytes)
        if steps == (inner * inner_source, inner * inner_target):
            axes[-1] = (inner * length, inner_source, inner_target)
        elif length > 1:
            axes.append((length, *steps))
    return axes


def copy(source: int, layout: Layout, target: int, target_layout: Layout, item_bytes: int) -> Iterator[Launch]:
    """Neighbouring threads write neighbouring words, each as wide as the alignment of everything allows."""
    if not layout.size:
        return
    source, target = source + layout.offset * item_bytes, target + target_layout.offset * item_bytes
    (run, _, _), *axes = _merged_axes(layout, target_layout, item_bytes)
    word = gcd(_WIDEST_WORD, run, source, target, *(step for _, *steps in axes for step in steps))
    axes = [(run // word, word, word)] * (run > word or not axes) + axes
    inner, outer = axes[:_MOST_AXES], axes[_MOST_AXES:]
    count = prod(length for length, _, _ in inner)
    index = "u32" if count < 2**31 else "u64"
    definitions = f"#define TS_COPY\nconstexpr int kWord = {word}, kRank = {len(inner)}; using Index = {index};"
    padded = [number for axis in (*inner, *[(1, 0, 0)] * (_MOST_AXES - len(inner))) for number in axis]
    for position in product(*(range(length) for length, _, _ in outer)):
        shifts = [sum(at * axis[side] for at, axis in zip(position, outer, strict=True)) for side in (1, 2)]
        yield Launch(definitions, count, (source + shifts[0], target + shifts[1], count, *padded))


def runs_table(source: int, offsets: Sequence[int], sizes: Sequence[int], target: int) -> tuple[int, list[int]]:
    """The width of a word, and the table that `copy_runs` needs on the device."""
    word = gcd(_WIDEST_WORD, source, target, *offsets, *sizes)
    ends = list(accumulate(sizes))
    shifts = [offset + size - end for offset, size, end in zip(offsets, sizes, ends, strict=True)]
    return word, [number // word for number in (*ends, *shifts)]


def copy_runs(source: int, target: int, nbytes: int, word: int, table: int, runs: int) -> Launch:
    count = nbytes // word
    return Launch(f"#define TS_RUNS\nconstexpr int kWord = {word};", count, (source, target, count, table, runs))
