"""Reordering the axes of tensors."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, BoundsError
from tensorsmith.models.model import Model
from tensorsmith.sources.view import after_step
from tensorsmith.transforms.parts import refuse_part
from tensorsmith.transforms.patterns import matcher, require_matches


def _permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    if tensor.source.problem:
        return tensor
    refuse_part(tensor, "permuting it")
    try:
        return after_step(tensor, f"permuted by {list(axes)}", tensor.transpose(axes))
    except (ArgumentError, BoundsError) as error:
        cause = str(error).replace("Cast it with astype() first", "Add --dequantize")
        raise ArgumentError(f"can't permute {tensor.name!r}, of shape {list(tensor.shape)}: {cause}") from None


def permuted(model: Model, *, permute: Sequence[tuple[str, Sequence[int]]]) -> Model:
    """Reorder the axes of the tensors that each glob matches, as `transpose` does."""
    for glob, axes in permute:
        require_matches(model, "--permute", [glob], model.where)
        matches = matcher(glob)
        model = model.restructured(
            [(name, _permuted(tensor, axes) if matches(name) else tensor) for name, tensor in model.items()]
        )
    return model
