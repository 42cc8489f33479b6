"""Casting a model's floating-point tensors, or quantising them to GGUF blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

from tensorsmith import formats
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.config import Section, sections
from tensorsmith.models.model import Component, Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import requested_cast, rounded, unrounded
from tensorsmith.sources.view import after_step
from tensorsmith.transforms.parts import refuse_part
from tensorsmith.transforms.patterns import matcher, require_matches

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # that transformers can build a model in
GGUF_SCHEMES = ("q8_0", "q4_0")


def cast(
    model: Model,
    *,
    dtype: DType | None,
    quantize: str | None,
    keep_dtype: Sequence[str],
    overflow: Overflow,
    format: str | None,
) -> Model:
    """Quantise the matrices whose rows are whole blocks, and cast the other floats, unless `keep_dtype` matches."""
    require_matches(model, "--keep-dtype", keep_dtype, model.where)
    has_blocks = format is not None and "quantized" in formats.writer_named(format).abilities
    blocks = DTYPES[quantize] if quantize and has_blocks else None
    if overflow != "error":
        model = model.derive((name, _rounded_with(overflow, tensor)) for name, tensor in model.items())
    if dtype is None and blocks is None:
        return model
    is_kept = matcher(*keep_dtype)
    required = _required_dtypes(model, dtype) if has_blocks else {}
    _refuse_unfit(model, dtype, blocks, is_kept)
    results: list[Tensor] = []
    spared: dict[str, list[str]] = {}  # by the dtype that they get instead
    for name, tensor in model.items():
        if tensor.is_floating_point and not (keep_dtype and is_kept(name)) and not _stays_quantized(tensor, dtype):
            asked = (blocks if blocks and _has_whole_blocks(model, tensor, blocks) else dtype) or tensor.dtype
            target = required.get(name) or asked
            if target.name != asked.name:
                spared.setdefault(target.name, []).append(name)
            tensor = _cast(tensor, target, overflow)
        results.append(tensor)
    notes = [f"the cast of {some_of(names)}, kept in {kept} for llama.cpp" for kept, names in spared.items()]
    result = _with_quantized_noted(model.derive(zip(model, results, strict=True), notes=notes), is_kept)
    return result if dtype is None else _described_as(dtype, result, model)


def _rounded_with(overflow: Overflow, tensor: Tensor) -> Tensor:
    return rounded(unrounded(tensor), tensor.dtype, overflow)


def _stays_quantized(tensor: Tensor, dtype: DType | None) -> bool:
    """No part of a quantised weight is cast. To skip codes that are narrow floats would ignore the request."""
    part = tensor.source.part
    if part is None:
        return False
    is_narrow_codes = part.is_codes and tensor.itemsize <= 1 and part.scheme.decode is not None
    if (is_narrow_codes or part.layout is None) and tensor.dtype != dtype:
        refuse_part(tensor, "a plain cast")
    return True


def _with_quantized_noted(model: Model, is_kept: Callable[[str], bool]) -> Model:
    parts = ((name, tensor.source.part) for name, tensor in model.items())
    labels = {name: part.scheme.label for name, part in parts if part and part.is_codes and part.scheme.decode}
    if not (names := [name for name in labels if not is_kept(name)]):
        return model
    return model.with_warning(
        f"{some_of(names)}: quantised with {labels[names[0]]}, and so not cast. For plain weights, add --dequantize."
    )


def _cast(tensor: Tensor, dtype: DType, overflow: Overflow) -> Tensor:
    if tensor.dtype.name == dtype.name:
        return tensor
    return after_step(tensor, sys.intern(f"cast from {tensor.dtype.name}"), requested_cast(tensor, dtype, overflow))


def _has_whole_blocks(model: Model, tensor: Tensor, blocks: DType) -> bool:
    shape = model.origin.stored_shapes.get(tensor.shape, tensor.shape)
    return len(shape) > 1 and shape[-1] % blocks.block_size == 0


def _required_dtypes(model: Model, dtype: DType | None) -> dict[str, DType | None]:
    """By name, where llama.cpp prescribes them."""
    from tensorsmith.formats.gguf import llama_cpp

    if not llama_cpp.is_model(model):
        return {}
    if dtype is not None and dtype.name not in llama_cpp.FLOAT_DTYPES:
        raise ArgumentError(
            f"{model.where}this is a llama.cpp model, and llama.cpp can't compute with {dtype}. "
            f"Use --dtype fp32, fp16 or bf16, or --quantize."
        )
    return {name: llama_cpp.required_dtype(name, tensor) for name, tensor in model.items()}


def _refuse_unfit(model: Model, dtype: DType | None, quantize: DType | None, is_kept: Callable[[str], bool]) -> None:
    if dtype and not dtype.is_floating_point:
        raise ArgumentError(f"the dtype must be a floating-point one, not {dtype}: this casts, and doesn't quantise")
    if quantize is None:
        return
    others = (name for name, tensor in model.items() if tensor.dtype.kind == "quantized" and tensor.dtype != quantize)
    if names := [name for name in others if not is_kept(name)]:
        raise ArgumentError(f"{some_of(names)}: quantised already. Add --dequantize to redo that, or --keep-dtype.")


def _state_dtype(dtype: str, content: Section) -> None:
    for _, section in sections(content):
        for key in ("dtype", "torch_dtype"):
            if section.get(key) in _MODEL_DTYPES:
                section[key] = dtype


def _described_as(dtype: DType, result: Model, before: Model) -> Model:
    """With the dtype in its configs, or with a warning if no config can have it."""

    def stated(component: Component) -> Component:
        has_dtype = any(tensor.dtype.name == dtype.name for tensor in result.tensors_of(component).values())
        return component.edited(partial(_state_dtype, dtype.name)) if has_dtype else component

    if dtype.name in _MODEL_DTYPES:
        return result.with_components(map(stated, result.components))
    if all(tensor is before[name] for name, tensor in result.items()):
        return result
    return result.with_warning(
        f"--dtype {dtype} only rounds each value, and writes no scales. Small weights become zero, and runtimes "
        f"such as vLLM won't take the result for a quantised model. For one that they serve, use --quantize fp8."
    )
