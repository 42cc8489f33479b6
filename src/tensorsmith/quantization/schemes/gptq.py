"""GPTQ and AWQ, which have the same names: `qweight`, `qzeros` and `scales`, all with the inputs on the first axis.

GPTQ packs its codes down the columns, and may give each input's group in `g_idx`. AWQ packs them along the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.quantization.base import ONE_SHARD, Context, Match, Quantized, Scheme, including, undecodable
from tensorsmith.quantization.blocks import blocks_of, configured_blocks
from tensorsmith.quantization.steps import decoded_by_group, unpacked
from tensorsmith.sources.computed import Operand, Output, computed
from tensorsmith.sources.scaled import scaled
from tensorsmith.sources.view import View

METHODS = ("gptq", "awq")

_WORD_BITS = 32
_WIDTHS = (2, 3, 4, 8)


class _Settings(NamedTuple):
    bits: int
    blocks: tuple[Shape, ...]
    has_lowered_zeros: bool = False


def _layout(context: Context) -> str:
    """The config's name for the order of the codes. Each writer has its own key."""
    settings = context.settings
    if settings.get("is_marlin_format"):
        return "marlin"
    layout = settings.get("checkpoint_format") or settings.get("format") or ""
    if context.method == "awq" or "w_bit" in settings:
        layout = settings.get("version") or layout
    return str(layout).lower()


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    if leaf != "qweight":
        return None
    suffixes = (leaf, *context.present(stem, ("qzeros", "scales", "g_idx", "scaled_zeros", "wf")))
    settings, method, layout = context.settings, context.method, context.once(_layout)
    scales, zeros = context.tensors.get(f"{stem}scales"), context.tensors.get(f"{stem}qzeros")
    label = method or "GPTQ or AWQ"
    if layout not in ("", "gptq", "gptq_v2", "gemm"):
        return stem, undecodable(f"{label}'s {layout} layout", suffixes)
    if scales is None or zeros is None:
        why = f"its {label} scales or zero points are missing. {ONE_SHARD}"
        return stem, undecodable(label, suffixes, why)
    if tensor.dtype.name == zeros.dtype.name == "int32" and tensor.ndim == scales.ndim == zeros.ndim == 2:
        outputs, blocks = scales.shape[1], context.once(configured_blocks)
        bits = zeros.shape[1] * _WORD_BITS // max(outputs, 1)
        if tensor.shape[1] == outputs and bits in _WIDTHS and method != "awq":
            own = _Settings(bits, blocks, has_lowered_zeros=layout != "gptq_v2")
            is_shuffled = settings.get("desc_act") and settings.get("group_size") != -1
            suffixes = including(suffixes, ("g_idx",) if is_shuffled else ())
            return stem, Scheme(f"GPTQ int{bits}", suffixes, _decode_gptq, own, _shape_of_gptq)
        if 8 * tensor.shape[1] == outputs and bits == 4 and method != "gptq":
            return stem, Scheme("AWQ int4", suffixes, _decode_awq, _Settings(bits, blocks), _shape_of_awq)
    return stem, undecodable(f"a layout of {label} whose codes are {tensor.dtype} {list(tensor.shape)}", suffixes)


class _AddOne(NamedTuple):
    """The first version stores each zero point less one. It subtracts from whole words, unless fields cross those."""

    bits: int

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        carry_limit = self.bits if _WORD_BITS % self.bits else _WORD_BITS
        nbytes = len(outputs[0])
        stored, all_ones = int.from_bytes(operands[0], "little"), (1 << 8 * nbytes) - 1
        ones = all_ones // ((1 << self.bits) - 1)  # the lowest bit of each field
        tops = (all_ones // ((1 << carry_limit) - 1)) << (carry_limit - 1)  # where a carry must stop
        outputs[0][:] = (((stored & ~tops) + ones) ^ (stored & tops)).to_bytes(nbytes, "little")


def _raised(zeros: View, bits: int) -> View:
    tile = (1, bits if _WORD_BITS % bits else 1)
    return computed(_AddOne(bits), [Operand(zeros, tile)], Output(zeros.dtype, zeros.shape, tile))[0]


def _shape_of_gptq(weight: Quantized) -> Shape:
    words, outputs = weight.codes.shape
    return outputs, words * _WORD_BITS // weight.scheme.settings.bits


def _decode_gptq(weight: Quantized) -> View:
    bits, blocks, has_lowered_zeros = weight.scheme.settings
    words, scales, zeros = weight.codes, weight.part("scales").T, weight.part("qzeros", "zero points")
    if zeros.shape[1] * _WORD_BITS != words.shape[1] * bits:
        raise weight.misfit(words, zeros)
    zero_points = unpacked(_raised(zeros, bits) if has_lowered_zeros else zeros, bits).T
    if (groups := weight.optional("g_idx", "groups")) is not None:
        return decoded_by_group(words.T, bits, groups.size, groups, scales, zero_points)
    shape = _shape_of_gptq(weight)
    return decoded_by_group(words.T, bits, shape[1], blocks_of(shape, scales.shape, blocks)[1], scales, zero_points)


def _shape_of_awq(weight: Quantized) -> Shape:
    inputs, words = weight.codes.shape
    return 8 * words, inputs


def _decode_awq(weight: Quantized) -> View:
    codes, zeros = (unpacked(words, 4, order="evens first").T for words in (weight.codes, weight.part("qzeros")))
    scales = weight.part("scales").T
    if zeros.shape != scales.shape or len(scales) != len(codes):
        raise weight.misfit(weight.codes, weight.part("qzeros"), weight.part("scales"))
    return scaled(codes, blocks_of(codes.shape, scales.shape, weight.scheme.settings.blocks), scales, zeros)
