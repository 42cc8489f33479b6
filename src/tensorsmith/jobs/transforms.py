"""Functions from one checkpoint to another. None of them reads a tensor."""

from __future__ import annotations

from tensorsmith.core.cast import Overflow, as_overflow
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import deferred_cast
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError


def cast(checkpoint: Checkpoint, dtype: DTypeLike | None, overflow: Overflow) -> Checkpoint:
    """Cast the floating-point tensors."""
    overflow = as_overflow(overflow)
    if dtype is None:
        return checkpoint
    target = as_dtype(dtype)
    if not target.is_floating_point:
        raise ArgumentError(f"the dtype must be a floating-point one, not {target}: this casts, and doesn't quantise")
    return checkpoint.derive(
        (name, deferred_cast(tensor, target, overflow) if tensor.is_floating_point else tensor)
        for name, tensor in checkpoint.items()
    )
