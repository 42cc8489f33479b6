"""Explaining, before anything is written, why some models' tensors can't be merged."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models import embeddings
from tensorsmith.models.layers import LAYER, is_computed
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge.stacks import Layer, Stack, layers_of
from tensorsmith.transforms.targets import are_for_different_runtimes
from tensorsmith.transforms.union import is_adapter


def place_of(model: Model) -> str:
    return str(model.origin.folder or model.origin.path)


def _prefix_between(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """One that the first of `longer` has, before a name among `shorter`."""
    starts = (dot.end() for dot in re.finditer(r"\.", longer[0])) if longer else ()
    return next((longer[0][:start] for start in starts if longer[0][start:] in shorter), None)


def _advice(first: Model, second: Model, lacks: Sequence[str], adds: Sequence[str]) -> str:
    if is_adapter(first) != is_adapter(second):
        return "One is an adapter. Merge it into its base with convert --lora, or name it as base+adapter in a recipe."
    if are_for_different_runtimes(first, second):
        return "One has llama.cpp's names. Add --target transformers, and write a folder."
    if prefix := _prefix_between(lacks, adds) or _prefix_between(adds, lacks):
        return f"To drop the prefix, add --rename '^{re.escape(prefix)}='."
    return "Match the names with --root or --rename, or leave tensors out with --exclude."


def require_same_names(models: Sequence[Model], names: Sequence[Mapping[str, str]]) -> None:
    """`names` has each model's own, by those in the output. A buffer that libraries compute may be absent."""
    for model, own in zip(models[1:], names[1:], strict=True):
        lacks = [name for key, name in names[0].items() if key not in own and not is_computed(name)]
        adds = [name for key, name in own.items() if key not in names[0] and not is_computed(name)]
        sides = ((models[0], lacks), (model, adds))
        if facts := [f"Only {place_of(side)} has {some_of(only)}." for side, only in sides if only]:
            advice = _advice(models[0], model, lacks, adds)
            raise ArgumentError(f"the models have different tensors. {' '.join(facts)} {advice}")


def require_known_layers(template: Stack, layers: Sequence[Layer]) -> None:
    """Slices of different models never meet in one tensor, but one config describes them all."""
    known = {layer.parts: layer for layer in layers_of(template)}
    for layer in layers:
        parts = layer.parts
        if parts not in known:
            nearest = known[min(known, key=lambda each: len(each ^ parts))]
            require_same_names([template.model, layer.stack.model], [nearest.names(""), layer.names("")])


def _kind(tensor: Tensor) -> str:
    return tensor.dtype.kind if tensor.dtype.kind in ("float", "complex") else "other"


def _differ_in_vocabulary(first: Tensor, second: Tensor) -> bool:
    has_tokens = embeddings.is_embedding(str(first.name)) or embeddings.is_head(str(first.name))
    return has_tokens and first.shape != second.shape and first.shape[1:] == second.shape[1:]


def require_alike(models: Sequence[Model], tensors: Sequence[Tensor]) -> None:
    first = tensors[0]
    for model, tensor in zip(models, tensors, strict=True):
        if tensor.shape == first.shape and _kind(tensor) == _kind(first):
            continue
        sides = ((models[0], first), (model, tensor))
        facts = [f"{each.name!r} is {each.dtype} {list(each.shape)} in {place_of(owner)}" for owner, each in sides]
        if _differ_in_vocabulary(first, tensor):
            raise ArgumentError(
                f"the vocabularies have different sizes: {' and '.join(facts)}. tensorsmith doesn't align "
                f"vocabularies. Give the models one tokenizer and size first, as transformers' "
                f"resize_token_embeddings does."
            )
        raise ArgumentError(f"the models don't match: {' and '.join(facts)}")


def _in_any_layer(name: str) -> str:
    return LAYER.sub(r"\1*.", name, count=1)


def require_known_shapes(template: Model, model: Model, names: Sequence[str]) -> None:
    """As `require_known_layers`, for these tensors of `model`."""
    examples: dict[str, list[Tensor]] = {}
    for name, tensor in template.items():
        examples.setdefault(_in_any_layer(name), []).append(tensor)
    for name in names:
        others = examples.get(_in_any_layer(name), [])
        if others and not any(other.shape == model[name].shape for other in others):
            require_alike([template, model], [others[0], model[name]])
