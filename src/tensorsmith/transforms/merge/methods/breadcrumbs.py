"""Model Breadcrumbs (Davari and Belilovsky, 2024): keep each task vector's large elements, but not its very largest."""

from math import prod

from tensorsmith.sources.expression import Expression
from tensorsmith.sources.masks import largest
from tensorsmith.transforms.merge.methods.base import Term, Terms
from tensorsmith.transforms.merge.methods.task_arithmetic import with_task_vectors


def _mask(delta: Expression, model: Term, terms: Terms) -> Expression:
    size = prod(terms.shape)
    kept = int(model.parameters["density"] * size)
    outliers = min(int(model.parameters["gamma"] * size), size - kept)
    return largest(delta, outliers + kept, terms.name) - largest(delta, outliers, terms.name)


BREADCRUMBS = with_task_vectors(_mask, gamma=0.01)
BREADCRUMBS_TIES = with_task_vectors(_mask, votes=True, gamma=0.01)
