"""From a checkpoint and a destination to published files: plan everything, then stream the tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from tensorsmith import formats
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.executor import Executor
from tensorsmith.core.scope import Scope
from tensorsmith.core.tensor import chunk_of
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan, Input
from tensorsmith.formats.folder import ConfigChanges, plan_folder
from tensorsmith.jobs.integrity import require_same_bytes
from tensorsmith.jobs.opening import PathLike, as_path, read_unchecked
from tensorsmith.storage import system
from tensorsmith.storage.publish import Publication
from tensorsmith.units import parse_size

_DEFAULT_SHARD_BYTES = 5 * 10**9
_FILES_AT_ONCE = 16


class Destination(NamedTuple):
    path: Path
    format: formats.Format
    max_shard_size: int | None  # None for a single file

    @classmethod
    def parse(cls, given: PathLike, format_name: str | None, max_shard_size: int | str | None) -> Destination:
        path = as_path(given)
        if not os.fspath(given):
            raise ArgumentError("the destination is empty. Give a file name, or a folder with a final '/'.")
        is_folder = os.fspath(given).endswith(("/", os.sep)) or os.path.isdir(path)
        by_extension = formats.find_writer(name=None, extension=path.suffix)
        if not is_folder and (max_shard_size is None or by_extension):
            if max_shard_size is not None:
                raise ArgumentError(f"shards go in a folder, but {path} is one file. End the destination with '/'.")
            if format := formats.find_writer(name=format_name, extension=path.suffix):
                return cls(path, format, None)
            raise ArgumentError(
                f"can't tell from its name which format {path} should have. Use --format, or an extension of "
                f"{formats.writer_choices()}, or end it with '/' for a model folder."
            )
        format = formats.find_writer(name=format_name or "safetensors", extension="")
        if format is None or format.name != "safetensors":
            raise ArgumentError(f"a model folder is written as safetensors, not as {format_name}")
        shard_size = _DEFAULT_SHARD_BYTES if max_shard_size is None else parse_size(max_shard_size)
        if shard_size < 1:
            raise ArgumentError(f"the largest shard size must be positive, not {max_shard_size!r}")
        return cls(path, format, shard_size)


class Plan(NamedTuple):
    files: dict[str, FilePlan]
    publication: Publication
    notes: list[str]

    @property
    def nbytes(self) -> int:
        """What passes through the executor."""
        return sum(tensor.nbytes for file in self.files.values() for _, tensor in file.payloads)


def plan_output(
    checkpoint: Checkpoint,
    destination: Destination,
    scope: Scope,
    config: ConfigChanges,
    *,
    force: bool,
) -> Plan:
    """Make every check that needs no tensor's values. Files to be copied are opened in `scope`."""
    if destination.max_shard_size is None:
        folder, obsolete, notes = destination.path.parent, list[str](), list[str]()
        files = {destination.path.name: formats.planner(destination.format)(checkpoint)}
    else:
        folder = destination.path
        files, obsolete, notes = plan_folder(checkpoint, Input(folder, scope), destination.max_shard_size, config)
    sizes = {name: file.size for name, file in files.items()}
    return Plan(files, Publication(folder, sizes, force=force, obsolete=obsolete), notes)


def _batches(names: list[str]) -> Iterator[list[str]]:
    return (names[start : start + _FILES_AT_ONCE] for start in range(0, len(names), _FILES_AT_ONCE))


def write_files(plan: Plan, executor: Executor) -> None:
    """Call this while the plan's publication is drafting."""
    for names in _batches(list(plan.files)):
        _write_together(plan, names, executor)


def _write_together(plan: Plan, names: list[str], executor: Executor) -> None:
    with ExitStack() as stack:
        payloads = []
        for name in names:
            output = stack.enter_context(closing(plan.publication.create(name)))
            for offset, data in plan.files[name].literals:
                output.write_at(offset, data)
            payloads += [(output, offset, tensor) for offset, tensor in plan.files[name].payloads]

        def write(number: int, start: int, stop: int) -> None:
            output, offset, tensor = payloads[number]
            with chunk_of(tensor, start, stop) as chunk:
                output.write_at(offset + tensor.dtype.nbytes(start), chunk)

        executor.run([(tensor,) for _, _, tensor in payloads], write)


def read_back(plan: Plan, checkpoint: Checkpoint, executor: Executor) -> None:
    """Open the draft as any reader would, from the disk and not its cache, and compare every byte."""
    paths = [plan.publication.draft_path(name) for name in plan.files]
    with system.explaining("write in", plan.publication.folder):
        for path in paths:
            system.sync(path, drop_cache=True)
    with Scope() as scope:
        found = read_unchecked(paths[-1], scope)
        pairs = ((tensor, found.get(name)) for name, tensor in checkpoint.items())
        require_same_bytes(pairs, plan.publication.folder / paths[-1].name, executor)


class Document:
    """A small output such as a report. Making one checks its place, so that a long job doesn't fail at its end."""

    def __init__(self, path: PathLike, *, force: bool) -> None:
        self.path, self._force = as_path(path), force
        self._publication(0)

    def _publication(self, size: int) -> Publication:
        return Publication(self.path.parent, {self.path.name: size}, force=self._force)

    def publish(self, content: bytes) -> None:
        publication = self._publication(len(content))
        with publication.drafting(), closing(publication.create(self.path.name)) as output:
            output.write_at(0, content)
