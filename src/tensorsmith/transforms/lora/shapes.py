"""Whether an adapter's tensors have the shapes that a model's need."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor

_CONV1D = r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight"


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def of_product(up: Shape, down: Shape) -> Shape:
    """Empty if the two have no rank in common."""
    if min(len(up), len(down)) < 2 or 0 in down or squeezed(up[1:]) != squeezed(down[:1]):
        return ()
    return (up[0], *down[1:])


def fits(delta: Shape, weight: Shape) -> bool:
    """A convolution of one pixel is a matrix."""
    return bool(delta) and delta[:2] == weight[:2] and squeezed(delta[2:]) == squeezed(weight[2:])


def differ_in_rows_only(new: Shape, old: Shape) -> bool:
    return len(new) == len(old) and new[1:] == old[1:] and 0 not in new


def has_conv1d(tensors: Mapping[str, Tensor]) -> bool:
    """Whether its linear layers are GPT-2's, with weights of [in, out]. Other models use the same names."""
    attentions = (tensors[name] for name in tensors if name.endswith("attn.c_attn.weight"))
    return any(tensor.ndim == 2 and tensor.shape[1] == 3 * tensor.shape[0] for tensor in attentions)


def is_conv1d(name: str) -> bool:
    """In a model that has them."""
    return bool(re.fullmatch(_CONV1D, name))
