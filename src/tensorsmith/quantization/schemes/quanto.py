"""optimum-quanto: int8 and FP8 in `weight._data`, and 2 or 4 bits in `weight._data._data`."""

from __future__ import annotations

import re

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.models.config import sections
from tensorsmith.quantization.base import ACTIVATION_SCALES, Context, Match, Quantized, Scheme, undecodable
from tensorsmith.quantization.blocks import blocks_of
from tensorsmith.quantization.steps import floats, looked_up
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.scaled import scaled, shifted
from tensorsmith.sources.view import View

METHODS = ("quanto",)

_PARTS = ("weight._scale", "weight._shift", *ACTIVATION_SCALES)
_CONVOLUTION = r"conv|(patch|pos)_embed"  # whose bias doesn't tell the shape of its kernel
# The axis that has the model's hidden size.
_HIDDEN_AXES = {
    "q_proj": 1,
    "k_proj": 1,
    "v_proj": 1,
    "gate_proj": 1,
    "up_proj": 1,
    "lm_head": 1,
    "o_proj": 0,
    "down_proj": 0,
}


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    codes = next((each for each in ("weight._data", "weight._data._data") if (stem + leaf).endswith(each)), None)
    if leaf != "_data" or codes is None:
        return None
    stem = (stem + leaf).removesuffix(codes)
    suffixes = (codes, *context.present(stem, _PARTS))
    if codes == "weight._data":
        return stem, Scheme("quanto FP8" if tensor.is_floating_point else "quanto int8", suffixes, _decode_bytes)
    scales = context.tensors.get(f"{stem}weight._scale")
    if scales is None or tensor.ndim != 2 or scales.shape[1:] != (1,) or not tensor.size:
        return stem, undecodable("a layout of quanto's packed integers", suffixes)
    groups = len(scales)
    shape = _shape_from_outside(stem, groups * tensor.shape[1], context)
    widths = [bits for bits in (4, 2) if -(-groups * bits // 8) == len(tensor)]
    if shape is None or len(widths) != 1:
        why = "quanto doesn't save the shape of a packed weight, and neither a bias nor config.json shows this one's"
        return stem, undecodable("quanto's packed integers", suffixes, why)
    return stem, Scheme(f"quanto int{widths[0]}", suffixes, _decode_packed, (widths[0], shape), _shape_of_packed)


def _shape_from_outside(stem: str, size: int, context: Context) -> Shape | None:
    if re.search(_CONVOLUTION, ".".join(stem.split(".")[-3:])):
        return None
    axis = _HIDDEN_AXES.get(stem.removesuffix(".").rpartition(".")[2])
    length: object
    if (bias := context.tensors.get(f"{stem}bias")) is not None:
        axis, length = 0, bias.size
    else:
        widths = [section["hidden_size"] for _, section in sections(dict(context.config)) if "hidden_size" in section]
        length = widths[0] if len(widths) == 1 else None
    if axis is None or not isinstance(length, int) or length <= 0 or size % length:
        return None
    return (size // length, length) if axis else (length, size // length)


def _decode_bytes(weight: Quantized) -> View:
    codes, scales = weight.codes, weight.part("weight._scale")
    return scaled(codes, blocks_of(codes.shape, scales.shape, ()), scales)


def _shape_of_packed(weight: Quantized) -> Shape:
    shape: Shape = weight.scheme.settings[1]
    return shape


def _decode_packed(weight: Quantized) -> View:
    """A row is one group. The rows are cut into bands, and each band has its own bits of every byte."""
    bits, shape = weight.scheme.settings
    scales, shifts = weight.part("weight._scale"), weight.part("weight._shift", "shifts")
    group, mask = weight.codes.shape[1], (1 << bits) - 1
    tables = [floats(*(byte >> shift & mask for byte in range(256))) for shift in range(0, 8, bits)]
    codes = joined([looked_up(weight.codes, table, 8) for table in tables])[: len(scales)]
    if not shifts.is_floating_point:
        return deferred_reshape(scaled(codes, (1, group), scales, shifts), shape)
    negated = scaled(shifts, shifts.shape, floats(-1))
    return deferred_reshape(shifted(scaled(codes, (1, group), scales), (1, group), negated), shape)
