"""Writing a checkpoint, from a file (`convert`) or from Python (`save`)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tensorsmith.core.cast import Overflow
from tensorsmith.core.executor import Executor, Progress
from tensorsmith.core.scope import Scope
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.folder import ConfigChanges
from tensorsmith.jobs import opening, transforms
from tensorsmith.jobs.integrity import checking_sums
from tensorsmith.jobs.opening import PathLike, as_checkpoint, refuse_unreadable
from tensorsmith.jobs.select import Patterns
from tensorsmith.jobs.writing import Destination, plan_output, read_back, write_files


@dataclass(frozen=True)
class Conversion:
    """What was written, or what a dry run would write."""

    files: Mapping[Path, int]  # with their sizes in bytes
    tensors: tuple[str, ...]
    left_out: tuple[str, ...]  # in words

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())


def save(
    tensors: Mapping[str, object],
    destination: PathLike,
    *,
    dtype: DTypeLike | None = None,
    overflow: Overflow = "error",
    metadata: Mapping[str, object] | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Stream a checkpoint, or a mapping of tensors or other libraries' arrays, to a file or a folder.

    `dtype` casts the floating-point tensors. `metadata` is added to a checkpoint's own.
    `verify` reads the output back, and compares it, before it is published.
    `progress` is called with the bytes done and the bytes in all.
    """
    target, executor = Destination.parse(destination, format, max_shard_size), Executor(threads, progress)
    checkpoint = transforms.cast(as_checkpoint(tensors), dtype, overflow)
    refuse_unreadable(checkpoint)
    config = ConfigChanges(None if dtype is None else as_dtype(dtype).name)
    if metadata:
        added = {str(key): str(value) for key, value in metadata.items()}
        checkpoint = checkpoint.derive(metadata=checkpoint.metadata | added)

    with Scope() as scope:
        plan = plan_output(checkpoint, target, scope, config, force=force)
        if not dry_run:
            with plan.publication.drafting():
                executor.expect(plan.nbytes * (2 if verify else 1))
                with checking_sums(checkpoint):
                    write_files(plan, executor)
                if verify:
                    read_back(plan, checkpoint, executor)
    files = {plan.publication.folder / name: file.size for name, file in plan.files.items()}
    return Conversion(files, tuple(checkpoint), (*checkpoint.origin.notes, *plan.notes))


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    root: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    dtype: DTypeLike | None = None,
    overflow: Overflow = "error",
    metadata: Mapping[str, object] | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """`open` and then `save`, with the options of both. A result without any tensor is an error."""
    with opening.open(source, root=root, include=include, exclude=exclude) as checkpoint:
        if not checkpoint and (checkpoint.origin.notes or checkpoint.origin.metadata_in_tree):
            reason = f" after leaving out {'; '.join(checkpoint.origin.notes)}" if checkpoint.origin.notes else ""
            raise ArgumentError(f"{checkpoint.where}there is no tensor to write{reason}")
        return save(
            checkpoint,
            destination,
            dtype=dtype,
            overflow=overflow,
            metadata=metadata,
            format=format,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
            verify=verify,
            force=force,
            threads=threads,
            progress=progress,
        )
