"""torchao's tensor subclasses: int8 and FP8 codes with scales by the block, and NF4.

Pickled, a weight's attributes are `w.qdata` and so on, and its settings are metadata under the same names.
Flattened for safetensors, they are `_w_qdata`, and the settings are JSON in the metadata entry `w`.
"""

from __future__ import annotations

import json
from itertools import count, takewhile
from math import prod

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.quantization.base import Context, Match, Quantized, Scheme, including, undecodable
from tensorsmith.quantization.steps import looked_up, unpacked, with_input_scales
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.scaled import divided, scaled, shifted
from tensorsmith.sources.view import View

METHODS = ("torchao",)

_AFFINE_CLASSES = ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor")
_AFFINE = ("qdata", "scale", "zero_point", "act_pre_scale", "act_quant_scale", "act_quant_zero_point", "scale_and_zero")
_NF4 = (".quantized_data", ".quantized_scalers", ".quantization_factor", ".scaler_mean", ".nf4")


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    name = stem.removesuffix(".")
    if leaf == "quantized_data" and name and f"{stem}quantized_scalers" in context.tensors:
        return name, _nf4(name, context)
    if leaf == "qdata" and name:
        suffixes = context.present(name, tuple(f".{each}" for each in _AFFINE))
        return name, _affine(tensor, suffixes, "", _pickled_class(context), _numbers(f"{name}.block_size", context))
    if leaf.startswith("_") and leaf.endswith("_qdata"):
        result = leaf[1:].removesuffix("_qdata")
        return stem, _flattened(stem, result, tensor, context)
    return None


def _flattened(stem: str, result: str, codes: Tensor, context: Context) -> Scheme:
    suffixes = context.present(stem, tuple(f"_{result}_{each}" for each in _AFFINE))
    try:
        described = json.loads(context.metadata.get(stem + result, "{}"))
        blocks = described.get("_data", {}).get("block_size")
        blocks = as_shape(blocks) if isinstance(blocks, list) else ()
        listed = tuple(f"_{result}_{each}" for each in described.get("_tensor_data_names", ()))
    except (ValueError, TypeError, AttributeError, RecursionError, FormatError):
        return undecodable("torchao", suffixes, "its torchao settings, in the file's metadata, are damaged")
    return _affine(codes, including(suffixes, listed), result, described.get("_type"), blocks)


def _numbers(key: str, context: Context) -> Shape:
    """A pickled list, which the metadata has entry by entry."""
    keys = takewhile(context.metadata.__contains__, (f"{key}.{axis}" for axis in count()))
    return as_shape([int(context.metadata[each]) for each in keys])


def _pickled_class(context: Context) -> str | None:
    """A pickle's classes are known for the whole file only, so one that we don't decode casts doubt on every weight."""
    ours = (name.rpartition(".")[2] for name in context.foreign_classes if name.startswith("torchao."))
    return next(
        (name for name in ours if name.endswith("Tensor") and name not in (*_AFFINE_CLASSES, "NF4Tensor")), None
    )


def _affine(codes: Tensor, suffixes: tuple[str, ...], result: str, kind: str | None, blocks: Shape) -> Scheme:
    if kind not in (None, *_AFFINE_CLASSES):
        return undecodable(f"torchao's {kind}", suffixes)
    if len(blocks) != codes.ndim or 0 in blocks:
        return undecodable("torchao", suffixes, "torchao keeps its block size in the file's metadata, which lacks it")
    label = "torchao FP8" if codes.is_floating_point else f"torchao {codes.dtype}"
    return Scheme(label, suffixes, _decode_affine, blocks, result=result)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _decode_affine(weight: Quantized) -> View:
    prefix, blocks = weight.scheme.suffixes[0].removesuffix("qdata"), weight.scheme.settings
    codes, scales = weight.codes, weight.part(f"{prefix}scale")
    zeros = weight.optional(f"{prefix}zero_point", "zero points")
    grid = tuple(-(-length // block) for length, block in zip(codes.shape, blocks, strict=True))
    is_fitting = all(_squeezed(each.shape) == _squeezed(grid) for each in (scales, zeros) if each is not None)
    if not is_fitting or codes.dtype.kind == "uint" or (zeros is not None and zeros.is_floating_point):
        raise weight.misfit(codes, scales)
    return with_input_scales(scaled(codes, blocks, scales, zeros), weight, f"{prefix}act_pre_scale")


def _nf4(name: str, context: Context) -> Scheme:
    suffixes, shape = context.present(name, _NF4), _numbers(f"{name}.shape", context)
    if not shape:
        return undecodable("torchao NF4", suffixes, "torchao keeps its shape in the file's metadata, which lacks it")
    return Scheme("torchao NF4", suffixes, _decode_nf4, shape, _shape_of_nf4, "")


def _shape_of_nf4(weight: Quantized) -> Shape:
    return as_shape(weight.scheme.settings)


def _block_for(values: View, factors: View) -> Shape:
    if values.ndim != 1 or not factors.size or values.size % factors.size:
        raise ArgumentError(f"its {values.size:,} values don't divide among {factors.size:,} scales")
    return (values.size // factors.size,)


def _decode_nf4(weight: Quantized) -> View:
    """Its scales are int8, around their mean."""
    shape = _shape_of_nf4(weight)
    scale_codes, factors = weight.part(".quantized_scalers"), weight.part(".quantization_factor")
    centred = divided(scale_codes, _block_for(scale_codes, factors), factors)
    scales = shifted(centred, centred.shape, weight.part(".scaler_mean"))
    values = looked_up(unpacked(weight.codes, 4, prod(shape), "high first"), weight.part(".nf4"), 4)
    return deferred_reshape(scaled(values, _block_for(values, scales), scales), shape)
