"""Choosing which of a model's matrices to quantise."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models import experts
from tensorsmith.models.config import Config
from tensorsmith.models.model import Model
from tensorsmith.quantization import layers
from tensorsmith.transforms.patterns import matcher

_ASKED = "--keep-dtype"


class Choice(NamedTuple):
    model: Model  # with its experts as a quantised model has them
    weights: dict[str, Tensor]  # to quantise, by module
    kept: dict[str, str]  # the other modules, each with the reason


def _holder_of(name: str) -> str:
    """The module that holds a tensor of fused experts."""
    return re.sub(r"(experts?|moe)\b.*", r"\1", name)


def _unknown_layout(model: Model, name: str, model_type: str, holders: Iterable[str]) -> ArgumentError:
    options = sorted({f"--keep-dtype '*.{holder.rpartition('.')[2]}.*'" for holder in holders})
    return ArgumentError(
        f"{model.where}{name!r} holds the experts of {model_type or 'this model'} in one tensor, a layout that "
        f"tensorsmith can't quantise. To quantise the other layers only, add {' '.join(options)}."
    )


def _with_experts_split(model: Model, model_type: str, is_asked: Callable[[str], bool]) -> tuple[Model, dict[str, str]]:
    """Also gives the modules that the user keeps. One that ends in a dot still holds fused experts."""
    fused = {name: _holder_of(name) for name, tensor in model.items() if experts.is_fused(name, tensor)}
    kept_holders = {holder for name, holder in fused.items() if is_asked(name)}
    tensors, kept = dict[str, Tensor](), dict[str, str]()
    for name, tensor in model.items():
        is_kept = fused.get(name) in kept_holders
        if name not in fused:
            tensors[name] = tensor
        elif is_kept and not experts.must_be_split(model_type):
            tensors[name] = tensor
            kept[f"{fused[name]}."] = _ASKED
        elif matrices := experts.split(name, tensor, model_type):
            tensors.update(matrices)
            kept.update({key.removesuffix(".weight"): _ASKED for key in matrices if is_kept})
        else:
            raise _unknown_layout(model, name, model_type, fused.values())
    return model.derive(tensors.items()), kept


def _matrices(model: Model) -> dict[str, Tensor]:
    return {
        name.removesuffix(".weight"): tensor
        for name, tensor in model.items()
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.is_floating_point and tensor.size
    }


def _telling_vocabulary(config: Config) -> object:
    """Its size, unless that is also the length of an ordinary layer."""
    size = config.value("vocab_size")
    return None if size in (config.value("hidden_size"), config.value("intermediate_size")) else size


def _reasons(model: Model, matrices: Mapping[str, Tensor], is_asked: Callable[[str], bool]) -> dict[str, str]:
    vocabulary = _telling_vocabulary(model.components[0].config)
    tied = set(model.metadata.values())  # --dedupe has recorded other names for these
    reasons = {}
    for module, tensor in matrices.items():
        name = f"{module}.weight"
        if is_asked(name):
            reasons[module] = _ASKED
        elif reason := layers.reason_to_keep(module):
            reasons[module] = reason
        elif len(tensor) == vocabulary and not re.search(r"\.\d+\.", module):
            reasons[module] = "an embedding"
        elif name in tied:
            reasons[module] = "tied"
    return reasons


def _fused_with_kept(matrices: Mapping[str, Tensor], kept: Mapping[str, str]) -> dict[str, str]:
    kept_in_unit = {layers.unit_of(module, matrices): module for module in kept}
    others = ((module, kept_in_unit.get(layers.unit_of(module, matrices))) for module in matrices)
    return {module: f"vLLM fuses it with {other}" for module, other in others if other and module not in kept}


def chosen(model: Model, model_type: str, keep_dtype: Sequence[str]) -> Choice:
    is_asked = matcher(*keep_dtype)
    model, kept = _with_experts_split(model, model_type, is_asked)
    matrices = _matrices(model)
    kept |= _reasons(model, matrices, is_asked)
    if alike := _fused_with_kept(matrices, kept):
        note = f"the quantising of {some_of(list(alike))}, which vLLM fuses with layers that are kept"
        model = model.derive(notes=[note])
        kept |= alike
    weights = {module: tensor for module, tensor in matrices.items() if module not in kept}
    if not weights:
        reason = f"all are kept, such as {some_of(list(kept))}" if kept else "no name of a matrix ends in '.weight'"
        raise ArgumentError(f"{model.where}there is no linear layer to quantise: {reason}")
    return Choice(model, weights, kept)
