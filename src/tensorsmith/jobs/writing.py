"""From a checkpoint and a destination to published files: plan everything, then stream the tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng

from tensorsmith import formats
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.executor import Executor
from tensorsmith.core.reading import chunk_of
from tensorsmith.core.scope import Scope
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import FilePlan, Input, stored_tensor
from tensorsmith.formats.folder import ConfigChanges, plan_folder
from tensorsmith.jobs.integrity import checking_sums, require_same_bytes, shared_among, users_of
from tensorsmith.jobs.opening import read_unchecked, refuse_unreadable
from tensorsmith.storage import system
from tensorsmith.storage.places import PathLike, Place, as_place
from tensorsmith.storage.publish import Draft, Publication, WriteAt, publication
from tensorsmith.units import parse_size

_DEFAULT_SHARD_BYTES = 5 * 10**9


class Destination(NamedTuple):
    path: Place
    format: formats.Format
    max_shard_size: int | None  # None for a single file
    big_endian: bool = False

    @classmethod
    def parse(
        cls, given: PathLike, format_name: str | None, max_shard_size: int | str | None, byte_order: str
    ) -> Destination:
        path, big_endian = as_place(given), byte_order == "big"
        if given == "":
            raise ArgumentError("the destination is empty. Give a file name, or a folder with a final '/'.")
        if byte_order not in ("little", "big"):
            raise ArgumentError(f"the byte order is 'little' or 'big', not {byte_order!r}")
        format = None if format_name is None else formats.writer_named(format_name)
        if not (str(given).endswith(("/", os.sep)) or Input(path, Scope()).is_folder):
            if max_shard_size is None:
                if format := format or formats.writer_for_extension(path.suffix):
                    return cls(path, format, None, big_endian)
                slash = (
                    "End it" if isinstance(given, str) else "Give it as text, since a Path drops a slash, and end it"
                )
                raise ArgumentError(
                    f"the name {path} shows no format that can be written. {slash} with '/' for a model folder, "
                    f"or use --format or an extension: {formats.writer_choices()}."
                )
            if formats.writer_for_extension(path.suffix):
                raise ArgumentError(f"shards go in a folder, but {path} is one file. End the destination with '/'.")
        format = format or formats.writer_named("safetensors")
        if "shards" not in format.abilities or big_endian:
            raise ArgumentError("a model folder is written as little-endian safetensors only")
        shard_size = _DEFAULT_SHARD_BYTES if max_shard_size is None else parse_size(max_shard_size)
        if shard_size < 1:
            raise ArgumentError(f"the largest shard size must be positive, not {max_shard_size!r}")
        return cls(path, format, shard_size)


class Plan(NamedTuple):
    files: dict[str, FilePlan]
    publication: Publication
    notes: list[str]


def refuse_unwritable(checkpoint: Checkpoint) -> None:
    refuse_unreadable(checkpoint)
    for tag, kind, flag in (("sparse", "sparse", "--densify"), ("quantized", "quantised", "--dequantize")):
        if names := [name for name, tensor in checkpoint.items() if tensor.source.tag == tag]:
            raise ArgumentError(
                f"{checkpoint.where}the output can't hold {kind} tensors as they are: {some_of(names)}. "
                f"Use {flag} to write their plain values, or --exclude."
            )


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
        file = destination.format.plan(checkpoint, big_endian=destination.big_endian)
        folder, files = destination.path.parent, {destination.path.name: file}
        family, notes = None, list(file.notes)
    else:
        folder = destination.path
        files, family, notes = plan_folder(checkpoint, Input(folder, scope), destination.max_shard_size, config)
    sizes = {name: file.size for name, file in files.items()}
    if not isinstance(folder, Path) and "in order" not in destination.format.abilities:
        raise ArgumentError(f"only safetensors is written to an object store, not {destination.format.name}")
    return Plan(files, publication(folder, sizes, force=force, family=family), notes)


def _named(file: FilePlan) -> Iterator[tuple[str, Tensor]]:
    return ((str(tensor.name), tensor) for _, tensor in file.payloads)


def checking_across_files(plan: Plan, threads: int, *, is_read_here: bool) -> AbstractContextManager[None]:
    """For the storages that no one file reads enough of. What another run or machine read must be read again."""
    return checking_sums(shared_among(list(map(_named, plan.files.values()))), threads, even_unread=not is_read_here)


def write_file(draft: Draft, name: str, file: FilePlan, executor: Executor) -> None:
    """The file joins the draft only if the checksums of what was read are right."""
    with draft.create(name, file.size) as write_at, checking_sums(users_of(_named(file)), executor.threads):
        (_fill_in_order if draft.is_sequential else fill)(file, write_at, executor)


def fill(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """Carry out a plan, through a function that writes at any offset from any thread."""

    def write(number: int, start: int, stop: int) -> tuple[int, int]:
        offset, tensor = file.payloads[number]
        with chunk_of(tensor, start, stop) as chunk:
            write_at(offset + tensor.dtype.nbytes(start), chunk)
            return zlib_ng.crc32(chunk) if file.seal else 0, len(chunk)

    def join(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
        return zlib_ng.crc32_combine(first[0], *second), first[1] + second[1]

    sums = executor.run([(tensor,) for _, tensor in file.payloads], write, join if file.seal else None)
    for offset, data in (*file.literals, *(file.seal([each[0] if each else 0 for each in sums]) if file.seal else ())):
        write_at(offset, data)


def _fill_in_order(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """For a plan whose literals all come before its payloads."""
    for offset, data in file.literals:
        write_at(offset, data)
    for offset, tensor in sorted(file.payloads, key=lambda payload: (payload[0], payload[1].size)):
        fill(FilePlan(file.size, [], [(offset, tensor)]), write_at, Executor(threads=1))
        executor.advance(tensor.nbytes)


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
        require_same_bytes(pairs, plan.publication.folder / paths[-1].name, executor)


class Document:
    """A small output such as a report. Making one checks its place, so that a long job doesn't fail at its end."""

    def __init__(self, path: PathLike, *, force: bool) -> None:
        self.path, self._force = as_place(path), force
        self._publication(0)

    def _publication(self, size: int) -> Publication:
        return publication(self.path.parent, {self.path.name: size}, force=self._force)

    def publish(self, content: bytes) -> None:
        with (
            self._publication(len(content)).drafting() as draft,
            draft.create(self.path.name, len(content)) as write_at,
        ):
            write_at(0, content)
