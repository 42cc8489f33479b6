"""The warnings for a merge that is made, but may not be what its user expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorsmith.base.scope import Scope
from tensorsmith.errors import some_of
from tensorsmith.formats.names import WEIGHTS
from tensorsmith.models.companions import companions
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge import validation, vocabulary
from tensorsmith.transforms.merge.recipe import Recipe
from tensorsmith.transforms.union import is_adapter


def warnings_for(models: Sequence[Model], recipe: Recipe) -> Iterator[str]:
    for model in models:
        yield from model.warnings
    yield from validation.unused(recipe)
    if len(models) == 1:
        return
    yield from vocabulary.compared(models)
    yield from _further_weights(models[recipe.template])
    if recipe.method != "passthrough" and all(map(is_adapter, models)):
        yield (
            "these are adapters, and a merge of their factors is not the merge of what they add. That is near enough "
            "only for checkpoints of one run. For the exact result, use convert with the base, --lora and --lora-scale."
        )


def _further_weights(template: Model) -> Iterator[str]:
    with Scope() as scope:
        files = [path for path in companions(template, scope).carried if WEIGHTS.search(path)]
    if files:
        yield (
            f"{some_of(files)}: these weights are not merged, and a folder gets those of {template.origin.folder}. "
            f"To merge them too, give each model's file to a further merge, and replace the copy."
        )
