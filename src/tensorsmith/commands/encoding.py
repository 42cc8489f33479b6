"""Files as bytes in memory, as DJL passes an NDList between processes."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import Input
from tensorsmith.jobs.opening import as_model
from tensorsmith.models import checkpoints
from tensorsmith.output.writing import fill
from tensorsmith.storage.base import InMemory
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms.checks import refuse_broken, writable


def encode(tensors: Mapping[str, object], format: str) -> bytes:
    """The bytes that `save` would write in a format such as "ndlist" or "safetensors"."""
    checkpoint = writable(as_model(tensors))
    plan = formats.writer_named(format).plan(checkpoint)
    content = memoryview(bytearray(plan.size))

    def write_at(offset: int, data: bytes | memoryview) -> None:
        content[offset : offset + len(data)] = data

    fill(plan, write_at, Executor())
    return bytes(content)


def decode(data: bytes | bytearray | memoryview) -> Checkpoint:
    """Open bytes as `open` would a file that held them. They can't refer to other files."""
    checkpoint = checkpoints.read(Input.of(InMemory("<bytes>", bytes(data)), Scope()))
    refuse_broken(checkpoint)
    return checkpoint
