"""Files as bytes in memory, as DJL passes an NDList between processes."""

from __future__ import annotations

import warnings

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.commands.convert import model_of
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import FilePlan, Input
from tensorsmith.models import checkpoints
from tensorsmith.models.model import Model
from tensorsmith.output.conversion import refuse_flat_format
from tensorsmith.output.writing import fill
from tensorsmith.storage.base import InMemory
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms import nesting
from tensorsmith.transforms.checks import refuse_broken, writable


def encode(tensors: object, format: str, *, keep_nesting: bool = False) -> bytes:
    """The bytes that `save` would write in a format such as "ndlist" or "safetensors"."""
    writer, model = formats.writer_named(format), model_of(tensors, keep_nesting)
    if keep_nesting:
        refuse_flat_format(writer.name)
    plan = _nested_plan(model) if keep_nesting else writer.plan(writable(model))
    content = memoryview(bytearray(plan.size))

    def write_at(offset: int, data: bytes | memoryview) -> None:
        content[offset : offset + len(data)] = data

    fill(plan, write_at, Executor())
    return bytes(content)


def _nested_plan(model: Model) -> FilePlan:
    from tensorsmith.formats.pytorch import write_nested

    model = writable(nesting.with_tree(model, keep_nesting=True, dtype=None))
    model = nesting.simplified(nesting.placed(model, keep_nesting=True), keep_nesting=True)
    for warning in model.warnings:
        warnings.warn(warning, stacklevel=3)
    return write_nested.plan(model)


def decode(data: bytes | bytearray | memoryview) -> Checkpoint:
    """Open bytes as `open` would a file that held them. They can't refer to other files."""
    checkpoint = checkpoints.read(Input.of(InMemory("<bytes>", bytes(data)), Scope()))
    refuse_broken(checkpoint)
    return checkpoint
