"""Checking output before it is published."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import StorageError
from tensorsmith.formats.base import FilePlan, Input, stored_tensor
from tensorsmith.models import checkpoints
from tensorsmith.output.plan import Plan
from tensorsmith.publishing.base import Draft
from tensorsmith.sources.view import View
from tensorsmith.storage import system
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan

# Each is a tensor that was to be written, and what was found in its place.
_Pairs: TypeAlias = Iterable[tuple[View, View | None]]


def _require_same_bytes(pairs: _Pairs, where: object, executor: Executor) -> None:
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


def _by_offset(source: Input, file: FilePlan) -> _Pairs:
    """Where no reader gives the payloads by their names, the plan must say where they are."""
    return ((each, stored_tensor(source.storage, at, each.dtype, each.shape)) for at, each in file.payloads)


def _by_name(source: Input, expected: Mapping[str, Tensor]) -> _Pairs:
    found = checkpoints.read(source)
    if len(found) == len(expected) == 1:  # perhaps without its name
        return zip(expected.values(), found.values(), strict=True)
    return ((tensor, found.get(name)) for name, tensor in expected.items())


def read_back(plan: Plan, draft: Draft, format: formats.Format, executor: Executor) -> None:
    """Open the draft as any reader would, from the disk and not its cache, and compare every byte."""
    on_disk = [path for path in map(draft.path, plan.files) if isinstance(path, Path)]
    with system.explaining("write in", plan.publication.folder):
        system.sync_files(on_disk, drop_cache=True)
    for name, part in plan.parts.items():
        with Scope() as scope:
            source, file = Input(draft.path(name), scope), plan.files[name]
            if plan.is_nested:
                checkpoints.read(source)  # which checks the zip and its pickle
            has_names = format.reader is not None and not plan.is_nested
            pairs = _by_name(source, part) if has_names else _by_offset(source, file)
            _require_same_bytes(pairs, plan.publication.folder / name, executor)
