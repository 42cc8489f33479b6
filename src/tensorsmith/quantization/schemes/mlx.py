"""MLX: codes packed along the rows of a uint32 `weight`, with `scales` and, for integers, `biases`."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.quantization.base import Context, Match, Quantized, Scheme, including, undecodable
from tensorsmith.quantization.steps import along_rows, float4, float_scales, unpacked
from tensorsmith.sources.reinterpreted import reinterpreted
from tensorsmith.sources.scaled import scaled, shifted
from tensorsmith.sources.view import View

METHODS = ()  # its configs name none


class _Settings(NamedTuple):
    mode: str
    bits: int
    group: int


_FLOAT_MODES = {
    each.mode: each for each in (_Settings("mxfp4", 4, 32), _Settings("nvfp4", 4, 16), _Settings("mxfp8", 8, 32))
}


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    if leaf != "weight" or tensor.dtype.name != "uint32":
        return None
    suffixes = (leaf, *context.present(stem, ("scales", "biases")))
    if len(suffixes) == 1 and "bits" not in context.settings:
        return None
    override = context.settings.get(stem.removesuffix("."))  # a layer's own entry doesn't inherit the mode
    own = override if isinstance(override, dict) else context.settings
    bits, group = (own.get(key, context.settings.get(key)) for key in ("bits", "group_size"))
    if bits is None or group is None:
        why = "MLX keeps the width of its codes in config.json, which is missing. Give the model's whole folder"
        return stem, undecodable("MLX", suffixes, why)
    if not (isinstance(bits, int) and isinstance(group, int) and 0 < bits <= 8 and group > 0):
        return stem, undecodable("MLX", suffixes, "the bits or the group_size in its config.json is damaged")
    mode = str(own.get("mode") or "affine")
    if mode != "affine" and mode not in _FLOAT_MODES:
        return stem, undecodable(f"MLX's {mode}", suffixes)
    settings = _FLOAT_MODES.get(mode) or _Settings(mode, bits, group)
    suffixes = including(suffixes, ("scales", "biases") if mode == "affine" else ("scales",))
    label = f"MLX int{settings.bits}" if mode == "affine" else f"MLX {mode.upper()}"
    return stem, Scheme(label, suffixes, _decode, settings, _shape)


def _shape(weight: Quantized) -> Shape:
    shape = weight.codes.shape
    return *shape[:-1], *(words * 32 // weight.scheme.settings.bits for words in shape[-1:])


def _decode(weight: Quantized) -> View:
    mode, bits, group = weight.scheme.settings
    codes, scales = unpacked(weight.codes, bits), weight.part("scales")
    if (*scales.shape[:-1], *(group * count for count in scales.shape[-1:])) != codes.shape:
        raise weight.misfit(weight.codes, scales)
    blocks = along_rows(codes, group)
    if mode == "affine":
        biases = weight.part("biases", "biases")
        if biases.shape != scales.shape or not scales.is_floating_point:
            raise weight.misfit(weight.codes, scales, biases)
        return shifted(scaled(codes, blocks, scales), blocks, biases)
    values = float4(weight.codes) if bits == 4 else reinterpreted(codes, DTYPES["float8_e4m3fn"])
    return scaled(values, blocks, float_scales(scales, "float8_e4m3fn" if mode == "nvfp4" else "float8_e8m0fnu"))
