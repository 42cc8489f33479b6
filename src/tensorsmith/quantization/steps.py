"""The steps that decoders share, beside those of sources/scaled.py. Each gives a view, and reads nothing."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import lcm
from typing import Literal, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.quantization.base import Quantized
from tensorsmith.sources.computed import ALL, Operand, Output, computed, constant
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape
from tensorsmith.sources.reinterpreted import reinterpreted
from tensorsmith.sources.scaled import scaled
from tensorsmith.sources.view import View

FieldOrder = Literal["low first", "high first", "evens first"]

FLOAT32, UINT8 = DTYPES["float32"], DTYPES["uint8"]
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def floats(*values: float) -> View:
    return constant(struct.pack(f"<{len(values)}f", *values), FLOAT32)


class _Unpack(NamedTuple):
    bits: int
    order: FieldOrder

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        kernels.unpack(operands[0], outputs[0], len(outputs[0]) // extent[-1], self.bits, self.order)


def unpacked(words: View, bits: int, length: int | None = None, order: FieldOrder = "low first") -> View:
    """A byte for each field along the last axis, whatever dtype the words have. `length` leaves out padding."""
    word_bits = 8 * words.dtype.block_bytes
    if not words.shape or not 1 <= bits <= 8 or words.dtype.block_size > 1:
        raise ArgumentError(f"{words.dtype} {list(words.shape)} can't hold rows of {bits}-bit codes")
    length = words.shape[-1] * word_bits // bits if length is None else length
    if -(-length * bits // word_bits) != words.shape[-1]:
        raise ArgumentError(f"its codes are {words.dtype} {list(words.shape)}, which is not {length:,} of {bits} bits")
    leading, period = (1,) * (words.ndim - 1), lcm(bits, word_bits)
    output = Output(UINT8, (*words.shape[:-1], length), (*leading, period // bits))
    return computed(_Unpack(bits, order), [Operand(words, (*leading, period // word_bits))], output)[0]


def _look_up(extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
    kernels.look_up(operands[0], operands[1], outputs[0])


def looked_up(codes: View, table: View, bits: int) -> View:
    if codes.dtype != UINT8 or not codes.shape or table.size != 1 << bits:
        raise ArgumentError(f"its table has {table.size:,} entries for {codes.dtype} codes of {bits} bits")
    one = (1,) * codes.ndim
    entries = deferred_reshape(deferred_cast(table, FLOAT32), (*one[1:], table.size))
    operands = [Operand(codes, one), Operand(entries, (ALL,) * codes.ndim)]
    return computed(_look_up, operands, Output(FLOAT32, codes.shape, one))[0]


def float4(words: View) -> View:
    """From e2m1 codes, the low one first."""
    return looked_up(unpacked(words, 4), floats(*_E2M1, *(-value for value in _E2M1)), 4)


def float_scales(scales: View, byte_dtype: str = "float8_e8m0fnu") -> View:
    """Writers without the 8-bit float of their scales store those as bytes."""
    if scales.dtype.name == "uint8":
        return reinterpreted(scales, DTYPES[byte_dtype])
    if not scales.is_floating_point:
        raise ArgumentError(f"its scales are {scales.dtype}, in a packing that tensorsmith doesn't decode")
    return scales


class _DecodeColumns(NamedTuple):
    bits: int
    group_size: int

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        self.into(FLOAT32, extent, operands, outputs[0])

    def into(self, dtype: DType, extent: Shape, operands: Sequence[memoryview], out: memoryview) -> bool:
        words, scales, zeros, *indexes = operands
        groups = indexes[0] if indexes else memoryview(b"")
        fits = kernels.decode_columns(
            words, self.bits, extent[0], groups, self.group_size, scales, zeros, out, dtype.name
        )
        if fits is None:
            raise FormatError("a quantised weight is damaged: its g_idx names a group that has no scale")
        return fits


def decoded_by_group(words: View, bits: int, inputs: int, groups: View | int, scales: View, zeros: View) -> View:
    """(code - zero point) * scale, for a matrix whose rows are packed into int32 words.

    `groups` is their size, or has the group of each input. It is fastest if all are stored transposed, as GPTQ's are.
    """
    rows = words.shape[0]
    if isinstance(groups, View) and groups.size != inputs:
        raise ArgumentError(f"it has {inputs:,} inputs, but its g_idx gives the groups of {groups.size:,}")
    if words.shape != (rows, -(-inputs * bits // 32)) or not scales.shape == zeros.shape == (rows, scales.shape[-1]):
        raise ArgumentError(
            f"its codes {list(words.shape)} and scales {list(scales.shape)} don't fit {inputs:,} inputs"
        )
    matrices = (words, deferred_cast(scales, FLOAT32), deferred_cast(zeros, FLOAT32))
    operands = [Operand(matrix, (1, ALL), is_column_major=True) for matrix in matrices]
    if isinstance(groups, View):
        operands.append(Operand(deferred_reshape(deferred_cast(groups, DTYPES["int32"]), (1, inputs)), (ALL, ALL)))
    kernel = _DecodeColumns(bits, 0 if isinstance(groups, View) else groups)
    return computed(kernel, operands, Output(FLOAT32, (rows, inputs), (1, max(1, inputs))))[0]


def along_rows(tensor: View, group: int) -> Shape:
    """The block of `group` neighbours on the last axis."""
    return *(1,) * (tensor.ndim - 1), group


def with_input_scales(values: View, weight: Quantized, suffix: str) -> View:
    """Folds in the factors by which the layer multiplies its inputs, if it has any."""
    factors = weight.optional(suffix, "input scales")
    return values if factors is None else scaled(values, (*values.shape[:-1], 1), factors)
