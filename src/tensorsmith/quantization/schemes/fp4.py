"""4-bit floats in small blocks: MXFP4, whose scales are powers of two, and NVFP4, which has a scale of its scales."""

from __future__ import annotations

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.quantization.base import ACTIVATION_SCALES, Context, Match, Quantized, Scheme, undecodable
from tensorsmith.quantization.steps import along_rows, float4, float_scales, with_input_scales
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.scaled import divided, scaled
from tensorsmith.sources.view import View

METHODS = ("mxfp4", "fp8", "quark", "compressed-tensors", "modelopt")

_MX_BLOCK, _NV_BLOCK = 32, 16
_PARTS = ("weight_scale", "weight_global_scale", "weight_scale_2", "pre_quant_scale", "comfy_quant", *ACTIVATION_SCALES)


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    if tensor.dtype.name != "uint8":
        return None
    if leaf == "blocks" or leaf.endswith("_blocks"):
        return _match_blocks(stem, leaf, context)
    found = context.present(stem, _PARTS) if leaf in ("weight", "weight_packed") else ()
    is_nv = "weight_global_scale" in found or "weight_scale_2" in found
    if not is_nv and leaf != "weight_packed":
        return None
    if "comfy_quant" in found or context.is_described_by_comfy:  # in other orders, under the same names
        return stem, undecodable("ComfyUI's NVFP4", (leaf, *found))
    label, block = ("NVFP4", _NV_BLOCK) if is_nv else ("MXFP4", _MX_BLOCK)
    return stem, Scheme(label, (leaf, *found), _decode_rows, block, _shape_of_rows)


def _shape_of_rows(weight: Quantized) -> Shape:
    shape = weight.codes.shape
    return *shape[:-1], *(2 * length for length in shape[-1:])


def _decode_rows(weight: Quantized) -> View:
    """compressed-tensors divides by the global scale, and ModelOpt multiplies."""
    values, scales, block = float4(weight.codes), float_scales(weight.part("weight_scale")), weight.scheme.settings
    if scales.shape != (*values.shape[:-1], -(-values.shape[-1] // block)):
        raise weight.misfit(weight.codes, scales)
    for suffix, apply in (("weight_global_scale", divided), ("weight_scale_2", scaled)):
        if (factors := weight.optional(suffix)) is not None:
            for_each_expert = scales.ndim == 3 and factors.size > 1
            scales = apply(scales, (1, *scales.shape[1:]) if for_each_expert else scales.shape, factors)
    return with_input_scales(scaled(values, along_rows(values, block), scales), weight, "pre_quant_scale")


def _match_blocks(stem: str, leaf: str, context: Context) -> Match | None:
    """gpt-oss has `x_blocks` and `x_scales`, or in its first release `x.blocks` and `x.scales`."""
    name = stem + leaf
    stem = name[: -len("_blocks")]
    separator = name[len(stem) : -len("blocks")]
    found = (f"{separator}scales",) if f"{stem}{separator}scales" in context.tensors else ()
    if not stem or not (found or context.method == "mxfp4"):
        return None
    return stem, Scheme("MXFP4", (f"{separator}blocks", *found), _decode_blocks, separator, _shape_of_blocks, "")


def _shape_of_blocks(weight: Quantized) -> Shape:
    shape = weight.codes.shape
    return *shape[:-2], *(_MX_BLOCK * count for count in shape[-2:-1])


def _decode_blocks(weight: Quantized) -> View:
    blocks, scales = weight.codes, weight.part(f"{weight.scheme.settings}scales")
    if blocks.shape != (*scales.shape, _MX_BLOCK // 2) or not scales.shape:
        raise weight.misfit(blocks, scales)
    values = float4(deferred_reshape(blocks, (*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])))
    return scaled(values, along_rows(values, _MX_BLOCK), float_scales(scales))
