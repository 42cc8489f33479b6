"""Casting for GGUF output, so that a llama.cpp model still runs there."""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.formats.gguf.keys import FILE_TYPE
from tensorsmith.formats.gguf.values import Value
from tensorsmith.sources.cast import Overflow
from tensorsmith.transforms import tensors as transforms
from tensorsmith.transforms.select import Patterns, as_list, matcher


def cast(
    model: Checkpoint, dtype: DTypeLike | None, overflow: Overflow, keep: Patterns, quantize: str | None
) -> Checkpoint:
    """As `transforms.cast`, apart from the tensors whose dtype llama.cpp prescribes."""
    if not llama_cpp.is_model(model):
        return transforms.cast(model, dtype, overflow, keep, quantize)
    if dtype is not None and as_dtype(dtype).name not in llama_cpp.FLOAT_DTYPES:
        raise ArgumentError(
            f"{model.where}this is a llama.cpp model, and llama.cpp can't compute with {as_dtype(dtype)}. "
            f"Use --dtype fp32, fp16 or bf16, or --quantize."
        )
    keep = as_list(keep)
    required = {name: llama_cpp.required_dtype(name, tensor) for name, tensor in model.items()}
    result = transforms.cast(model, dtype, overflow, keep, quantize, required)
    asked_for = transforms.cast(model, dtype, overflow, keep, quantize)
    spared: dict[str, list[str]] = {}
    for name, tensor in result.items():
        if tensor.dtype != asked_for[name].dtype:
            spared.setdefault(tensor.dtype.name, []).append(name)
    notes = [f"the cast of {some_of(names)}, kept in {kept} for llama.cpp" for kept, names in spared.items()]
    return result.derive(notes=notes)


def with_file_type(model: Checkpoint, dropped: Patterns) -> Checkpoint:
    """Have `general.file_type` describe a model's tensors, unless the user has set or `dropped` it."""
    old = model.metadata.get(FILE_TYPE)
    is_given = isinstance(old, Value) and old.is_new
    if is_given or matcher(dropped)(FILE_TYPE) or not llama_cpp.is_model(model):
        return model
    is_from_text = old is not None and not isinstance(old, Value)  # and so it may have outlived a cast
    if not is_from_text and not any(tensor.source.inputs for tensor in model.values()):
        return model
    number = llama_cpp.file_type(model)
    if number is None and old is not None and old.isdecimal():  # most weights are still the blocks that it names
        number = int(old)
    if number is None:
        return model
    return model.derive(metadata=model.metadata | {FILE_TYPE: Value.of("uint32", number)})
