"""The integers of compressed-tensors: int8, and those packed into words. Its floats are in fp8.py and fp4.py."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.quantization.base import ACTIVATION_SCALES, Context, Match, Quantized, Scheme, including, undecodable
from tensorsmith.quantization.blocks import blocks_of, configured_blocks, weight_settings
from tensorsmith.quantization.steps import decoded_by_group, float_scales, floats, unpacked, with_input_scales
from tensorsmith.sources.scaled import scaled, shifted
from tensorsmith.sources.view import View

METHODS = ("compressed-tensors", "modelopt")

_WORD_BITS = 32
_PARTS = ("weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx", "pre_quant_scale", *ACTIVATION_SCALES)


class _Integers(NamedTuple):
    """What the config says of all its groups of integers."""

    widths: tuple[int, ...]
    required: tuple[str, ...]


def _integers(context: Context) -> _Integers | None:
    """None if the config is damaged."""
    try:
        groups = [each for each in weight_settings(context.settings) if each.get("type", "int") == "int"]
        widths = sorted({int(each["num_bits"]) for each in groups if "num_bits" in each})
    except (ValueError, TypeError, AttributeError, OverflowError):
        return None
    needs = {
        "weight_zero_point": [each.get("symmetric") is False for each in groups],
        "weight_g_idx": [each.get("actorder") in ("group", True) for each in groups],
    }
    return _Integers(tuple(widths), tuple(suffix for suffix, answers in needs.items() if set(answers) == {True}))


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    if (leaf, tensor.dtype.name) not in (("weight", "int8"), ("weight_packed", "int32")):
        return None
    suffixes, blocks = (leaf, *context.present(stem, _PARTS)), context.once(configured_blocks)
    if (integers := context.once(_integers)) is None:
        return stem, undecodable("compressed-tensors", suffixes, "the config_groups in its config.json are damaged")
    widths, suffixes = integers.widths, including(suffixes, integers.required)
    if leaf == "weight":
        is_comfy = context.is_described_by_comfy or f"{stem}comfy_quant" in context.tensors  # and perhaps rotated
        is_scaled = "weight_scale" in suffixes or context.method == "compressed-tensors"
        return (stem, Scheme("int8", suffixes, _decode_int8, blocks)) if is_scaled and not is_comfy else None
    label = f"packed int{widths[0]}" if len(widths) == 1 else "packed integers"
    return stem, Scheme(label, suffixes, _decode_packed, (blocks, widths), _shape_of_packed)


def _decode_int8(weight: Quantized) -> View:
    codes, scales = weight.codes, float_scales(weight.part("weight_scale"))
    if "weight_g_idx" in weight.scheme.suffixes:
        raise ArgumentError("it has int8 weights in reordered groups, which tensorsmith doesn't decode")
    try:
        blocks = blocks_of(codes.shape, scales.shape, weight.scheme.settings)
    except ArgumentError as error:
        raise ArgumentError(f"it has int8 weights, and {error}") from None
    values = scaled(codes, blocks, scales, weight.optional("weight_zero_point", "zero points"))
    return with_input_scales(values, weight, "pre_quant_scale")


def _shape_of_packed(weight: Quantized) -> Shape:
    shape = weight.part("weight_shape", "dimensions")
    if shape.shape != (weight.codes.ndim,) or shape.dtype.kind != "int":
        raise weight.misfit(weight.codes, shape)
    return as_shape(map(int, memoryview(shape.astype("int64").tobytes()).cast("q")))


def _decode_packed(weight: Quantized) -> View:
    """Each code and each zero point has half the range added."""
    (configured, widths), shape = weight.scheme.settings, _shape_of_packed(weight)
    words, scales = weight.codes, float_scales(weight.part("weight_scale"))
    fitting = [bits for bits in widths or range(1, 9) if -(-shape[-1] * bits // _WORD_BITS) == words.shape[-1]]
    if len(fitting) != 1 or len(shape) < 2 or shape[:-1] != words.shape[:-1]:
        raise ArgumentError(f"its codes {list(words.shape)} fit no one width of integer for the shape {list(shape)}")
    (bits,) = fitting
    codes, blocks = unpacked(words, bits, shape[-1]), blocks_of(shape, scales.shape, configured)
    zeros = _zero_points(weight, scales, bits)
    groups = weight.optional("weight_g_idx", "groups")
    if groups is None:
        return scaled(codes, blocks, scales, zeros)
    return decoded_by_group(words, bits, shape[-1], groups, scales, zeros)


def _zero_points(weight: Quantized, scales: View, bits: int) -> View:
    """They are packed down the columns, unless there is one for the whole tensor or the file is an old one."""
    zeros, half = weight.optional("weight_zero_point", "zero points"), floats(2 ** (bits - 1))
    if zeros is None:
        return half[0].broadcast_to(scales.shape)
    if zeros.dtype.name != "int32":
        return shifted(zeros, zeros.shape, half)
    if zeros.ndim != scales.ndim or zeros.ndim < 2 or zeros.shape[-1] != scales.shape[-1]:
        raise weight.misfit(weight.codes, scales, zeros)
    order = (*range(zeros.ndim - 2), -1, -2)
    return unpacked(zeros.transpose(order), bits, scales.shape[-2]).transpose(order)
