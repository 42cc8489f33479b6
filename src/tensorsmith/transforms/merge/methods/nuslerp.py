"""Spherical interpolation between two models by their weights, or between their task vectors if there is a base."""

from tensorsmith.sources.expression import Expression
from tensorsmith.transforms.merge.methods.base import Method, Terms
from tensorsmith.transforms.merge.methods.linear import shares
from tensorsmith.transforms.merge.methods.slerp import arc

_PARALLEL = 1 - 1e-7  # as far as float32 can tell


def _merged(terms: Terms) -> Expression:
    start, end = terms.deltas
    return terms.base + arc(start, end, shares(terms)[1], _PARALLEL, terms.name)


NUSLERP = Method(_merged, "optional", {"weight": None}, least=2, most=2)
