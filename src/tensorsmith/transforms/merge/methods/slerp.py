"""Spherical interpolation (Shoemake, 1985), from the base to one model. A whole tensor is one vector."""

import math
from collections.abc import Sequence

from tensorsmith.sources.expression import Expression
from tensorsmith.sources.totals import Formula, from_sums
from tensorsmith.transforms.merge.methods.base import Method, Terms

_NEARLY_PARALLEL = 0.9995


def cosine(product: float, first_squared: float, second_squared: float) -> float:
    """0 if a vector is zero."""
    lengths = math.sqrt(first_squared) * math.sqrt(second_squared)
    return max(-1, min(1, product / lengths)) if lengths else 0


def _coefficients(sums: Sequence[float], t: float, straight_above: float) -> tuple[float, float]:
    cos = cosine(*sums)
    if abs(cos) > straight_above:
        return 1 - t, t
    angle = math.acos(cos)
    return math.sin((1 - t) * angle) / math.sin(angle), math.sin(t * angle) / math.sin(angle)


def arc(start: Expression, end: Expression, t: float, straight_above: float, name: str) -> Expression:
    """A straight line, if the cosine between them is larger in magnitude than `straight_above`."""
    if t in (0, 1):
        return end if t else start
    formula = Formula(_coefficients, (t, straight_above))
    of_start, of_end = from_sums(formula, [start * end, start * start, end * end], name, count=2)
    return start * of_start + end * of_end


def _merged(terms: Terms) -> Expression:
    return arc(terms.base, terms.models[0].values, terms.parameters["t"], _NEARLY_PARALLEL, terms.name)


SLERP = Method(_merged, "required", shared={"t": None}, most=1)
