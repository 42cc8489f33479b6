"""Reading the small tensors of a batch together, so that calls are paid for once and not for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import prod

from tensorsmith.dtype import DType
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import TensorsmithError, UnreachableError
from tensorsmith.sources.view import View


def _groups(tensors: Sequence[View]) -> dict[Hashable, list[int]]:
    """The numbers of the tensors that have each `batch_key`."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        groups[tensor.source.batch_key].append(number)
    return groups


def _read(tensors: Sequence[View], counts: list[int], sizes: list[int], out: memoryview) -> list[memoryview]:
    """Fill `out` a group at a time, and give each tensor's part of it."""
    contents = [out] * len(tensors)
    end = 0
    for numbers in _groups(tensors).values():
        group_start = end
        for number in numbers:
            start, end = end, end + sizes[number]
            contents[number] = out[start:end]
        sources = [tensors[number].source for number in numbers]
        starts = [tensors[number].layout.offset for number in numbers]
        sources[0].read_batch(sources, starts, [counts[number] for number in numbers], out[group_start:end])
    return contents


@contextmanager
def contents_of(tensors: Sequence[View]) -> Iterator[list[memoryview] | None]:
    """Lends the bytes of each tensor of a Batch. None on failure: reading one by one then shows which is at fault."""
    counts = [prod(tensor.layout.shape) for tensor in tensors]
    sizes = list(map(DType.nbytes, [tensor.source.dtype for tensor in tensors], counts))
    with Scratch(sum(sizes)) as buffer:
        try:
            contents = _read(tensors, counts, sizes, buffer)
        except UnreachableError:  # which is no tensor's fault, and has been tried often enough
            raise
        except TensorsmithError:
            contents = None
        yield contents
