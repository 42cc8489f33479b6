"""Writing a checkpoint, from a file (`convert`) or from Python (`save`)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

from tensorsmith.core.cast import Overflow
from tensorsmith.core.executor import Executor, Progress
from tensorsmith.core.scope import Scope
from tensorsmith.core.stored import stored_under
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.folder import ConfigChanges
from tensorsmith.jobs import opening, transforms
from tensorsmith.jobs.integrity import checking_sums
from tensorsmith.jobs.opening import PathLike, Reading, Sources, as_checkpoint
from tensorsmith.jobs.select import Patterns
from tensorsmith.jobs.writing import Destination, plan_output, read_back, refuse_unwritable, write_files
from tensorsmith.layout import Shape


class PlannedTensor(NamedTuple):
    name: str | None
    dtype: str
    shape: Shape
    nbytes: int
    files: tuple[str, ...]  # that it is read from
    steps: tuple[str, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> PlannedTensor:
        files = tuple(dict.fromkeys(stored.storage.path for stored in stored_under(tensor.source)))
        return cls(tensor.name, tensor.dtype.name, tensor.shape, tensor.nbytes, files, tensor.history)


@dataclass(frozen=True)
class Conversion:
    """What was written, or what a dry run would write."""

    files: Mapping[Path, int]  # with their sizes in bytes
    tensors: tuple[str, ...]
    left_out: tuple[str, ...]  # in words
    plan: tuple[PlannedTensor, ...] = ()  # of a dry run

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())


class Writing(TypedDict, total=False):
    """The options of `save` that say how output is written."""

    metadata: Mapping[str, object] | None
    format: str | None
    byte_order: str
    max_shard_size: int | str | None
    dry_run: bool
    verify: bool
    force: bool
    threads: int | None
    progress: Progress | None


class Converting(Reading, Writing, total=False):
    dtype: DTypeLike | None
    quantize: str | None
    keep_dtype: Patterns
    overflow: Overflow
    dedupe: bool


def save(
    tensors: Mapping[str, object],
    destination: PathLike,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    keep_dtype: Patterns = (),
    overflow: Overflow = "error",
    dedupe: bool = False,
    metadata: Mapping[str, object] | None = None,
    format: str | None = None,
    byte_order: str = "little",
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    verify: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Stream a checkpoint, or a mapping of tensors or other libraries' arrays, to a file or a folder.

    `dtype` and `quantize` apply to the floating-point tensors that no glob of `keep_dtype` matches.
    `dedupe` writes tied tensors once. `metadata` is added to a checkpoint's own. `verify` reads the output
    back before it is published. `progress` is called with the bytes done and the bytes in all.
    """
    target, executor = Destination.parse(destination, format, max_shard_size, byte_order), Executor(threads, progress)
    if quantize and target.format.name != "gguf":
        raise ArgumentError(f"--quantize is for GGUF output, and {target.format.name} has no quantised types")
    checkpoint = as_checkpoint(tensors)
    refuse_unwritable(checkpoint)
    checkpoint = transforms.cast(checkpoint, dtype, overflow, keep_dtype, quantize)
    if dedupe:
        checkpoint = transforms.dedupe(checkpoint)
    checkpoint = transforms.with_metadata(checkpoint, metadata or {}, keeps_arrays=target.format.name == "gguf")
    config = ConfigChanges(None if dtype is None else as_dtype(dtype).name, checkpoint.origin.dequantized)

    with Scope() as scope:
        plan = plan_output(checkpoint, target, scope, config, force=force)
        if not dry_run:
            with plan.publication.drafting():
                executor.expect(plan.nbytes * (2 if verify else 1))
                with checking_sums(checkpoint):
                    write_files(plan, executor)
                if verify:
                    read_back(plan, checkpoint, target.format, executor)
    return Conversion(
        {plan.publication.folder / name: file.size for name, file in plan.files.items()},
        tuple(checkpoint),
        (*checkpoint.origin.notes, *plan.notes),
        tuple(map(PlannedTensor.of, checkpoint.values())) if dry_run else (),
    )


def convert(source: Sources, destination: PathLike, **options: Unpack[Converting]) -> Conversion:
    """`open` and then `save`, with the options of both. It is an error if all that is left has no tensor."""
    others: dict[str, Any] = dict(options)
    reading = {name: others.pop(name) for name in options if name in Reading.__optional_keys__}
    with opening.open(source, **reading) as checkpoint:
        if not checkpoint and (checkpoint.origin.notes or checkpoint.origin.metadata_in_tree):
            reason = f" after leaving out {'; '.join(checkpoint.origin.notes)}" if checkpoint.origin.notes else ""
            raise ArgumentError(f"{checkpoint.where}there is no tensor to write{reason}")
        return save(checkpoint, destination, **others)
