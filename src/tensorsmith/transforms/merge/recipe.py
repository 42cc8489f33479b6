"""A Recipe: which layers of which models are merged, by what method and with what parameters. It is a frozen value.

Its structure and its rules for parameters are those of mergekit's files.
"""

from __future__ import annotations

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
        if not fraction:
            return self.gradient[below]
        return (1 - fraction) * self.gradient[below] + fraction * self.gradient[below + 1]


Settings: TypeAlias = tuple[Setting, ...]


def value_of(parameter: str, settings: Settings, name: str, depth: float, default: float | None) -> float | None:
    """The first setting that applies wins."""
    applying = (each for each in settings if each.parameter == parameter and each.filter in name)
    return next((each.at(depth) for each in applying), default)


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

    @property
    def all_settings(self) -> Settings:
        return (*self.settings, *(each for member in self.members for each in member.settings))

    def lead(self, template: int) -> int:
        """The place among `members` of the one that gives the order, the dtypes, and whatever is not merged."""
        models = [member.model for member in self.members]
        if self.base is not None:
            return len(models) - 1
        return models.index(template) if template in models else 0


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
