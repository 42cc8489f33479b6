"""The merge methods, under mergekit's names."""

from tensorsmith.errors import ArgumentError, suggestion
from tensorsmith.transforms.merge.methods import (
    breadcrumbs,
    dare,
    linear,
    model_stock,
    nuslerp,
    passthrough,
    slerp,
    task_arithmetic,
    ties,
)

METHODS = {
    "linear": linear.LINEAR,
    "slerp": slerp.SLERP,
    "nuslerp": nuslerp.NUSLERP,
    "task_arithmetic": task_arithmetic.TASK_ARITHMETIC,
    "ties": ties.TIES,
    "breadcrumbs": breadcrumbs.BREADCRUMBS,
    "breadcrumbs_ties": breadcrumbs.BREADCRUMBS_TIES,
    "dare_linear": dare.DARE_LINEAR,
    "dare_ties": dare.DARE_TIES,
    "model_stock": model_stock.MODEL_STOCK,
    "passthrough": passthrough.PASSTHROUGH,
}


def method_named(given: str) -> str:
    name = given.strip().lower().replace("-", "_")
    if name not in METHODS:
        hint = suggestion(name, METHODS, cutoff=0.85)
        raise ArgumentError(f"the merge method {given!r} is not supported.{hint} There are {', '.join(METHODS)}.")
    return name
