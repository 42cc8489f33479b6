"""Cutting parameters out of the flat buffers that ZeRO splits among ranks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.sharded.cover import assembled, broken
from tensorsmith.sources.deferred import deferred_reshape
from tensorsmith.sources.mosaic import Piece

Part: TypeAlias = Tensor | str  # one rank's share of a buffer, or why it isn't there


def _join(shape: Shape, cuts: Sequence[tuple[Part, int, int]]) -> Tensor:
    """From (part, start, length) of each stretch, in order."""
    dtype = next((part.dtype for part, _, _ in cuts if isinstance(part, Tensor)), DTYPES["float32"])
    pieces, at = [], 0
    for part, start, length in cuts:
        if length > 0:
            if isinstance(part, str):
                return broken(dtype, shape, part)
            pieces.append(Piece((at,), Tensor(part.source, part.layout.narrow(0, start, length))))
            at += length
    return deferred_reshape(assembled(dtype, (prod(shape),), pieces), shape)


def _flattened(parts: Sequence[Part]) -> list[Part]:
    return [part if isinstance(part, str) else deferred_reshape(part, (part.size,)) for part in parts]


def _mismatch(held: int, needed: int) -> ArgumentError:
    return ArgumentError(
        f"a flat buffer has {held:,} elements where its parameters need {needed:,}. "
        f"The folder may mix the files of different saves."
    )


def _lengths(parts: Sequence[Part], total: int) -> list[int] | None:
    """A missing rank's length follows from the even split, if the others bear that split out."""
    known = [part.size for part in parts if isinstance(part, Tensor)]
    if len(known) == len(parts):
        if not total <= sum(known) < total + 2 * len(parts):
            raise _mismatch(sum(known), total)
        return known
    share = 2 * -(-total // (2 * len(parts)))  # ZeRO pads the buffer to a multiple of twice the ranks
    lengths = [max(0, min(share, total - rank * share)) for rank in range(len(parts))]
    fits = all(isinstance(part, str) or part.size in (share, n) for part, n in zip(parts, lengths, strict=True))
    return lengths if fits else None


def end_to_end(shapes: Mapping[str, Shape], gaps: Sequence[int], parts: Sequence[Part]) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2: the parameters lie one after another in the joined parts."""
    parts = _flattened(parts)
    spans = [prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True)]
    lengths = _lengths(parts, sum(spans))
    if lengths is None:
        absent = next(part for part in parts if isinstance(part, str))
        yield from ((name, broken(DTYPES["float32"], shape, absent)) for name, shape in shapes.items())
        return
    edges = list(accumulate(lengths, initial=0))
    for (name, shape), start in zip(shapes.items(), accumulate(spans, initial=0), strict=False):
        stop, cuts = start + prod(shape), []
        for rank in range(bisect_right(edges, start) - 1, min(bisect_right(edges, stop), len(parts))):
            low, high = max(start, edges[rank]), min(stop, edges[rank + 1])
            cuts.append((parts[rank], low - edges[rank], high - low))
        yield name, _join(shape, cuts)


def side_by_side(shapes: Mapping[str, Shape], parts: Sequence[Part]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3: each parameter is split on its own, and has the same place in every part."""
    parts = _flattened(parts)
    shares = [-(-prod(shape) // len(parts)) for shape in shapes.values()]
    for part in parts:
        if isinstance(part, Tensor) and part.size != sum(shares):
            raise _mismatch(part.size, sum(shares))
    for (name, shape), share, start in zip(shapes.items(), shares, accumulate(shares, initial=0), strict=False):
        size = prod(shape)
        yield name, _join(shape, [(part, start, min(share, size - rank * share)) for rank, part in enumerate(parts)])
