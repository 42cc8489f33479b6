"""One model's tensors as they are, for stacking or dropping layers."""

from tensorsmith.sources.expression import Expression
from tensorsmith.transforms.merge.methods.base import Method, Terms


def _merged(terms: Terms) -> Expression:
    (model,) = terms.models
    scale = model.parameters["scale"]
    return model.values if scale == 1 else model.values * scale


PASSTHROUGH = Method(_merged, "none", {"scale": 1}, most=1)
