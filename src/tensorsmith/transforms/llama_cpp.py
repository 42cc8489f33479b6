"""Keeping what a llama.cpp model says of itself true."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.formats.gguf.keys import FILE_TYPE, TYPE
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.model import Model
from tensorsmith.transforms.patterns import matcher


def is_new(value: str | None) -> bool:
    """Whether the user or an earlier step has set it."""
    return isinstance(value, Value) and value.is_new


def with_file_type(model: Model, dropped: Sequence[str]) -> Model:
    """Have `general.file_type` describe a model's tensors, unless the user has set or `dropped` it."""
    old = model.metadata.get(FILE_TYPE)
    if is_new(old) or matcher(*dropped)(FILE_TYPE) or not llama_cpp.is_model(model):
        return model
    is_from_text = old is not None and not isinstance(old, Value)  # and so it may have outlived a cast
    is_exported = old is None and is_new(model.metadata.get(TYPE))
    if not is_from_text and not is_exported and not any(tensor.source.inputs for tensor in model.values()):
        return model
    number = llama_cpp.file_type(model)
    if number is None and old is not None and old.isdecimal():  # most weights are still the blocks that it names
        number = int(old)
    if number is None:
        return model
    return model.derive(metadata=model.metadata | {FILE_TYPE: Value.of("uint32", number)})
