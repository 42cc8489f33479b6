"""Model Stock (Jang et al., 2024): towards the mean of the models, as far as their task vectors agree."""

from collections.abc import Sequence
from itertools import combinations

from tensorsmith.sources.expression import Expression, added
from tensorsmith.sources.totals import Formula, from_sums, scaled_by_row
from tensorsmith.transforms.merge.methods.base import Method, Terms
from tensorsmith.transforms.merge.methods.slerp import cosine


def _ratio(sums: Sequence[float], count: int) -> list[float]:
    """t / N. `sums` are the N squared lengths, and then the products of all pairs."""
    pairs = zip(sums[count:], combinations(sums[:count], 2), strict=True)
    cosines = [cosine(product, *squares) for product, squares in pairs]
    mean = sum(cosines) / len(cosines)
    divisor = 1 + (count - 1) * mean  # 0 only if the task vectors cancel
    return [mean / divisor if divisor > 1e-6 else 0]


def _merged(terms: Terms) -> Expression:
    deltas = terms.deltas
    formula = Formula(_ratio, (len(deltas),))
    products = [delta * delta for delta in deltas] + [one * other for one, other in combinations(deltas, 2)]
    if terms.parameters["filter_wise"] and terms.shape:
        return terms.base + scaled_by_row(added(deltas), formula, products, terms.name)
    return terms.base + added(deltas) * from_sums(formula, products, terms.name)[0]


MODEL_STOCK = Method(_merged, "required", shared={"filter_wise": False}, least=2)
