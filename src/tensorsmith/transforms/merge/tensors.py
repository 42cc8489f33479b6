"""Each tensor of a merge: its operands, its parameters, and the method's formula over them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorsmith.core.checkpoint import tie_aliases
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.model import Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import requested_cast, rounded
from tensorsmith.sources.expression import Expression, evaluated, term
from tensorsmith.sources.reinterpreted import as_complex, as_pairs
from tensorsmith.transforms.merge import agreement
from tensorsmith.transforms.merge.methods import METHODS
from tensorsmith.transforms.merge.methods.base import Defaults, Term, Terms
from tensorsmith.transforms.merge.recipe import Recipe, Settings, Slice, value_of
from tensorsmith.transforms.merge.slicing import Group


class Merger:
    def __init__(self, models: Sequence[Model], recipe: Recipe, overflow: Overflow) -> None:
        self._models, self._recipe, self._overflow = models, recipe, overflow
        self._template = models[recipe.template]
        self._method = METHODS[recipe.method]
        self._step = sys.intern(f"merged by {recipe.method}")
        self._aliases = tie_aliases(self._template)  # which must get the same random masks, to stay tied
        self._differing: list[str] = []  # that are not floats
        self._buffers: list[str] = []  # that only some of the models have
        self._foreign: dict[int, list[str]] = {}  # by model, the tensors of its slices without the template

    def model(self, groups: Iterable[Group]) -> Model:
        """The template, with the merged tensors."""
        tensors = dict(item for group in groups for item in self._tensors(group))
        for number, names in self._foreign.items():
            agreement.require_known_shapes(self._template, self._models[number], names)
        return self._template.derive(tensors.items(), notes=list(self._notes()))

    def _notes(self) -> Iterator[str]:
        place = agreement.place_of(self._template)
        if self._differing:
            yield f"other values of {some_of(self._differing)} than those in {place}, as only floats are merged"
        if self._buffers:
            yield f"{some_of(list(dict.fromkeys(self._buffers)))}, which {place} does without"

    def _tensors(self, group: Group) -> Iterator[tuple[str, Tensor]]:
        members, lead = group.slice.members, group.slice.lead(self._recipe.template)
        models = [self._models[member.model] for member in members]
        agreement.require_same_names(models, group.names)
        if members[lead].model != self._recipe.template:
            self._foreign.setdefault(members[lead].model, []).extend(group.names[lead].values())
        self._buffers += [name for names in group.names for name in names if name not in group.names[lead]]
        for name, own_name in group.names[lead].items():
            like = models[lead][own_name]
            tensors = [model[names[name]] for model, names in zip(models, group.names, strict=True) if name in names]
            if len(tensors) < len(models):
                yield name, like
                continue
            agreement.require_alike(models, tensors)
            if like.size and like.dtype.kind in ("float", "complex"):
                yield name, self._merged(self._terms(name, tensors, group.slice, group.depths[name]), like)
                continue
            if not all(like.equals(tensor) for tensor in tensors if tensor is not like):
                self._differing.append(name)
            yield name, like

    def _merged(self, terms: Terms, like: Tensor) -> Tensor:
        expression = self._method.merged(terms)
        result = evaluated(expression) if expression.view is None else expression.view
        if like.dtype.kind == "complex":
            result = as_complex(result)
        return rounded(Tensor(result.source, result.layout, terms.name, (*like.history, self._step)), like.dtype)

    def _values(self, tensor: Tensor) -> Expression:
        if tensor.dtype.kind == "complex":
            return term(as_pairs(tensor))
        dtype = self._recipe.dtype
        if dtype is None or (dtype == "float32" and tensor.dtype != "float64"):  # which it is computed in anyway
            return term(tensor)
        return term(requested_cast(tensor, DTYPES[dtype], self._overflow))

    def _terms(self, name: str, tensors: Sequence[Tensor], slice: Slice, depth: float) -> Terms:
        models = []
        for number, (input, tensor) in enumerate(zip(slice.inputs, tensors, strict=False)):
            settings, where = (*input.settings, *slice.settings), self._models[input.model].where
            parameters = self._parameters(self._method.of_each_model, settings, str(tensor.name), depth, where)
            random_key = f"{self._recipe.seed} {number} {self._aliases.get(name, name)}"
            models.append(Term(self._values(tensor), parameters, random_key))
        base = term(0) if slice.base is None else self._values(tensors[-1])
        shape = (*tensors[0].shape, 2) if tensors[0].dtype.kind == "complex" else tensors[0].shape
        return Terms(name, shape, models, base, self._parameters(self._method.shared, slice.settings, name, depth))

    def _parameters(
        self, defaults: Defaults, settings: Settings, name: str, depth: float, where: str = ""
    ) -> Mapping[str, float]:
        values = {}
        for parameter, default in defaults.items():
            value = value_of(parameter, settings, name, depth, default)
            if value is None:
                is_filtered = any(each.parameter == parameter for each in settings)
                advice = "End its filters with a value that has none." if is_filtered else "Give it under parameters."
                method = self._recipe.method
                raise ArgumentError(f"{where}{method} needs the parameter {parameter} for {name!r}. {advice}")
            values[parameter] = float(value)
        return values
