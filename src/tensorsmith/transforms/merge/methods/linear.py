"""A weighted mean, as in model soups (Wortsman et al., 2022)."""

from tensorsmith.errors import ArgumentError
from tensorsmith.sources.expression import Expression, added
from tensorsmith.transforms.merge.methods.base import Method, Terms


def shares(terms: Terms) -> list[float]:
    """The models' weights, as fractions of their sum."""
    weights = [model.parameters["weight"] for model in terms.models]
    total = sum(weights)
    if abs(total) <= 1e-12 * max(map(abs, weights)):
        raise ArgumentError(f"the weights for {terms.name!r} add up to 0, so they can't be normalised: {weights}")
    return [weight / total for weight in weights]


def _merged(terms: Terms) -> Expression:
    weights = shares(terms) if terms.parameters["normalize"] else [model.parameters["weight"] for model in terms.models]
    pairs = list(zip(terms.models, weights, strict=True))
    read = [(model, weight) for model, weight in pairs if weight] or pairs[:1]
    return added(model.values * weight for model, weight in read)


LINEAR = Method(_merged, "none", {"weight": None}, {"normalize": True})
