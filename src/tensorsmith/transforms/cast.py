"""Casting a model's floating-point tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

from tensorsmith import formats
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.config import Section, sections
from tensorsmith.models.model import Component, Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import requested_cast, rounded, unrounded
from tensorsmith.sources.view import after_step
from tensorsmith.transforms.parts import refuse_part
from tensorsmith.transforms.patterns import matcher, require_matches
from tensorsmith.transforms.targets import LLAMA_CPP

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # that transformers can build a model in


def cast(
    model: Model,
    *,
    dtype: DType | None,
    keep_dtype: Sequence[str],
    tensor_type: Sequence[tuple[str, str]],
    overflow: Overflow,
    target: str | None,
    format: str | None,
) -> Model:
    """Cast the floats that `keep_dtype` doesn't match, and that `tensor_type` has not given a type."""
    require_matches(model, "--keep-dtype", keep_dtype, model.where)
    if overflow != "error":
        model = model.derive((name, rounded_with(overflow, tensor)) for name, tensor in model.items())
    if dtype is None:
        return model
    has_blocks = format is not None and "quantized" in formats.writer_named(format).abilities
    required = _required_dtypes(model, dtype) if has_blocks else {}
    if not dtype.is_floating_point:
        raise ArgumentError(f"the dtype must be a floating-point one, not {dtype}: this casts, and doesn't quantise")
    kept_globs = [*keep_dtype, *(glob for glob, _ in tensor_type)]
    is_kept = matcher(*kept_globs)
    results: list[Tensor] = []
    spared: dict[str, list[str]] = {}  # by the dtype that they get instead
    for name, tensor in model.items():
        if tensor.is_floating_point and not (kept_globs and is_kept(name)) and not stays_quantized(tensor, dtype):
            chosen = required.get(name) or dtype
            if chosen.name != dtype.name and target != LLAMA_CPP:  # with which this was asked for
                spared.setdefault(chosen.name, []).append(name)
            tensor = _cast(tensor, chosen, overflow)
        results.append(tensor)
    notes = [f"the cast of {some_of(names)}, kept in {kept} for llama.cpp" for kept, names in spared.items()]
    result = with_quantized_noted(model.derive(zip(model, results, strict=True), notes=notes), is_kept)
    return _described_as(dtype, result, model)


def rounded_with(overflow: Overflow, tensor: Tensor) -> Tensor:
    return rounded(unrounded(tensor), tensor.dtype, overflow)


def stays_quantized(tensor: Tensor, dtype: DType | None) -> bool:
    """No part of a quantised weight is cast. To skip codes that are narrow floats would ignore the request."""
    part = tensor.source.part
    if part is None:
        return False
    is_narrow_codes = part.is_codes and tensor.itemsize <= 1 and part.scheme.decode is not None
    if (is_narrow_codes or part.layout is None) and tensor.dtype != dtype:
        refuse_part(tensor, "a plain cast")
    return True


def with_quantized_noted(model: Model, is_kept: Callable[[str], bool]) -> Model:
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


def _required_dtypes(model: Model, dtype: DType) -> dict[str, DType | None]:
    """By name, where llama.cpp prescribes them."""
    from tensorsmith.formats.gguf import llama_cpp

    if not llama_cpp.is_model(model):
        return {}
    if dtype.name not in llama_cpp.FLOAT_DTYPES:
        raise ArgumentError(
            f"{model.where}this is a llama.cpp model, and llama.cpp can't compute with {dtype}. "
            f"Use --dtype fp32, fp16 or bf16, or --quantize."
        )
    return {name: llama_cpp.required_dtype(name, tensor) for name, tensor in model.items()}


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
