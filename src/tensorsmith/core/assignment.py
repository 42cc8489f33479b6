"""Writing values into a tensor's memory."""

from __future__ import annotations

from tensorsmith.errors import ArgumentError
from tensorsmith.exchange.export import is_readonly
from tensorsmith.exchange.intake import deferred_array
from tensorsmith.sources.deferred import deferred_cast, widened
from tensorsmith.sources.memory import Buffer
from tensorsmith.sources.view import View, label
from tensorsmith.streaming.reading import materialized


def _addresses(tensor: View, buffer: Buffer) -> range:
    base, span = buffer.engine.address(buffer.block), tensor.layout.span
    return range(base + tensor.dtype.nbytes(span.start), base + tensor.dtype.nbytes(span.stop))


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def write(target: View, value: object) -> None:
    """Cast and broadcast `value` into `target`. If the cast fails, nothing has been written."""
    buffer, dtype = target.memory, target.dtype
    if buffer is None or is_readonly(target):
        raise ArgumentError(f"{label(target)} is read-only. Write to a copy() of it.")
    _, source = deferred_array(value, None if dtype.block_size > 1 else dtype, preferred=buffer.engine)
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = source[0]
    if dtype.block_size > 1:  # blocks form only once the values have their places
        source = deferred_cast(widened(source).broadcast_to(target.shape), dtype)
    source.broadcast_to(target.shape)  # fails before anything is read
    held = source.memory
    # By address, since two buffers may be views of one foreign array.
    if (
        held is None
        or held.engine is not buffer.engine
        or _overlap(_addresses(source, held), _addresses(target, buffer))
    ):
        source = materialized(source, buffer.engine)
    assert source.memory is not None
    layout, target_layout = source.broadcast_to(target.shape).layout, target.layout
    if dtype.block_size > 1:
        target_layout = target.layout.in_blocks(dtype.block_size) or target_layout
        layout = layout.row_major(target_layout.shape)
    buffer.engine.copy(source.memory.block, layout, buffer.block, target_layout, dtype.block_bytes)
