"""What is wrong with a Recipe, as far as that is known before any model is opened."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError, some_of, suggestion
from tensorsmith.transforms.merge.methods import METHODS
from tensorsmith.transforms.merge.methods.base import Method
from tensorsmith.transforms.merge.recipe import Recipe, Setting, Slice

_FRACTIONS = ("density", "gamma")
# mergekit's other parameters, each with the values for which it computes what we do.
_NEUTRAL = {"int8_mask": (0, 1), "embed_slerp": (1,), "nuslerp_flatten": (1,), "nuslerp_row_wise": (0,)}
PARAMETERS = {*_NEUTRAL, *(name for method in METHODS.values() for name in (*method.of_each_model, *method.shared))}


def _check_setting(setting: Setting) -> None:
    name, values = setting.parameter, setting.gradient
    if name in _NEUTRAL and not set(values) <= set(_NEUTRAL[name]):
        raise ArgumentError(f"the parameter {name} is supported only as {str(bool(_NEUTRAL[name][0])).lower()}")
    if name not in PARAMETERS:
        raise ArgumentError(f"the parameter {name!r} is not supported.{suggestion(name, sorted(PARAMETERS))}")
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
    for setting in slice.all_settings:
        _check_setting(setting)


def check(recipe: Recipe) -> None:
    for slice in recipe.slices:
        _check_slice(recipe.method, slice)


def _unused_in(slice: Slice, method: Method) -> Iterator[str]:
    taken = {*method.of_each_model, *method.shared}
    yield from (each.parameter for each in slice.settings if each.parameter not in taken)
    for input in slice.inputs:
        yield from (each.parameter for each in input.settings if each.parameter not in method.of_each_model)


def unused(recipe: Recipe) -> Iterator[str]:
    """Warnings, if it has parameters of other methods or for the base, as published recipes often do."""
    method = METHODS[recipe.method]
    found = dict.fromkeys(name for slice in recipe.slices for name in _unused_in(slice, method))
    if names := [name for name in found if name not in _NEUTRAL]:
        yield f"{recipe.method} makes no use of {some_of(names, 8)} where it is given, so that changes nothing."
    if any(slice.base and slice.base.settings for slice in recipe.slices):
        yield f"{recipe.method} takes no parameters for the base model, so those change nothing."
