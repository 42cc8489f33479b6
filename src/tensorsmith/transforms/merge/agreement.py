"""Explaining, before anything is written, why some models can't be merged."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import counted
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.models import embeddings, tokenizer
from tensorsmith.models.layers import LAYER, is_computed
from tensorsmith.models.model import Model

_ALIGN = "tensorsmith doesn't align vocabularies."


def _place(model: Model) -> str:
    return str(model.origin.folder or model.origin.path)


def _prefix_between(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """One that the first of `longer` has, before a name among `shorter`."""
    starts = (dot.end() for dot in re.finditer(r"\.", longer[0])) if longer else ()
    return next((longer[0][:start] for start in starts if longer[0][start:] in shorter), None)


def require_same_names(models: Sequence[Model], names: Sequence[Mapping[str, str]]) -> None:
    """`names` has each model's own, by those in the output. A buffer that libraries compute may be absent."""
    for model, own in zip(models[1:], names[1:], strict=True):
        lacks = [name for key, name in names[0].items() if key not in own and not is_computed(name)]
        adds = [name for key, name in own.items() if key not in names[0] and not is_computed(name)]
        if not lacks and not adds:
            continue
        sides = ((models[0], lacks), (model, adds))
        facts = [f"Only {_place(side)} has {some_of(only)}." for side, only in sides if only]
        prefix = _prefix_between(lacks, adds) or _prefix_between(adds, lacks)
        advice = (
            f"To drop the prefix, add --rename '^{re.escape(prefix)}='."
            if prefix
            else "Match the names with --root or --rename, or leave tensors out with --exclude."
        )
        raise ArgumentError(f"the models have different tensors. {' '.join(facts)} {advice}")


def _kind(tensor: Tensor) -> str:
    return tensor.dtype.kind if tensor.dtype.kind in ("float", "complex") else "other"


def require_alike(models: Sequence[Model], tensors: Sequence[Tensor]) -> None:
    first = tensors[0]
    for model, tensor in zip(models, tensors, strict=True):
        if tensor.shape == first.shape and _kind(tensor) == _kind(first):
            continue
        sides = [
            f"{each.name!r} is {each.dtype} {list(each.shape)} in {_place(owner)}"
            for owner, each in ((models[0], first), (model, tensor))
        ]
        name = str(first.name)
        is_vocabulary = (embeddings.is_embedding(name) or embeddings.is_head(name)) and tensor.shape[1:] == first.shape[
            1:
        ]
        if is_vocabulary and tensor.shape != first.shape:
            raise ArgumentError(
                f"the vocabularies have different sizes: {' and '.join(sides)}. {_ALIGN} Give the models one "
                f"tokenizer and size first, as transformers' resize_token_embeddings does."
            )
        raise ArgumentError(f"the models don't match: {' and '.join(sides)}")


def require_fit(template: Model, tensors: Mapping[str, Tensor], origins: Mapping[str, Model]) -> None:
    """Slices of different models never meet in one tensor, but one config describes them all."""

    def role(name: str) -> str:
        return LAYER.sub(r"\1*.", name, count=1)

    known = {(role(name), tensor.shape) for name, tensor in template.items()}
    examples = {role(name): tensor for name, tensor in template.items()}
    for name, tensor in tensors.items():
        if role(name) in examples and (role(name), tensor.shape) not in known:
            require_alike([template, origins[name]], [examples[role(name)], tensor])


def vocabulary_warnings(models: Sequence[Model], scope: Scope) -> Iterator[str]:
    """A row of an embedding means a token. Other ordinary tokens are an error, and other added ones a warning."""
    folders = dict.fromkeys(
        model.origin.folder for model in models if model.origin.folder and embeddings.embedding_of(model)
    )
    files = [file for folder in folders if (file := tokenizer.vocabulary_file(folder, scope))]
    for file in files[1:]:
        if not tokenizer.are_identical(files[0], file):
            yield from _compared(files[0], file)


def _compared(file: Input, other: Input) -> Iterator[str]:
    differences = tokenizer.differences(file, other)
    if not differences:
        return
    id, first, second, is_added = min(differences, key=lambda each: (each.is_added, each.id))
    facts = (
        f"the vocabularies differ in {counted(len(differences), 'token')}: "
        f"number {id} is {first!r} in {file.path}, and {second!r} in {other.path}."
    )
    if not is_added:
        raise ArgumentError(f"{facts} Merging their rows would mix unrelated tokens, and {_ALIGN}")
    yield f"{facts} Those are added tokens, and their rows are merged as they stand."
