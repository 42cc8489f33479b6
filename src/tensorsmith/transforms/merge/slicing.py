"""Which of each model's tensors go into each tensor of the output."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models import embeddings
from tensorsmith.models.layers import LAYER, stacks_of
from tensorsmith.models.model import Model
from tensorsmith.transforms.merge import agreement
from tensorsmith.transforms.merge.recipe import Input, Recipe, Slice
from tensorsmith.transforms.merge.stacks import Layer, layers_of, main_stack

# What a model computes before its layers. The rest, such as the final norm and the head, comes after them.
_BEFORE = r"embe?d|wte|wpe|position|patch|cls_token|vision|visual|audio|projector|conv_in|(^|\.)(shared|ln_pre)\."


class Group(NamedTuple):
    """A layer of the output, or what comes before or after the layers."""

    slice: Slice
    names: list[dict[str, str]]  # for each of the slice's members: its own names, by those in the output
    depths: Mapping[str, float]  # from 0 to 1, by the name in the output


class _Step(NamedTuple):
    """A layer of the output."""

    slice: Slice
    layers: Sequence[Layer]  # one for each of the slice's members
    depth: float


def _depth(place: int, count: int) -> float:
    return place / (count - 1) if count > 1 else 1


def _depths(names: Sequence[str]) -> dict[str, float]:
    """Each in its own stack. What is in none is at 0."""
    of_layers = {
        (stack, number): _depth(place, len(numbers))
        for stack, numbers in stacks_of(names).items()
        for place, number in enumerate(sorted(numbers))
    }
    matches = zip(names, map(LAYER.match, names), strict=True)
    return {name: of_layers[match[1], int(match[2])] if match else 0 for name, match in matches}


def _unmoved(slice: Slice, names: Sequence[Sequence[str]]) -> Group:
    everyone = list(dict.fromkeys(chain.from_iterable(names)))
    return Group(slice, [{name: name for name in each} for each in names], _depths(everyone))


def _on_side(names: Sequence[str], *, is_before: bool) -> list[str]:
    return [name for name in names if is_before == bool(re.search(_BEFORE, name) and not embeddings.is_head(name))]


def has_layer_ranges(recipe: Recipe) -> bool:
    return len(recipe.slices) > 1 or any(member.layers for member in recipe.slices[0].members)


def whole(models: Sequence[Model], recipe: Recipe) -> Group:
    """For a recipe without layer ranges."""
    (slice,) = recipe.slices
    return _unmoved(slice, [list(models[member.model]) for member in slice.members])


class Slicing:
    """For a recipe with layer ranges. The output's layers are numbered from 0."""

    def __init__(self, models: Sequence[Model], recipe: Recipe) -> None:
        self._recipe = recipe
        self._stacks = list(map(main_stack, models))
        self._steps = [step for slice in recipe.slices for step in self._steps_of(slice)]
        self.template = self._stacks[recipe.template]

    @property
    def layers(self) -> list[Layer]:
        """For each of the output's, the one whose kind it has."""
        return [step.layers[step.slice.lead(self._recipe.template)] for step in self._steps]

    def groups(self) -> Iterator[Group]:
        agreement.require_known_layers(self.template, self.layers)
        yield self._ends(self._recipe.slices[0], is_before=True)
        for place, step in enumerate(self._steps):
            names = [layer.names(f"{self.template.prefix}{place}.") for layer in step.layers]
            yield Group(step.slice, names, dict.fromkeys(chain.from_iterable(names), step.depth))
        yield self._ends(self._recipe.slices[-1], is_before=False)

    def _range(self, input: Input) -> list[Layer]:
        stack = self._stacks[input.model]
        count = len(stack.layers)
        start, stop = input.layers or (0, count)
        if stop > count:
            raise ArgumentError(
                f"{stack.model.where}layer_range is [{start}, {stop}], but the model has only "
                f"{counted(count, 'layer')}. The second number is the one after the last layer, so at most {count}."
            )
        return layers_of(stack)[start:stop]

    def _steps_of(self, slice: Slice) -> Iterator[_Step]:
        ranges = list(map(self._range, slice.members))
        if len(set(map(len, ranges))) > 1:
            given = " and ".join(f"[{each[0].number}, {each[-1].number + 1}]" for each in ranges)
            raise ArgumentError(f"the sources of one slice must have as many layers, and these have {given}")
        for place, layers in enumerate(zip(*ranges, strict=True)):
            yield _Step(slice, layers, _depth(place, len(ranges[0])))

    def _ends(self, slice: Slice, *, is_before: bool) -> Group:
        stacks = [self._stacks[member.model] for member in slice.members]
        group = _unmoved(slice, [_on_side(stack.others, is_before=is_before) for stack in stacks])
        described = {name: name for name in _on_side(self.template.others, is_before=is_before)}
        agreement.require_same_names([self.template.model, stacks[0].model], [described, group.names[0]])
        return group
