"""The ways in which llama.cpp stores a tensor unlike transformers. Each can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.view import View


class Relayout(NamedTuple):
    """Each function also takes the size of a head."""

    to_gguf: Callable[[View, int], View]
    from_gguf: Callable[[View, int], View]


def _unchanged(tensor: View, head_size: int) -> View:
    return tensor


def _transposed(tensor: View, head_size: int) -> View:
    """A bias stays as it is."""
    return tensor.T


def _with_rows_transposed(tensor: View, grid: tuple[int, int]) -> View:
    """Each head's rows are taken as a grid."""
    heads = deferred_reshape(tensor, (len(tensor) // (grid[0] * grid[1]), *grid, tensor.size // len(tensor)))
    return deferred_reshape(heads.transpose(0, 2, 1, 3), tensor.shape)


def _interleaved(tensor: View, head_size: int) -> View:
    return _with_rows_transposed(tensor, (2, head_size // 2))


def _in_halves(tensor: View, head_size: int) -> View:
    return _with_rows_transposed(tensor, (head_size // 2, 2))


def _plus_one(tensor: View, head_size: int) -> View:
    return evaluated(term(tensor) + 1)


def _minus_one(tensor: View, head_size: int) -> View:
    return evaluated(term(tensor) - 1)


SAME = Relayout(_unchanged, _unchanged)
# transformers' Conv1D is [inputs, outputs].
TRANSPOSED = Relayout(_transposed, _transposed)
# Rope turns pairs of a head's features. In transformers a pair is half a head apart, and in llama.cpp's Llama adjacent.
INTERLEAVED = Relayout(_interleaved, _in_halves)
# Gemma's norms multiply by 1 + weight.
PLUS_ONE = Relayout(_plus_one, _minus_one)
