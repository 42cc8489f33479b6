"""Checking output before it is published."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import StorageError
from tensorsmith.formats.base import Input, stored_tensor
from tensorsmith.jobs.opening import read_unchecked
from tensorsmith.output.plan import Plan
from tensorsmith.publishing.base import Draft
from tensorsmith.sources.view import View
from tensorsmith.storage import system
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of


def _require_same_bytes(pairs: Iterable[tuple[View, View | None]], where: object, executor: Executor) -> None:
    """Each pair is a tensor that was to be written, and what was found in its place."""

    def refuse(tensor: View) -> StorageError:
        return StorageError(f"{where}: {tensor.name!r} didn't read back as it was written, so nothing was published")

    items = []
    for planned, found in pairs:
        if found is None or (found.dtype, found.size) != (planned.dtype, planned.size):
            raise refuse(planned)
        items.append((planned, found))

    def compare(number: int, start: int, stop: int) -> None:
        planned, found = items[number]
        with chunk_of(planned, start, stop) as expected, chunk_of(found, start, stop) as actual:
            if not kernels.same_bytes(expected, actual):
                raise refuse(planned)

    executor.run(items, compare)


def read_back(plan: Plan, draft: Draft, checkpoint: Checkpoint, format: formats.Format, executor: Executor) -> None:
    """Open the draft as any reader would, from the disk and not its cache, and compare every byte."""
    paths = [draft.path(name) for name in plan.files]
    with system.explaining("write in", plan.publication.folder):
        for path in paths:
            if isinstance(path, Path):
                system.sync(path, drop_cache=True)
    with Scope() as scope:
        found: Mapping[str, Tensor]
        if format.reader is None:  # so the plan must say where they are
            storage, file = Input(paths[-1], scope).storage, next(reversed(plan.files.values()))
            found = {str(each.name): stored_tensor(storage, at, each.dtype, each.shape) for at, each in file.payloads}
        elif len(found := read_unchecked(paths[-1], scope)) == len(checkpoint) == 1:  # perhaps without its name
            found = dict(zip(checkpoint, found.values(), strict=True))
        pairs = ((tensor, found.get(name)) for name, tensor in checkpoint.items())
        _require_same_bytes(pairs, plan.publication.folder / paths[-1].name, executor)
