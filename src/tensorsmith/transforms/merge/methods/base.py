"""What a merge method is: a formula for one tensor, and the parameters that it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple, TypeAlias

from tensorsmith.base.layout import Shape
from tensorsmith.sources.expression import Expression

Defaults: TypeAlias = Mapping[str, float | None]  # by parameter. None for one that must be given
_NONE: Defaults = MappingProxyType({})


class Term(NamedTuple):
    """One model's tensor."""

    values: Expression
    parameters: Mapping[str, float]
    random_key: str


class Terms(NamedTuple):
    """All that goes into one tensor of the output, which is not empty."""

    name: str
    shape: Shape
    models: list[Term]
    base: Expression  # zero, if there is none
    parameters: Mapping[str, float]

    @property
    def deltas(self) -> list[Expression]:
        """The task vectors."""
        return [model.values - self.base for model in self.models]


class Method(NamedTuple):
    merged: Callable[[Terms], Expression]
    base: Literal["none", "optional", "required"]
    of_each_model: Defaults = _NONE
    shared: Defaults = _NONE
    least: int = 1  # models, beside the base
    most: int | None = None
