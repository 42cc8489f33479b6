"""Merging several models into one."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Unpack

from tensorsmith.commands.convert import run
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.destination import Destination
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.options import Merging
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.jobs.values import Numbers, numbers
from tensorsmith.output.report import Conversion
from tensorsmith.storage.places import PathLike
from tensorsmith.transforms.merge import arguments, validation
from tensorsmith.transforms.merge.recipe import Request


@taking(Merging)
def merge(
    sources: Sources = (),
    destination: PathLike | None = None,
    *,
    method: str | None = None,
    weights: Numbers = None,
    base: PathLike | None = None,
    density: Numbers = None,
    recipe: PathLike | Mapping[str, object] | None = None,
    seed: int | None = None,
    **options: Unpack[Merging],
) -> Conversion:
    """Merge checkpoints tensor by tensor, by default into their mean: `merge(["a/", "b/"], "mean/")`.

    `weights` and `density` have one number for all sources, or one for each. `base` is the model that they were
    tuned from. `recipe` is mergekit's YAML, or its content, and stands for all of those: `merge("out/", recipe=...)`.
    `seed` decides the masks of the DARE methods.
    """
    paths = each_source(sources or ())
    if destination is None and recipe is not None and len(paths) == 1:
        destination = paths.pop()
    if destination is None:
        raise ArgumentError("merge() needs a destination")
    if recipe is None and len(paths) == 1 and str(paths[0]).lower().endswith((".yml", ".yaml")):
        recipe = paths.pop()
    weights, density = numbers(weights), numbers(density)
    if weights or density:
        arguments.refuse_stray_numbers([*paths, destination])
    if recipe is None:
        request = arguments.request_of(paths, method or "linear", base, weights, density)
    else:
        given = {"the sources": paths, "--method": method, "--weights": weights, "--base": base, "--density": density}
        request = _in_recipe(recipe, given)
    validation.check(request.recipe)
    options["dtype"] = options.get("dtype") or request.out_dtype
    target = Destination.parse(destination, options)
    arguments.refuse_replacing_a_save(request.sources, target.path)
    spec = JobSpec.of(request.sources, options, target)
    seeded = request.recipe if seed is None else request.recipe._replace(seed=operator.index(seed))
    return run(spec._replace(recipe=seeded), options)


def _in_recipe(recipe: PathLike | Mapping[str, object], stated: Mapping[str, object]) -> Request:
    from tensorsmith.transforms.merge.mergekit import request_in

    if given := [name for name, value in stated.items() if value]:
        raise ArgumentError(f"a recipe names the models and says how to merge them, so leave out {' and '.join(given)}")
    return request_in(recipe)
