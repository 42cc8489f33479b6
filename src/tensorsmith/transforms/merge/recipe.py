"""A Recipe: which layers of which models are merged, by what method and with what parameters. It is a frozen value.

Its structure and its rules for parameters are those of mergekit's files.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from tensorsmith.storage.places import Place


class Setting(NamedTuple):
    """A parameter's value, for the tensors whose names contain `filter`."""

    parameter: str
    gradient: tuple[float, ...]  # evenly spaced from a slice's first layer to its last
    filter: str = ""

    def at(self, depth: float) -> float:
        """`depth` runs from 0 to 1."""
        place = depth * (len(self.gradient) - 1)
        below, fraction = int(place), place % 1
        return (
            (1 - fraction) * self.gradient[below] + fraction * self.gradient[below + 1]
            if fraction
            else self.gradient[below]
        )


Settings: TypeAlias = tuple[Setting, ...]


def value_of(parameter: str, settings: Iterable[Setting], name: str, depth: float) -> float | None:
    """The first setting that applies wins."""
    return next((each.at(depth) for each in settings if each.parameter == parameter and each.filter in name), None)


class Input(NamedTuple):
    model: int  # its number among the job's sources
    layers: tuple[int, int] | None = None  # half-open. None for all
    settings: Settings = ()


class Slice(NamedTuple):
    """Some neighbouring layers of the output."""

    inputs: tuple[Input, ...]  # without the base, if the method has one
    base: Input | None = None
    settings: Settings = ()  # its own, and then the recipe's

    @property
    def members(self) -> tuple[Input, ...]:
        return self.inputs if self.base is None else (*self.inputs, self.base)


class Recipe(NamedTuple):
    method: str
    slices: tuple[Slice, ...]
    template: int = 0  # the source that gives the config, the metadata and the folder's other files
    tokenizer: int | None = None  # the source that gives it instead
    adapters: tuple[tuple[int, Place], ...] = ()  # each with the source that it is merged into first
    dtype: str | None = None  # that the inputs are cast to
    seed: int = 0


class Request(NamedTuple):
    """A Recipe, with what it leaves to the job."""

    recipe: Recipe
    sources: list[Place]
    out_dtype: str | None = None
