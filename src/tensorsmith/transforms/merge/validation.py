"""What is wrong with a Recipe, as far as that is known before any model is opened."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError, some_of, suggestion
from tensorsmith.transforms.merge.methods import METHODS
from tensorsmith.transforms.merge.recipe import Recipe, Setting, Slice

_KNOWN = {name for method in METHODS.values() for name in (*method.of_each_model, *method.shared)}
_FRACTIONS = ("density", "gamma")
# mergekit's other parameters, each with the values for which it computes what we do.
_NEUTRAL = {"int8_mask": (0, 1), "embed_slerp": (1,), "nuslerp_flatten": (1,), "nuslerp_row_wise": (0,)}


def _check_setting(setting: Setting) -> None:
    name, values = setting.parameter, setting.gradient
    if name in _NEUTRAL and not set(values) <= set(_NEUTRAL[name]):
        raise ArgumentError(f"the parameter {name} is supported only as {str(bool(_NEUTRAL[name][0])).lower()}")
    if name not in _KNOWN and name not in _NEUTRAL:
        raise ArgumentError(f"the parameter {name!r} is not supported.{suggestion(name, _KNOWN)}")
    if name in _FRACTIONS and not 0 <= min(values) <= max(values) <= 1:
        raise ArgumentError(f"{name} is a fraction from 0 to 1, not {', '.join(f'{value:g}' for value in values)}")


def _check_slice(name: str, slice: Slice) -> None:
    method, count = METHODS[name], len(slice.inputs)
    if method.base == "required" and slice.base is None:
        raise ArgumentError(f"{name} needs a base model: --base, or base_model in a recipe")
    if not method.least <= count <= (method.most or count):
        wanted = f"{'exactly' if method.most else 'at least'} {counted(method.least, 'model')}"
        beside = "" if slice.base is None else " beside the base"
        raise ArgumentError(f"{name} takes {wanted}{beside}, not {count}")
    for setting in (*slice.settings, *(each for member in slice.members for each in member.settings)):
        _check_setting(setting)


def check(recipe: Recipe) -> None:
    for slice in recipe.slices:
        _check_slice(recipe.method, slice)


def unused(recipe: Recipe) -> Iterator[str]:
    """A warning, if it has parameters of other methods, as published recipes often do."""
    method, names = METHODS[recipe.method], dict[str, None]()
    for slice in recipe.slices:
        shared = [each for each in slice.settings if each.parameter not in method.shared]
        for setting in (*shared, *(each for input in slice.inputs for each in input.settings)):
            if setting.parameter not in method.of_each_model and setting.parameter not in _NEUTRAL:
                names[setting.parameter] = None
    if names:
        yield f"{recipe.method} makes no use of {some_of(list(names), 8)} where it is given, so that changes nothing."
