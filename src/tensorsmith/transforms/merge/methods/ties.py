"""TIES (Yadav et al., 2023): keep each task vector's largest elements, and of those the ones with the winning sign."""

from math import prod

from tensorsmith.sources.expression import Expression
from tensorsmith.sources.masks import largest
from tensorsmith.transforms.merge.methods.base import Term, Terms
from tensorsmith.transforms.merge.methods.task_arithmetic import with_task_vectors


def _mask(delta: Expression, model: Term, terms: Terms) -> Expression:
    return largest(delta, int(model.parameters["density"] * prod(terms.shape)), terms.name)


TIES = with_task_vectors(_mask, votes=True, normalize=True)
