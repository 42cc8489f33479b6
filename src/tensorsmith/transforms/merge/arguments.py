"""A Recipe from a command's arguments."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models.pipelines import is_snapshot
from tensorsmith.models.references import source_place
from tensorsmith.storage.places import PathLike, Place, portable
from tensorsmith.transforms.merge.methods import METHODS, method_named
from tensorsmith.transforms.merge.recipe import Input, Recipe, Request, Setting, Settings, Slice


def _expanded(source: PathLike) -> list[Place]:
    """As a shell would, for Python and for Windows."""
    place = source_place(source)
    if not isinstance(place, Path) or place.exists() or not re.search(r"[*?[]", str(place)):
        return [place]
    if matches := sorted(glob.glob(str(place))):
        return list(map(Path, matches))
    raise ArgumentError(f"nothing matches {place}")


def _models(sources: Sequence[PathLike], base: PathLike | None) -> list[Place]:
    """Without the base, which a glob may well match."""
    if not sources:
        raise ArgumentError("there is nothing to merge. Give the models, or --recipe, and then the output.")
    places = [place for source in sources for place in _expanded(source)]
    return places if base is None else [place for place in places if portable(place) != portable(base)]


def _refuse_untaken(name: str, base: PathLike | None, weights: Sequence[float], density: Sequence[float]) -> None:
    method = METHODS[name]
    is_untaken = {
        "--weights": weights and "weight" not in method.of_each_model and name != "slerp",
        "--density": density and "density" not in method.of_each_model,
        "--base": base is not None and method.base == "none",
    }
    if options := " or ".join(option for option in is_untaken if is_untaken[option]):
        raise ArgumentError(f"the method {name} takes no {options}. Leave that out, or choose another --method.")


def _each(option: str, numbers: Sequence[float], count: int) -> Sequence[float]:
    if len(numbers) not in (0, 1, count):
        raise ArgumentError(
            f"{option} has {counted(len(numbers), 'number')} for {counted(count, 'model')}. "
            f"Give one for each, between commas, as in {option} 0.7,0.3."
        )
    return [*numbers] * count if len(numbers) == 1 else numbers


def _inputs(count: int, weights: Sequence[float], density: Sequence[float]) -> tuple[Input, ...]:
    given = {"weight": _each("--weights", weights, count), "density": _each("--density", density, count)}

    def settings(number: int) -> Settings:
        return tuple(Setting(name, (values[number],)) for name, values in given.items() if values)

    return tuple(Input(number, None, settings(number)) for number in range(count))


def _share_of_second(weights: Sequence[float]) -> float:
    if len(weights) < 2:
        return weights[0] if weights else 0.5
    if len(weights) > 2 or not sum(weights):
        raise ArgumentError("for slerp, --weights is the second model's share, such as 0.3, or both, such as 7,3")
    return weights[1] / sum(weights)


def _slerp(count: int, base: Input | None, weights: Sequence[float]) -> Slice:
    """The first model can stand for the base."""
    inputs = [Input(number) for number in range(count)]
    start = base or inputs.pop(0)
    return Slice(tuple(inputs), start, (Setting("t", (_share_of_second(weights),)),))


def request_of(
    sources: Sequence[PathLike], method: str, base: PathLike | None, weights: Sequence[float], density: Sequence[float]
) -> Request:
    base = None if base is None else source_place(base)
    method, places = method_named(method), _models(sources, base)
    _refuse_untaken(method, base, weights, density)
    count = len(places)
    if count == 1 and base is None and method != "passthrough":
        raise ArgumentError(
            f"a merge takes two models or more, and there is only {places[0]}. The last argument is the output."
        )
    base_input = None if base is None else Input(count)
    if method == "slerp":
        slice = _slerp(count, base_input, weights)
    else:
        equal = [1.0] if "weight" in METHODS[method].of_each_model else []
        slice = Slice(_inputs(count, weights or equal, density), base_input)
    if base is None:
        return Request(Recipe(method, (slice,)), places)
    return Request(Recipe(method, (slice,), template=count), [*places, base])


def refuse_stray_numbers(paths: Sequence[PathLike]) -> None:
    """After `--weights 0.7 0.3`, the second number is taken for a path."""
    for path in map(str, paths):
        if re.fullmatch(r"-?\d*\.?\d+,?", path) and not Path(path).exists():
            raise ArgumentError(f"{path} is no model. Put commas and no spaces between numbers: --weights 0.7,0.3")


def refuse_replacing_a_save(sources: Sequence[Place], output: Place) -> None:
    """Without a destination, `merge run/checkpoint-* --force` would replace the last checkpoint."""
    if not isinstance(output, Path) or not is_snapshot(output.stem) or not output.exists():
        return
    paths, last = [str(portable(source)) for source in sources], str(portable(output))
    if last not in paths and re.sub(r"\d+", "0", last) in (re.sub(r"\d+", "0", path) for path in paths):
        raise ArgumentError(
            f"the last argument is the output, and {output} looks like one more checkpoint to merge. "
            f"Add the output, such as mean/. To replace that checkpoint, delete it first."
        )
