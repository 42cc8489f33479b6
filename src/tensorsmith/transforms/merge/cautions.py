"""The warnings for a merge that is made, but may not be what its user expects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tensorsmith.base.scope import Scope
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.names import WEIGHTS
from tensorsmith.models.companions import companions
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge import validation, vocabulary
from tensorsmith.transforms.merge.recipe import Recipe
from tensorsmith.transforms.union import is_adapter


def warnings_for(merged: Model, models: Sequence[Model], recipe: Recipe) -> Iterator[str]:
    for model in models:
        yield from model.warnings
    yield from validation.unused(recipe)
    yield from _idle_filters([merged, *models], recipe)
    if len(models) == 1:
        return
    yield from vocabulary.compared(models)
    yield from _further_weights(models[recipe.template])
    if recipe.tokenizer is not None:
        yield from _other_end_of_text(models[recipe.template], models[recipe.tokenizer])
    if recipe.method != "passthrough" and all(map(is_adapter, models)):
        yield (
            "these are adapters, and a merge of their factors is not the merge of what they add. That is near enough "
            "only for checkpoints of one run. For the exact result, use convert with the base, --lora and --lora-scale."
        )


def _idle_filters(models: Sequence[Model], recipe: Recipe) -> Iterator[str]:
    filters = dict.fromkeys(setting.filter for slice in recipe.slices for setting in slice.all_settings)
    idle = [each for each in filters if each and not any(each in name for model in models for name in model)]
    if idle:
        yield f"the filter {some_of(idle, 8)} matches no tensor. A filter is a part of a name, and no glob or regex."


def _other_end_of_text(template: Model, tokenizer: Model) -> Iterator[str]:
    ours, theirs = (model.components[0].config.value("eos_token_id") for model in (template, tokenizer))
    if None not in (ours, theirs) and ours != theirs:
        yield (
            f"eos_token_id is {ours} in the config, and {theirs} in the tokenizer's model, so generation may not stop. "
            f"Copy the generation_config.json of {tokenizer.origin.folder} into the output."
        )


def _further_weights(template: Model) -> Iterator[str]:
    files = []
    with Scope() as scope, suppress(FormatError):  # a damaged manifest matters only to a folder, which will say so
        files = [path for path in companions(template, scope).carried if WEIGHTS.search(path)]
    if files:
        yield (
            f"{some_of(files)}: these weights are not merged, and a folder gets those of {template.origin.folder}. "
            f"To merge them too, give each model's file to a further merge, and replace the copy."
        )
