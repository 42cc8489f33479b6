"""8-bit floats, with one scale for the tensor, a channel or a block. Each writer has its own name for the scales."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.quantization.base import ACTIVATION_SCALES, Context, Match, Quantized, Scheme
from tensorsmith.quantization.blocks import blocks_of, configured_blocks
from tensorsmith.quantization.steps import float_scales, with_input_scales
from tensorsmith.sources.scaled import scaled
from tensorsmith.sources.view import View

METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt", "quark")
DTYPE_NAMES = frozenset(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"))

_SCALES_OF_A_WEIGHT = ("scale", "scales", "scale_weight", "qscale_weight")
_OTHERS = (*ACTIVATION_SCALES, "comfy_quant", "weight_zero_point", "pre_quant_scale")


class _Settings(NamedTuple):
    blocks: tuple[Shape, ...]
    is_comfy: bool


def _settings(context: Context) -> _Settings:
    return _Settings(configured_blocks(context), context.is_described_by_comfy)


@lru_cache(maxsize=64)
def _candidates(leaf: str) -> tuple[str, ...]:
    own = (f"{leaf}_scale_inv", f"{leaf}_scale")
    return (*own, *_SCALES_OF_A_WEIGHT, *_OTHERS) if leaf == "weight" else own


def match(stem: str, leaf: str, tensor: Tensor, context: Context) -> Match | None:
    if tensor.source.dtype.name not in DTYPE_NAMES:
        return None
    found = context.present(stem, _candidates(leaf))
    if not found or found[0] in _OTHERS:
        return None
    return stem, _scheme(leaf, found, context.once(_settings))


@lru_cache(maxsize=64)  # the largest models have FP8 weights, 70,000 of them
def _scheme(leaf: str, found: tuple[str, ...], settings: _Settings) -> Scheme:
    return Scheme("FP8", (leaf, *found), _decode, settings, result=leaf)


def _decode(weight: Quantized) -> View:
    _, suffix, *others = weight.scheme.suffixes
    blocks, is_comfy = weight.scheme.settings
    if others and others[0] not in _OTHERS:
        raise ArgumentError(f"both {weight.stem + suffix!r} and {weight.stem + others[0]!r} could be its scales")
    codes, scales = weight.codes, float_scales(weight.part(suffix))
    if (is_comfy or "comfy_quant" in others) and scales.size > 1 and scales.dtype.name == "float8_e8m0fnu":
        raise ArgumentError("it is ComfyUI's MXFP8, whose scales are in an order that tensorsmith doesn't decode")
    if codes.ndim == 3 and scales.shape == (codes.shape[0], codes.shape[2], 1) and suffix == "down_proj_scale":
        scales = scales.transpose(0, 2, 1)  # fbgemm has one for each output, which is an expert's last axis
    values = scaled(codes, blocks_of(codes.shape, scales.shape, blocks), scales)
    return with_input_scales(values, weight, "pre_quant_scale") if others else values
