"""Quantisation schemes that spread one weight over several named tensors, as Hugging Face models do."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.core.checkpoint import Checkpoint, scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, TensorsmithError, some_of
from tensorsmith.formats.base import Input, parsing
from tensorsmith.models.folder import QUANTIZATION_SECTIONS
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


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.name.startswith(("float8_e4", "float8_e5"))


def _scale_names(name: str, names: Container[str]) -> list[str]:
    module = name.removesuffix("weight")
    siblings = [module + last for last in ("scale", "scales", "scale_weight", "qscale_weight") if module != name]
    siblings += [name.removesuffix("data") + "scale"] if name.endswith("._data") else []
    return [each for each in (f"{name}_scale_inv", f"{name}_scale", *siblings) if each in names]


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The quantisation section of the config.json beside the weights, if there is one."""
    origin = checkpoint.origin
    if (folder := origin.folder or (origin.path and origin.path.parent)) is None or origin.format == "gguf":
        return {}
    config = Input(folder / "config.json", scope_of(checkpoint))
    if not config.exists:
        return {}
    with parsing(config.path):
        content = config.json()
        sections = (section for section in (content, *content.values()) if isinstance(section, dict))
        return dict(next(filter(None, (section.get(key) for section in sections for key in QUANTIZATION_SECTIONS)), {}))


def tag_scaled(checkpoint: Checkpoint, all_names: Container[str]) -> None:
    """Mark the FP8 tensors that mean nothing without their scales, before a filter can hide those.

    `all_names` are those of every source, since the scales may be in another.
    """
    if not (fp8 := [name for name, tensor in checkpoint.items() if _is_fp8(tensor)]):
        return
    is_declared = False
    with suppress(TensorsmithError):  # a damaged config matters only to what needs its values
        is_declared = bool(_settings(checkpoint))
    for name in fp8:
        if is_declared or _scale_names(name, all_names):
            checkpoint[name].source.tag = "scaled"


def _configured_blocks(settings: Mapping[str, Any]) -> Iterator[Shape]:
    if size := settings.get("weight_block_size"):
        yield as_shape(size)
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if size := weights.get("block_structure") or (
            [1, weights["group_size"]] if (weights.get("group_size") or 0) > 0 else None
        ):
            yield as_shape(map(int, size.split("x")) if isinstance(size, str) else size)


def _blocks(shape: Shape, grid: Shape, configured: list[Shape]) -> Shape:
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


def _fp8(weight: Tensor, scales: Tensor | None, configured: list[Shape]) -> Tensor:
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


def _other_scheme(name: str, tensor: Tensor, checkpoint: Checkpoint, method: str | None) -> str | None:
    is_integer = tensor.dtype.kind in ("int", "uint")
    if method and method not in _METHODS:
        return method if is_integer or _is_fp8(tensor) else None
    if scheme := next((scheme for scheme, pattern in _OTHER_SCHEMES.items() if pattern.search(name)), None):
        return scheme
    if (
        (is_integer or tensor.dtype.block_size > 1)
        and tensor.dtype.kind != "quantized"
        and _scale_names(name, checkpoint)
    ):
        return f"{tensor.dtype} weights and separate scales ({method or 'an unknown method'})"
    return None


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """Every quantised tensor as float32. One that can't be decoded is Broken, and so fails only if it is selected."""
    settings = _settings(checkpoint)
    method = str(settings.get("quant_method") or "").lower() or ("bitsandbytes" if "load_in_8bit" in settings else None)
    with parsing(f"{checkpoint.where}config.json"):
        configured = list(_configured_blocks(settings))
    tensors, consumed, is_refused = [], set(), False
    for name, tensor in checkpoint.items():
        scale_name, decoded = None, None
        try:
            if scheme := _other_scheme(name, tensor, checkpoint, method):
                is_refused = True
                raise ArgumentError(f"it is quantised with {scheme}, which tensorsmith doesn't decode")
            if tensor.source.tag == "scaled":
                if len(candidates := _scale_names(name, checkpoint)) > 1:
                    raise ArgumentError(f"both {candidates[0]!r} and {candidates[1]!r} could be its scales")
                scale_name = next(iter(candidates), None)
                decoded = _fp8(tensor, _readable(checkpoint, scale_name), configured)
            elif _is_mxfp4(name, tensor, checkpoint, method):
                name, scale_name = name[: -len("_blocks")], name.removesuffix("blocks") + "scales"
                decoded = _mxfp4(tensor, _readable(checkpoint, scale_name))
            elif tensor.dtype.kind == "quantized" or tensor.source.tag == "quantized":
                decoded, tensor.source.tag = deferred_cast(tensor, _FLOAT32), None
        except ArgumentError as error:
            decoded = Tensor(Broken(_FLOAT32, str(error).removesuffix(".")), tensor.layout)
        consumed.add(scale_name)
        step = f"dequantised with {scale_name}" if scale_name else "dequantised"
        tensors.append((name, tensor if decoded is None else after_step(tensor, step, decoded)))
    if method and method not in _METHODS and not is_refused:
        raise ArgumentError(f"{checkpoint.where}the model is quantised with {method}, which tensorsmith doesn't decode")
    kept = [(name, tensor) for name, tensor in tensors if name not in consumed]
    unscaled = [name for name, tensor in kept if _is_fp8(tensor) and tensor.size]
    notes = [f"the decoding of {some_of(unscaled)}, for which no scales were found"] if unscaled else []
    result = checkpoint.derive(kept, notes=notes)
    result.origin = replace(result.origin, dequantized=any(tensor is not checkpoint.get(name) for name, tensor in kept))
    return result


def _is_mxfp4(name: str, tensor: Tensor, checkpoint: Checkpoint, method: str | None) -> bool:
    is_named = name.endswith(("_blocks", ".blocks")) and tensor.dtype.name == "uint8"
    return is_named and (method == "mxfp4" or name.removesuffix("blocks") + "scales" in checkpoint)


def _readable(checkpoint: Checkpoint, name: str | None) -> Tensor | None:
    scales: Tensor | None = checkpoint.get(name) if name else None
    if scales is not None and (problem := scales.source.problem):
        raise ArgumentError(f"its scales {name!r} can't be read: {problem}")
    return scales
