"""Checking that a row of each model's embedding means the same token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models import embeddings, tokenizer
from tensorsmith.models.model import Model
from tensorsmith.models.tokenizer import Difference
from tensorsmith.storage.places import Place

_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_ADDED_TYPES = (3, 4, 5)  # GGUF's control, user-defined and unused


def compared(models: Sequence[Model]) -> Iterator[str]:
    """Other ordinary tokens are an error. Other added ones give warnings."""
    yield from _in_folders(models)
    yield from _in_gguf([model for model in models if isinstance(model.metadata.get(_TOKENS), Value)])


def _in_folders(models: Sequence[Model]) -> Iterator[str]:
    folders = (model.tokenizer_folder or model.origin.folder for model in models if embeddings.embedding_of(model))
    with Scope() as scope:
        found = (tokenizer.vocabulary_file(folder, scope) for folder in dict.fromkeys(folders) if folder)
        files = [file for file in found if file is not None]
        for file in files[1:]:
            if not tokenizer.are_identical(files[0], file):
                yield from _judged(tokenizer.differences(files[0], file), files[0].path, file.path)


def _listed(model: Model, key: str) -> list[Any]:
    value = model.metadata.get(key)
    content = value.load() if isinstance(value, Value) else None
    return content if isinstance(content, list) else []


def _in_gguf(models: Sequence[Model]) -> Iterator[str]:
    for model in models[1:]:
        pair = (models[0], model)
        added = {id for each in pair for id, type in enumerate(_listed(each, _TOKEN_TYPES)) if type in _ADDED_TYPES}
        tokens = enumerate(zip(*(_listed(each, _TOKENS) for each in pair), strict=False))
        differences = [Difference(id, first, second, id in added) for id, (first, second) in tokens if first != second]
        yield from _judged(differences, models[0].origin.path, model.origin.path)


def _judged(differences: Sequence[Difference], file: Place | None, other: Place | None) -> Iterator[str]:
    if not differences:
        return
    id, first, second, is_added = min(differences, key=lambda each: (each.is_added, each.id))
    facts = (
        f"the vocabularies differ in {counted(len(differences), 'token')}: "
        f"number {id} is {first!r} in {file}, and {second!r} in {other}."
    )
    if not is_added:
        raise ArgumentError(
            f"{facts} Merging their rows would mix unrelated tokens, and tensorsmith doesn't align vocabularies."
        )
    yield f"{facts} Those are added tokens, and their rows are merged as they stand."
