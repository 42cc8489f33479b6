"""DARE (Yu et al., 2024): drop elements of each task vector at random, and rescale the rest."""

from tensorsmith.sources.expression import Expression
from tensorsmith.sources.masks import at_random
from tensorsmith.transforms.merge.methods.base import Term, Terms
from tensorsmith.transforms.merge.methods.task_arithmetic import with_task_vectors


def _mask(delta: Expression, model: Term, terms: Terms) -> Expression:
    return at_random(terms.shape, model.parameters["density"], model.random_key)


DARE_LINEAR = with_task_vectors(_mask, rescale=True)
DARE_TIES = with_task_vectors(_mask, votes=True, rescale=True)
