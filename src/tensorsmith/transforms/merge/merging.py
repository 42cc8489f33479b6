"""Following a Recipe: one Model from several, each of whose tensors is computed as it is read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorsmith.errors import ArgumentError
from tensorsmith.models import tokenizer
from tensorsmith.models.model import Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.storage.places import Place
from tensorsmith.transforms.checks import refuse_unreadable
from tensorsmith.transforms.merge import cautions, heads, layer_config, slicing
from tensorsmith.transforms.merge.recipe import Recipe
from tensorsmith.transforms.merge.tensors import Merger


def merged(models: Sequence[Model], recipe: Recipe, overflow: Overflow) -> Model:
    """`models` are the job's sources."""
    for model in models:
        refuse_unreadable(model)
    matched = heads.matched(models)
    merger = Merger(matched, recipe, overflow)
    if slicing.has_layer_ranges(recipe):
        sliced = slicing.Slicing(matched, recipe)
        result = layer_config.described(merger.model(sliced.groups()), sliced.template, sliced.layers)
    else:
        result = merger.model([slicing.whole(matched, recipe)])
    template = models[recipe.template]
    result = heads.with_tied_head(result, template).derive(notes=list(_other_notes(models, template)))
    result.warnings = tuple(dict.fromkeys((*result.warnings, *cautions.warnings_for(result, models, recipe))))
    if recipe.tokenizer is not None and recipe.tokenizer != recipe.template:
        result.tokenizer_folder = _tokenizer_folder(models[recipe.tokenizer])
    return result


def _tokenizer_folder(model: Model) -> Place:
    folder = model.tokenizer_folder or model.origin.folder
    if folder is None or not tokenizer.is_in(folder):
        raise ArgumentError(f"{model.where}the recipe takes this model's tokenizer, and it has none")
    return folder


def _other_notes(models: Sequence[Model], template: Model) -> Iterator[str]:
    notes = dict.fromkeys(note for model in models for note in model.origin.notes)
    return (note for note in notes if note not in template.origin.notes)
