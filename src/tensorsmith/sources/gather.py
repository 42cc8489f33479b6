"""Reading a strided view from a source that can only give runs.

The runs that hold the view are read into a staging buffer, and one strided copy reorders them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import KIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch

# As Source.read_runs.
ReadRuns: TypeAlias = Callable[[Sequence[int], Sequence[int], memoryview], None]

_STAGING_BYTES = 512 * KIB
_GAP_BYTES = 4 * KIB  # reading through a shorter gap is cheaper than another system call
_BYTES_PER_RUN = 128  # what a run's place in our lists costs


class _Runs(NamedTuple):
    length: int
    axes: list[tuple[int, int]]  # (count, step) of the grid of run starts, finest first
    staged: Layout  # of the view, once the runs lie end to end

    @property
    def number(self) -> int:
        return prod(count for count, _ in self.axes)

    def starts(self, first: int) -> list[int]:
        starts = [first]
        for count, step in reversed(self.axes):
            starts = [start for base in starts for start in range(base, base + count * step, step)]
        return starts


def _find_runs(view: Layout, gap: int) -> _Runs:
    length, axes = 1, list[tuple[int, int]]()
    staged_strides, staged_offset, staged_size = list(view.strides), 0, 1
    for axis in sorted(range(len(view.shape)), key=lambda axis: abs(view.strides[axis])):
        count, step = view.shape[axis], abs(view.strides[axis])
        if not axes and step <= length + gap:
            staged_size = length = length + (count - 1) * step
        elif count > 1:
            axes.append((count, step))
            step, staged_size = staged_size, staged_size * count
        staged_strides[axis] = step if view.strides[axis] >= 0 else -step
        staged_offset += (count - 1) * step if view.strides[axis] < 0 else 0
    return _Runs(length, axes, Layout(view.shape, tuple(staged_strides), staged_offset))


def gather_in_runs(read_runs: ReadRuns, dtype: DType, layout: Layout, out: memoryview) -> None:
    if layout.is_contiguous:
        read_runs((layout.offset,), (layout.size,), out)
        return
    blocks = layout.in_blocks(dtype.block_size)
    assert blocks is not None, "a tensor's view never splits a block"
    _gather_blocks(read_runs, dtype, blocks, out, Layout.row_major(blocks.shape))


def _gather_blocks(read_runs: ReadRuns, dtype: DType, view: Layout, out: memoryview, target: Layout) -> None:
    block_size, block_bytes = dtype.block_size, dtype.block_bytes
    runs = _find_runs(view, _GAP_BYTES // block_bytes)
    parts = -(-runs.number * max(runs.length * block_bytes, _BYTES_PER_RUN) // _STAGING_BYTES)
    if parts > 1:
        axis = max(range(len(view.shape)), key=lambda axis: abs(view.strides[axis]) * (view.shape[axis] > 1))
        step = max(1, view.shape[axis] // parts)
        for start in range(0, view.shape[axis], step):
            length = min(step, view.shape[axis] - start)
            _gather_blocks(read_runs, dtype, view.narrow(axis, start, length), out, target.narrow(axis, start, length))
        return
    starts = runs.starts(view.span.start)
    if block_size > 1:
        starts = [start * block_size for start in starts]
    with Scratch(len(starts) * runs.length * block_bytes) as staging:
        read_runs(starts, [runs.length * block_size] * len(starts), staging)
        kernels.copy(staging, runs.staged, out, target, block_bytes)
