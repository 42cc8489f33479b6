"""Checking output before it is published."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import StorageError
from tensorsmith.formats.base import Input, stored_tensor
from tensorsmith.models import checkpoints
from tensorsmith.output.plan import Plan
from tensorsmith.publishing.base import Draft
from tensorsmith.sources.view import View
from tensorsmith.storage import system
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan


def _require_same_bytes(pairs: Iterable[tuple[View, View | None]], where: object, executor: Executor) -> None:
    """Each pair is a tensor that was to be written, and what was found in its place."""

    def refuse(tensor: View) -> StorageError:
        return StorageError(f"{where}: {tensor.name!r} didn't read back as it was written, so nothing was published")

    items = []
    for planned, found in pairs:
        if found is None or (found.dtype, found.size) != (planned.dtype, planned.size):
            raise refuse(planned)
        items.append((planned, found))

    def compare(number: int, _: int, chunks: Sequence[memoryview]) -> None:
        if not kernels.same_bytes(*chunks):
            raise refuse(items[number][0])

    scan(items, compare, None, executor)


def _found(draft: Draft, name: str, plan: Plan, format: formats.Format, scope: Scope) -> Mapping[str, Tensor]:
    source, expected = Input(draft.path(name), scope), plan.parts[name]
    if format.reader is None:  # so the plan must say where they are
        payloads = plan.files[name].payloads
        return {str(each.name): stored_tensor(source.storage, at, each.dtype, each.shape) for at, each in payloads}
    found = checkpoints.read(source)
    if len(found) == len(expected) == 1:  # perhaps without its name
        return dict(zip(expected, found.values(), strict=True))
    return found


def read_back(plan: Plan, draft: Draft, format: formats.Format, executor: Executor) -> None:
    """Open the draft as any reader would, from the disk and not its cache, and compare every byte."""
    with system.explaining("write in", plan.publication.folder):
        for path in map(draft.path, plan.files):
            if isinstance(path, Path):
                system.sync(path, drop_cache=True)
    for name, part in plan.parts.items():
        with Scope() as scope:
            found = _found(draft, name, plan, format, scope)
            pairs = ((tensor, found.get(key)) for key, tensor in part.items())
            _require_same_bytes(pairs, plan.publication.folder / name, executor)
