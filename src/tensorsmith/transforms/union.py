"""Putting the tensors of several sources into one model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.model import Model, Requested
from tensorsmith.transforms.parts import group_of, refuse_part

_ADAPTER_TENSOR = r"lora[._](A|B|a|b|down|up|embedding_[AB])\b|hada_w1|lokr_w1|ia3_l|^prompt_embeddings$"


def is_adapter(model: Model) -> bool:
    weights = model.components[0].weights
    return bool(weights and weights.is_adapter) or any(re.search(_ADAPTER_TENSOR, name) for name in model)


def _refuse_mixture(quantized: Model, plain: Model) -> None:
    """One config can't describe a weight both ways, and its two forms may not even clash by name."""
    for name, tensor in quantized.items():
        part = tensor.source.part
        if part and part.is_codes and part.scheme.decode:
            other = plain.get(name.removesuffix(part.suffix) + part.scheme.result)
            if other is not None and other.source.part is None:
                refuse_part(tensor, "putting it together with the same weight in plain form")


def _with(model: Model, other: Model, last_wins: bool) -> Model:
    clashes = [name for name in other if name in model]
    if clashes and not last_wins:
        raise ArgumentError(
            f"{other.where}the names clash: an earlier source also has {some_of(clashes)}. "
            f"Use --last-wins to take the later one."
        )
    for name in clashes:
        for tensor in (model[name], other[name]):
            if not all(map(other.__contains__, group_of(name, tensor))):
                refuse_part(tensor, "replacing it alone")
    _refuse_mixture(model, other)
    _refuse_mixture(other, model)
    notes = [note for note in other.origin.notes if note not in model.origin.notes]
    if clashes:
        notes.append(Requested(f"{counted(len(clashes), 'tensor')} that {other.origin.path} replaces"))
    if differing := [key for key, value in other.metadata.items() if model.metadata.get(key, value) != value]:
        notes.append(f"other values of the metadata {some_of(differing)} in {other.origin.path}")
    added = {key: value for key, value in other.metadata.items() if key not in model.metadata}
    both = model.restructured(dict(chain(model.items(), other.items())).items(), model.metadata | added, notes=notes)
    both.origin = both.origin._replace(framework=model.origin.framework or other.origin.framework)
    return both


def union(models: Sequence[Model], *, last_wins: bool) -> Model:
    """The first gives the order, the format and the model folder, and its metadata wins."""
    whole, *others = models
    for other in others:
        whole = _with(whole, other, last_wins)
    adapters = [model for model in models if is_adapter(model)] if others else []
    if 0 < len(adapters) < len(models):
        return whole.with_warning(
            f"{adapters[0].origin.path} is an adapter, and was not merged: its tensors are only written beside the "
            f"model's, whose weights are unchanged. To merge it, give it as --lora."
        )
    return whole
