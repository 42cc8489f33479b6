"""A Recipe from a command's arguments."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.storage.places import PathLike, Place, as_place, portable
from tensorsmith.transforms.merge.methods import METHODS, method_named
from tensorsmith.transforms.merge.recipe import Input, Recipe, Request, Setting, Slice


def _expanded(source: PathLike) -> Iterator[Place]:
    """As a shell would, for Python and for Windows."""
    place = as_place(source)
    matches = sorted(glob.glob(str(place))) if isinstance(place, Path) and not place.exists() else []
    yield from map(Path, matches) if matches else [place]


def _each(option: str, numbers: Sequence[float], count: int) -> Sequence[float]:
    if len(numbers) not in (0, 1, count):
        raise ArgumentError(
            f"{option} has {counted(len(numbers), 'number')} for {counted(count, 'model')}. "
            f"Give one for each, between commas, as in {option} 0.7,0.3."
        )
    return [*numbers] * count if len(numbers) == 1 else numbers


def _slerp(inputs: Sequence[Input], base: Input | None, weights: Sequence[float]) -> Slice:
    """The first model can stand for the base. One weight is t, and two are those of the ends."""
    if len(weights) > 2 or (len(weights) == 2 and not sum(weights)):
        raise ArgumentError("for slerp, --weights is the second model's share, such as 0.3, or both, such as 7,3")
    t = weights[1] / sum(weights) if len(weights) == 2 else weights[0] if weights else 0.5
    base, others = (inputs[0], inputs[1:]) if base is None else (base, inputs)
    return Slice(tuple(others), base, (Setting("t", (t,)),))


def request_of(
    sources: Sequence[PathLike], method: str, base: PathLike | None, weights: Sequence[float], density: Sequence[float]
) -> Request:
    method, places = method_named(method), [place for source in sources for place in _expanded(source)]
    if not places:
        raise ArgumentError("there is nothing to merge. Give the models and then the output, or --recipe.")
    taken = METHODS[method].of_each_model
    is_taken = {
        "--weights": "weight" in taken or method == "slerp",
        "--density": "density" in taken,
        "--base": METHODS[method].base != "none",
    }
    for option, value in (("--weights", weights), ("--density", density), ("--base", base)):
        if value and not is_taken[option]:
            raise ArgumentError(f"the method {method} takes no {option}. Leave that out, or choose another --method.")
    if base is not None:  # which a glob for the models may well match
        places = [place for place in places if portable(place) != portable(base)]
    elif len(places) == 1 and method != "passthrough":
        raise ArgumentError(
            f"a merge takes two models or more, and there is only {places[0]}. The last argument is the output."
        )
    base_input = None if base is None else Input(len(places))
    if method == "slerp":
        slice = _slerp([Input(number) for number in range(len(places))], base_input, weights)
    else:
        weights = weights or ([1.0] if "weight" in taken else [])
        given = {
            "weight": _each("--weights", weights, len(places)),
            "density": _each("--density", density, len(places)),
        }
        settings = [
            tuple(Setting(name, (values[n],)) for name, values in given.items() if values) for n in range(len(places))
        ]
        slice = Slice(tuple(Input(number, None, each) for number, each in enumerate(settings)), base_input)
    recipe = Recipe(method, (slice,), template=0 if base is None else len(places))
    return Request(recipe, places if base is None else [*places, as_place(base)])
