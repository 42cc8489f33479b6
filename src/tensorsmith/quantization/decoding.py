"""Quantisation schemes that spread one weight over several named tensors, as Hugging Face models do."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import parsing
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.scaled import reinterpreted, scaled
from tensorsmith.sources.source import Broken
from tensorsmith.sources.view import after_step

_FLOAT32, _E8M0 = DTYPES["float32"], DTYPES["float8_e8m0fnu"]
_MX_BLOCK = 32
# Values of `quant_method` whose files may hold FP8 or MXFP4. The tensors themselves then decide.
_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt", "quark")
_OTHER_SCHEMES = {
    "GPTQ or AWQ": re.compile(r"(^|\.)(qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(absmax|quant_map|SCB|quant_state\.bitsandbytes__\w+)$"),
    "packed compressed-tensors": re.compile(r"(^|\.)weight_packed$"),
    "NVFP4": re.compile(r"weight_(scale_2|global_scale)$"),
    "HQQ": re.compile(r"(^|\.)W_q$"),
}
_OTHER_ENDINGS = ("qweight", "qzeros", "g_idx", "absmax", "quant_map", "SCB", "_packed", "_2", "global_scale", "W_q")


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.name.startswith(("float8_e4", "float8_e5"))


def _scale_names(name: str, names: Container[str]) -> list[str]:
    module = name.removesuffix("weight")
    siblings = [module + last for last in ("scale", "scales", "scale_weight", "qscale_weight") if module != name]
    siblings += [name.removesuffix("data") + "scale"] if name.endswith("._data") else []
    return [each for each in (f"{name}_scale_inv", f"{name}_scale", *siblings) if each in names]


def tag_scaled(tensors: Mapping[str, Tensor], all_names: Container[str], *, is_declared: bool) -> None:
    """`is_declared` says that a config calls the model quantised, so that FP8 has scales even if they are missing."""
    for name, tensor in tensors.items():
        if _is_fp8(tensor) and (is_declared or _scale_names(name, all_names)):
            tensor.source.tag = "scaled"


def _configured_blocks(settings: Mapping[str, Any]) -> Iterator[Shape]:
    if size := settings.get("weight_block_size"):
        yield as_shape(size)
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if size := weights.get("block_structure") or (
            [1, weights["group_size"]] if (weights.get("group_size") or 0) > 0 else None
        ):
            yield as_shape(map(int, size.split("x")) if isinstance(size, str) else size)


@lru_cache(maxsize=256)  # a model has few shapes
def _blocks(shape: Shape, grid: Shape, configured: tuple[Shape, ...]) -> Shape:
    """The block that one scale covers. With ragged edges the shapes alone can't tell, so the config must."""
    if all(count == 1 for count in grid):
        return shape
    grid = (*grid, *[1] * (len(shape) - len(grid)))  # a scale for each row, or for each expert
    if len(grid) == len(shape):
        axes = list(zip(shape, grid, strict=True))
        for size in configured:
            blocks = (*[1] * len(shape), *size)[-len(shape) :]
            if all(
                block > 0 and -(-length // block) == count for (length, count), block in zip(axes, blocks, strict=True)
            ):
                return blocks
        is_plain = [count in (1, length) for length, count in axes]
        is_even = [count > 0 and length % count == 0 and (length // count).bit_count() == 1 for length, count in axes]
        if all(is_plain) or (not configured and all(map(max, is_plain, is_even))):
            return tuple(length // max(count, 1) for length, count in axes)
    source = (
        f"the block size {list(configured[0])} of config.json"
        if configured
        else "any sure block size without config.json"
    )
    raise ArgumentError(f"its shape {list(shape)} and its scales' {list(grid)} don't fit {source}")


def _as_scales(scales: Tensor) -> Tensor:
    if scales.dtype.name == "uint8":
        return reinterpreted(scales, _E8M0, scales.shape)
    if not scales.is_floating_point:
        raise ArgumentError(f"its scales are {scales.dtype}, in a packing that tensorsmith doesn't decode")
    return scales


def _fp8(weight: Tensor, scales: Tensor | None, configured: tuple[Shape, ...]) -> Tensor:
    if scales is None:
        raise ArgumentError("its scales are missing. If this is one shard, give the model's whole folder")
    return scaled(weight, _blocks(weight.shape, scales.shape, configured), _as_scales(scales))


def _mxfp4(blocks: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        raise ArgumentError("its MXFP4 scales are missing. If this is one shard, give the model's whole folder")
    if blocks.shape != (*scales.shape, _MX_BLOCK // 2) or not scales.shape:
        raise ArgumentError(f"its blocks {list(blocks.shape)} and its scales {list(scales.shape)} are not MXFP4's")
    shape = (*scales.shape[:-1], scales.shape[-1] * _MX_BLOCK)
    values = reinterpreted(blocks, DTYPES["float4_e2m1fn"], shape)
    return scaled(values, (*[1] * (len(shape) - 1), _MX_BLOCK), _as_scales(scales))


def _other_scheme(name: str, tensor: Tensor, tensors: Mapping[str, Tensor], method: str | None) -> str | None:
    is_integer = tensor.dtype.kind in ("int", "uint")
    if method and method not in _METHODS:
        return method if is_integer or _is_fp8(tensor) else None
    for scheme, pattern in _OTHER_SCHEMES.items() if name.endswith(_OTHER_ENDINGS) or "quant_state" in name else ():
        if pattern.search(name):
            return scheme
    if (is_integer or tensor.dtype.block_size > 1) and tensor.dtype.kind != "quantized" and _scale_names(name, tensors):
        return f"{tensor.dtype} weights and separate scales ({method or 'an unknown method'})"
    return None


class Decoded(NamedTuple):
    tensors: dict[str, Tensor]
    notes: list[str]
    is_changed: bool


def decoded(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], where: str) -> Decoded:
    """Every quantised tensor as float32. One that can't be decoded is Broken, and so fails only if it is selected."""
    method = str(settings.get("quant_method") or "").lower() or ("bitsandbytes" if "load_in_8bit" in settings else None)
    with parsing(f"{where}config.json"):
        configured = tuple(_configured_blocks(settings))
    results: dict[str, Tensor] = {}
    consumed: list[str] = []
    is_changed = is_refused = False
    for name, tensor in tensors.items():
        scale_name, result = None, None
        try:
            if scheme := _other_scheme(name, tensor, tensors, method):
                is_refused = True
                raise ArgumentError(f"it is quantised with {scheme}, which tensorsmith doesn't decode")
            if tensor.source.tag == "scaled":
                scale_name = _only_scale_name(name, tensors)
                result = _fp8(tensor, _readable(tensors, scale_name), configured)
            elif _is_mxfp4(name, tensor, tensors, method):
                name, scale_name = name[: -len("_blocks")], name.removesuffix("blocks") + "scales"
                result = _mxfp4(tensor, _readable(tensors, scale_name))
                if name in tensors:
                    raise ArgumentError("another tensor has the name that it takes when it is decoded")
            elif tensor.dtype.kind == "quantized" or tensor.source.tag == "quantized":
                result, tensor.source.tag = deferred_cast(tensor, _FLOAT32), None
        except ArgumentError as error:
            result = Tensor(Broken(_FLOAT32, str(error).removesuffix(".")), tensor.layout)
        if scale_name and scale_name in tensors:
            consumed.append(str(tensors[scale_name].name))
        if result is None:
            results.setdefault(name, tensor)
        else:
            results[name], is_changed = after_step(tensor, _step(scale_name), result), True
    if method and method not in _METHODS and not is_refused:
        raise ArgumentError(f"{where}the model is quantised with {method}, which tensorsmith doesn't decode")
    for name in consumed:
        results.pop(name, None)
    unscaled = [name for name, tensor in results.items() if _is_fp8(tensor) and tensor.size]
    notes = [f"the decoding of {some_of(unscaled)}, for which no scales were found"] if unscaled else []
    return Decoded(results, notes, is_changed)


def _step(scale_name: str | None) -> str:
    """The scales differ from their weight only in the last part of the name, and so all weights share this text."""
    return sys.intern(f"dequantised with {scale_name.rpartition('.')[2]}") if scale_name else "dequantised"


def _only_scale_name(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    candidates = _scale_names(name, tensors)
    if len(candidates) > 1:
        raise ArgumentError(f"both {candidates[0]!r} and {candidates[1]!r} could be its scales")
    return candidates[0] if candidates else None


def _is_mxfp4(name: str, tensor: Tensor, tensors: Mapping[str, Tensor], method: str | None) -> bool:
    is_named = name.endswith(("_blocks", ".blocks")) and tensor.dtype.name == "uint8"
    return is_named and (method == "mxfp4" or name.removesuffix("blocks") + "scales" in tensors)


def _readable(tensors: Mapping[str, Tensor], name: str | None) -> Tensor | None:
    scales: Tensor | None = tensors.get(name) if name else None
    if scales is not None and (problem := scales.source.problem):
        raise ArgumentError(f"its scales {name!r} can't be read: {problem}")
    return scales
