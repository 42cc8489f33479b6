"""Task arithmetic (Ilharco et al., 2023): the base, plus a weighted sum of each model's difference from it.

The methods that build on it thin those task vectors first, and may vote on each element's sign.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tensorsmith.sources.expression import Expression, added, term, where
from tensorsmith.sources.totals import Formula, from_sums
from tensorsmith.transforms.merge.methods.base import Defaults, Method, Term, Terms

# Gives the mask of a task vector, for a density below 1.
Thinning: TypeAlias = Callable[[Expression, Term, Terms], Expression]


def _quotient(sums: Sequence[float]) -> list[float]:
    before, after = sums
    return [before / after if after else 1]


def _thinned(delta: Expression, model: Term, terms: Terms, mask_of: Thinning | None) -> Expression:
    if mask_of is None or model.parameters["density"] == 1:
        return delta
    kept = delta * mask_of(delta, model, terms)
    if terms.parameters["rescale"]:  # to the L1 norm that it had
        return kept * from_sums(Formula(_quotient), [abs(delta), abs(kept)], terms.name)[0]
    return kept


def _merged(terms: Terms, *, mask_of: Thinning | None, votes: bool) -> Expression:
    weights = [model.parameters["weight"] for model in terms.models]
    thinned = [_thinned(delta, model, terms, mask_of) for delta, model in zip(terms.deltas, terms.models, strict=True)]
    weighted = [delta * weight for delta, weight in zip(thinned, weights, strict=True)]
    total, divisor = added(weighted), term(sum(weights) or 1)
    if votes:
        sign = where(total < 0, -1, 1)
        agreeing = [term(0) < each * sign for each in weighted]
        total = added(each * agrees for each, agrees in zip(weighted, agreeing, strict=True))
        kept_weight = added(agrees * weight for agrees, weight in zip(agreeing, weights, strict=True))
        divisor = where(kept_weight, kept_weight, 1)
    total = total / divisor if terms.parameters["normalize"] else total
    return terms.base + total * terms.parameters["lambda"]


def with_task_vectors(
    mask_of: Thinning | None = None,
    *,
    votes: bool = False,
    normalize: bool = False,
    rescale: bool = False,
    **of_each_model: float,
) -> Method:
    """The keywords after `votes` are defaults."""
    own: Defaults = {"weight": None} | ({"density": 1, **of_each_model} if mask_of else {})
    shared = {"normalize": normalize, "lambda": 1.0} | ({"rescale": rescale} if mask_of else {})
    return Method(partial(_merged, mask_of=mask_of, votes=votes), "required", own, shared)


TASK_ARITHMETIC = with_task_vectors()
