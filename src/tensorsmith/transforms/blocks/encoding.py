"""Giving tensors their chosen types, and the model the metadata that says so."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping, Sequence

from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.formats.gguf.keys import FILE_TYPE, QUANTIZATION_VERSION
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.model import Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import deferred_cast, requested_cast
from tensorsmith.sources.view import View, after_step
from tensorsmith.sources.weighted import weighted_cast
from tensorsmith.storage.places import Place
from tensorsmith.transforms.blocks import mixes
from tensorsmith.transforms.blocks.choice import Choice
from tensorsmith.transforms.blocks.matrices import is_embedding_or_output
from tensorsmith.transforms.cast import rounded_with
from tensorsmith.transforms.llama_cpp import is_new
from tensorsmith.transforms.patterns import matcher

_IMATRIX_PREFIX = "quantize.imatrix."


def encoded(
    model: Model,
    choice: Choice,
    mix: mixes.Mix | None,
    imatrix: Place | None,
    overflow: Overflow,
    dropped_keys: Sequence[str],
) -> Model:
    changed = {name: dtype for name, dtype in choice.types.items() if dtype != model[name].dtype}
    blocks = {name: dtype for name, dtype in changed.items() if dtype.kind == "quantized"}
    columns: Mapping[str, View] = {}
    entries: dict[str, Value] = {}
    warnings = [*choice.warnings, *_about_requantizing(model, blocks)]
    if imatrix is not None:
        from tensorsmith.transforms.blocks.importance import Importance

        importance = Importance(imatrix, model, blocks)
        columns = importance.by_name
        entries = {_IMATRIX_PREFIX + key: value for key, value in importance.metadata.items()}
        warnings += importance.warnings
    if mix is not None and mix.name == "q2_k_s":
        _require_importances(blocks, columns, imatrix)
    tensors = dict(model.items())
    for name, dtype in changed.items():
        tensors[name] = _encoded(model[name], dtype, columns.get(name), overflow)
    result = model.derive(tensors.items(), notes=choice.notes)
    result.warnings = (*result.warnings, *warnings)
    if described := mix or _nearest_mix(result, model):
        entries[QUANTIZATION_VERSION] = Value.of("uint32", 2)
        entries[FILE_TYPE] = Value.of("uint32", described.file_type)
    return _with_entries(result, entries, dropped_keys)


def _encoded(tensor: Tensor, dtype: DType, importance: View | None, overflow: Overflow) -> Tensor:
    values = rounded_with(overflow, tensor)
    if tensor.dtype.kind == "quantized":
        values = deferred_cast(values, DTYPES["float32"])
    step = f"cast from {tensor.dtype.name}"
    if importance is None:
        return after_step(tensor, sys.intern(step), requested_cast(values, dtype, overflow))
    result = weighted_cast(values, dtype, importance, overflow)
    return after_step(tensor, sys.intern(f"{step} with the imatrix"), result)


def _about_requantizing(model: Model, blocks: Mapping[str, DType]) -> list[str]:
    if not (names := [name for name in blocks if model[name].dtype.kind == "quantized"]):
        return []
    return [
        f"{some_of(names)}: quantised already, so they lose quality twice. "
        f"For a better model, start from its 16-bit weights."
    ]


def _require_importances(blocks: Mapping[str, DType], found: Container[str], imatrix: Place | None) -> None:
    needy = (name for name, dtype in blocks.items() if dtype.name == "q2_k" and not is_embedding_or_output(name))
    if not (lacking := [name for name in needy if name not in found]):
        return
    if imatrix is None:
        raise ArgumentError("q2_k_s needs an importance matrix. Give llama-imatrix's file as --imatrix, or use q2_k.")
    raise ArgumentError(
        f"{imatrix}: q2_k_s needs importances for {some_of(lacking)}, and this file has none. "
        f"Give them a larger type with --tensor-type, or use q2_k."
    )


def _nearest_mix(result: Model, before: Model) -> mixes.Mix | None:
    """If most of a model's weights are in other blocks than they were."""
    if not llama_cpp.is_model(result):
        return None
    commonest = llama_cpp.commonest_dtype(result)
    is_changed = commonest in mixes.BLOCK_TYPES and commonest != llama_cpp.commonest_dtype(before)
    return mixes.nearest_to_uniform(commonest) if is_changed else None


def _with_entries(model: Model, entries: Mapping[str, Value], dropped_keys: Sequence[str]) -> Model:
    """What the user has set or dropped stays so. An earlier imatrix's keys don't mingle with a new one's."""
    given = {key: value for key, value in model.metadata.items() if is_new(value)}
    metadata = model.metadata
    if any(key.startswith(_IMATRIX_PREFIX) for key in entries):
        metadata = {key: value for key, value in metadata.items() if not key.startswith(_IMATRIX_PREFIX)}
    is_dropped = matcher(*dropped_keys)
    added = {key: value for key, value in entries.items() if not is_dropped(key)}
    return model.derive(metadata=metadata | added | given)
