"""Dividing a checkpoint's data into storages as torch has them, so that views which overlap go on sharing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.sources.stored import Stored
from tensorsmith.sources.view import tie_key


class Storages(NamedTuple):
    contents: list[Tensor]  # each to be read in row-major order
    views: dict[str, tuple[int, Layout]]  # by a tensor's name: the number of its storage, and its place there


def storages_of(checkpoint: Checkpoint) -> Storages:
    """In the order of their first tensors. Tied tensors have one storage, and a permuted one keeps its strides."""
    spans = _shared_spans(checkpoint)
    numbers: dict[Hashable, int] = {}
    storages = Storages([], {})
    for name, tensor in checkpoint.items():
        content, layout = tensor, Layout.row_major(tensor.shape)
        if span := spans.get(tie_key(tensor)):
            content = Tensor(tensor.source, Layout.row_major((len(span),), span.start), name)
            layout = tensor.layout._replace(offset=tensor.layout.offset - span.start)
        number = numbers.setdefault(tie_key(content), len(numbers))
        if number == len(storages.contents):
            storages.contents.append(content)
        storages.views[name] = number, layout
    return storages


def _shared_spans(checkpoint: Checkpoint) -> dict[Hashable, range]:
    """By `tie_key`. A span is taken whole only if that reads no more than its views would, one by one."""
    layouts: defaultdict[Hashable, set[Layout]] = defaultdict(set)
    for tensor in checkpoint.values():
        is_ordinary = tensor.size and tensor.dtype.block_size == 1 and min(tensor.strides, default=0) >= 0
        if is_ordinary and type(tensor.source) is Stored:
            layouts[tensor.source.identity].add(tensor.layout)
    spans: dict[Hashable, range] = {}
    for identity, views in layouts.items():
        for span, group in _overlapping(views):
            if len(span) <= sum(layout.size for layout in group):
                spans.update(((identity, layout), span) for layout in group)
    return spans


def _overlapping(layouts: set[Layout]) -> Iterator[tuple[range, list[Layout]]]:
    first, *others = sorted(layouts, key=lambda layout: layout.offset)
    span, group = first.span, [first]
    for layout in others:
        if layout.offset >= span.stop:
            yield span, group
            span, group = layout.span, []
        span = range(span.start, max(span.stop, layout.span.stop))
        group.append(layout)
    yield span, group
