"""Following a Recipe: one Model from several, each of whose tensors is computed as it is read."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import tie_aliases
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models import tokenizer
from tensorsmith.models.model import Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import requested_cast, rounded
from tensorsmith.sources.expression import Expression, evaluated, term
from tensorsmith.sources.reinterpreted import as_complex, as_pairs
from tensorsmith.sources.view import View
from tensorsmith.storage.places import Place
from tensorsmith.transforms.checks import refuse_unreadable
from tensorsmith.transforms.merge import agreement, heads, slicing, validation
from tensorsmith.transforms.merge.methods import METHODS
from tensorsmith.transforms.merge.methods.base import Defaults, Term, Terms
from tensorsmith.transforms.merge.recipe import Recipe, Settings, Slice, value_of
from tensorsmith.transforms.merge.slicing import Group
from tensorsmith.transforms.union import is_adapter


def merged(models: Sequence[Model], recipe: Recipe, overflow: Overflow) -> Model:
    """`models` are the job's sources."""
    for model in models:
        refuse_unreadable(model)
    matched = heads.matched(models)
    sliced = slicing.Slicing(matched, recipe) if slicing.has_layer_ranges(recipe) else None
    merger = _Merger(matched, recipe, overflow)
    for group in sliced.groups() if sliced else slicing.whole(matched, recipe):
        merger.add(group)
    template = matched[recipe.template]
    agreement.require_fit(template, merger.tensors, merger.origins)
    result = template.derive(merger.tensors.items(), notes=[*_other_notes(models, template), *merger.notes()])
    result = heads.with_tied_head(result, models[recipe.template])
    result = sliced.described(result) if sliced else result
    result.warnings = tuple(dict.fromkeys((*result.warnings, *_warnings(models, recipe))))
    if recipe.tokenizer not in (None, recipe.template):
        result.tokenizer_folder = _tokenizer_folder(models[recipe.tokenizer or 0])
    return result


def _tokenizer_folder(model: Model) -> Place:
    folder = model.tokenizer_folder or model.origin.folder
    if folder is None or not tokenizer.is_in(folder):
        raise ArgumentError(f"{model.where}the recipe takes this model's tokenizer, and it has none")
    return folder


def _other_notes(models: Sequence[Model], template: Model) -> Iterator[str]:
    notes = dict.fromkeys(note for model in models for note in model.origin.notes)
    return (note for note in notes if note not in template.origin.notes)


def _warnings(models: Sequence[Model], recipe: Recipe) -> Iterator[str]:
    for model in models:
        yield from model.warnings
    yield from validation.unused(recipe)
    with Scope() as scope:
        yield from agreement.vocabulary_warnings(models, scope)
    if recipe.method != "passthrough" and all(map(is_adapter, models)):
        yield (
            "these are adapters, and a merge of their factors is not the merge of what they add. That is near enough "
            "only for checkpoints of one run. For the exact result, use convert with the base, --lora and --lora-scale."
        )


class _Merger:
    def __init__(self, models: Sequence[Model], recipe: Recipe, overflow: Overflow) -> None:
        self._models, self._recipe, self._overflow = models, recipe, overflow
        self._method = METHODS[recipe.method]
        self._step = sys.intern(f"merged by {recipe.method}")
        self._aliases = tie_aliases(models[recipe.template])  # which must get the same random masks, to stay tied
        self._differing: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.origins: dict[str, Model] = {}  # the first that each is made from

    def notes(self) -> list[str]:
        names = self._differing
        return [f"the later models' {some_of(names)}, which differ but are not floats to merge"] if names else []

    def add(self, group: Group) -> None:
        models = [self._models[member.model] for member in group.slice.members]
        agreement.require_same_names(models, group.names)
        for name in group.names[0]:
            tensors = [model[names[name]] for model, names in zip(models, group.names, strict=True) if name in names]
            self.origins[name] = models[0]
            if len(tensors) < len(models):
                self.tensors[name] = tensors[0]
                continue
            agreement.require_alike(models, tensors)
            self.tensors[name] = self._tensor(name, tensors, group)

    def _tensor(self, name: str, tensors: Sequence[Tensor], group: Group) -> Tensor:
        first = tensors[0]
        if not first.size or first.dtype.kind not in ("float", "complex"):
            if not all(map(first.equals, tensors[1:])):
                self._differing.append(name)
            return first
        expression = self._method.merged(self._terms(name, tensors, group.slice, group.depths[name]))
        result = evaluated(expression) if expression.view is None else expression.view
        result = as_complex(result) if first.dtype.kind == "complex" else result
        numbers = [member.model for member in group.slice.members]
        like = tensors[numbers.index(self._recipe.template)] if self._recipe.template in numbers else first
        return rounded(Tensor(result.source, result.layout, name, (*first.history, self._step)), like.dtype)

    def _values(self, tensor: View) -> Expression:
        if tensor.dtype.kind == "complex":
            return term(as_pairs(tensor))
        dtype = self._recipe.dtype
        is_implied = dtype is None or (dtype == "float32" and tensor.dtype != "float64")  # as that is computed in
        return term(tensor if is_implied else requested_cast(tensor, DTYPES[str(dtype)], self._overflow))

    def _terms(self, name: str, tensors: Sequence[Tensor], slice: Slice, depth: float) -> Terms:
        method, models = self._method, []
        for number, (input, tensor) in enumerate(zip(slice.inputs, tensors, strict=False)):
            settings = (*input.settings, *slice.settings)
            parameters = self._parameters(
                method.of_each_model, settings, str(tensor.name), depth, self._models[input.model].where
            )
            random_key = f"{self._recipe.seed} {number} {self._aliases.get(name, name)}"
            models.append(Term(self._values(tensor), parameters, random_key))
        base = term(0) if slice.base is None else self._values(tensors[-1])
        shape = (*tensors[0].shape, 2) if tensors[0].dtype.kind == "complex" else tensors[0].shape
        return Terms(name, shape, models, base, self._parameters(method.shared, slice.settings, name, depth))

    def _parameters(
        self, defaults: Defaults, settings: Settings, name: str, depth: float, where: str = ""
    ) -> Mapping[str, float]:
        values = {}
        for parameter, default in defaults.items():
            value = value_of(parameter, settings, name, depth)
            if value is None and default is None:
                is_filtered = any(each.parameter == parameter for each in settings)
                advice = "End its filters with a value that has none." if is_filtered else "Give it under parameters."
                raise ArgumentError(
                    f"{where}{self._recipe.method} needs the parameter {parameter} for {name!r}. {advice}"
                )
            values[parameter] = float(default or 0) if value is None else value
        return values
