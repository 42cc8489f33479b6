"""bitsandbytes: NF4 and FP4, which describe themselves in a tensor of JSON, and int8."""

from __future__ import annotations

from math import prod
from typing import Any

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.base.units import KIB, MIB
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import parse_json, parsing
from tensorsmith.quantization.base import Context, Match, Quantized, Scheme
from tensorsmith.quantization.steps import floats, looked_up, unpacked
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.prerequisite import holder
from tensorsmith.sources.scaled import divided, scaled, shifted
from tensorsmith.sources.view import View

METHODS = ("bitsandbytes",)

_TABLES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_LONGEST_STATE = 64 * KIB
_LEAST_HELD, _MOST_HELD = 64 * KIB, 4 * MIB  # of scales. With fewer, the weight has only a chunk or two


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    """The 4-bit codes may be labelled as any dtype, so they are found from their state."""
    if leaf == "weight" and tensor.dtype.name == "int8" and f"{stem}SCB" in context.tensors:
        return stem, Scheme("bitsandbytes int8", (leaf, *context.present(stem, ("SCB", "weight_format"))), _decode_int8)
    if not (leaf.startswith("bitsandbytes__") and stem.endswith(".quant_state.")):
        return None
    name, state = stem.removesuffix(".quant_state."), f".quant_state.{leaf}"
    label = f"bitsandbytes {leaf.removeprefix('bitsandbytes__').upper()}"
    # The shape is in the state, and not in the parts' layouts, so weights can't share their Scheme.
    return name, Scheme(label, ("", state, *context.present(name, _TABLES)), _decode_4bit, name, _shape_of_4bit, "")


def _state(weight: Quantized) -> dict[str, Any]:
    state = weight.part(weight.scheme.suffixes[1], "settings")
    if state.nbytes > _LONGEST_STATE:
        raise weight.misfit(state)
    return dict(parse_json(state.tobytes().decode(), state.name))


def _shape_of_4bit(weight: Quantized) -> Shape:
    with parsing(weight.name):
        return as_shape(_state(weight)["shape"])


def _flat(tensor: View) -> View:
    return deferred_reshape(tensor, (tensor.size,))


def _scales(weight: Quantized, state: dict[str, Any]) -> View:
    """With double quantisation they are codes themselves."""
    scales = _flat(weight.part(".absmax"))
    if "nested_blocksize" not in state:
        return scales
    values = looked_up(scales, weight.part(".nested_quant_map"), 8)
    centred = scaled(values, as_shape(state["nested_blocksize"]), weight.part(".nested_absmax"))
    decoded = shifted(centred, centred.shape, floats(float(state["nested_offset"])))
    # Decoding them for each chunk would cost more Python than the codes do.
    return View(holder(decoded), decoded.layout) if _LEAST_HELD <= decoded.nbytes <= _MOST_HELD else decoded


def _decode_4bit(weight: Quantized) -> View:
    state = _state(weight)
    shape = as_shape(state["shape"])
    codes = unpacked(_flat(weight.codes), 4, prod(shape), "high first")
    values = looked_up(codes, weight.part(".quant_map"), 4)
    return deferred_reshape(scaled(values, as_shape(state["blocksize"]), _scales(weight, state)), shape)


def _decode_int8(weight: Quantized) -> View:
    codes, largest, layout = weight.codes, weight.part("SCB"), weight.optional("weight_format", "settings")
    if codes.ndim != 2 or largest.shape != codes.shape[:1]:
        raise weight.misfit(codes, largest)
    if layout is not None and (layout.size != 1 or any(layout.tobytes())):
        raise ArgumentError(
            "its int8 codes are in one of bitsandbytes' tiled layouts, which tensorsmith doesn't decode"
        )
    return scaled(codes, (1, codes.shape[1]), divided(largest, largest.shape, floats(127)))
