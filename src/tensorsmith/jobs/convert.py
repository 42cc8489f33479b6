"""Writing a checkpoint, from a file (`convert`) or from Python (`save`)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from tensorsmith import __version__
from tensorsmith.core.cast import Overflow
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.core.executor import Executor, Progress
from tensorsmith.core.scope import Scope
from tensorsmith.core.stored import stored_under
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan
from tensorsmith.formats.folder import ConfigChanges
from tensorsmith.jobs import opening, transforms
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.jobs.opening import Reading, Sources, as_checkpoint
from tensorsmith.jobs.select import Patterns
from tensorsmith.jobs.writing import (
    Destination,
    Plan,
    checking_across_files,
    plan_output,
    read_back,
    refuse_unwritable,
    write_file,
)
from tensorsmith.layout import Shape
from tensorsmith.storage.places import PathLike, Place, as_place, portable
from tensorsmith.storage.publish import Draft

if TYPE_CHECKING:
    from tensorsmith.jobs.cluster import Scheduler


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

    files: Mapping[Place, int]  # with their sizes in bytes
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


class Saving(Writing, total=False):
    dtype: DTypeLike | None
    quantize: str | None
    keep_dtype: Patterns
    overflow: Overflow
    dedupe: bool


class Converting(Reading, Saving, total=False):
    pass


class _Job(NamedTuple):
    """What only a conversion from files has: a way to open them again, elsewhere or later."""

    recipe: Callable[[Scope], Checkpoint]
    sources: list[str]
    versions: list[tuple[int, str]]
    scheduler: Scheduler | None
    resume: bool

    def fingerprint(self, plan: Plan, overflow: str) -> str:
        from hashlib import sha256

        digest = sha256(repr((__version__, self.sources, self.versions, overflow)).encode())
        for name, file in plan.files.items():
            steps = [tensor.history for _, tensor in file.payloads]
            digest.update(ascii((name, file.size, file.literals, steps)).encode())
        return digest.hexdigest()


class _Shard(NamedTuple):
    draft: Draft
    name: str
    file: FilePlan  # without its payloads, which a worker finds by their names
    offsets: list[tuple[int, str]]
    threads: int | None


def _reopened(places: list[Place], reading: Reading, casting: dict[str, Any], scope: Scope) -> Checkpoint:
    checkpoint = opening.prepared(places, scope, **reading)
    return transforms.cast(
        checkpoint, casting.get("dtype"), casting.get("overflow", "error"), casting.get("keep_dtype", ())
    )


def _write_shard(checkpoint: Checkpoint, shard: _Shard) -> None:
    payloads = [(offset, checkpoint[name]) for offset, name in shard.offsets]
    write_file(shard.draft, shard.name, shard.file._replace(payloads=payloads), Executor(shard.threads))


def _write_missing(plan: Plan, draft: Draft, job: _Job | None, executor: Executor, threads: int | None) -> None:
    shards = []
    for name, file in plan.files.items():
        offsets = [(offset, tensor.name) for offset, tensor in file.payloads if tensor.name is not None]
        if job and job.resume and offsets and draft.path(name).exists():
            executor.advance(file.payload_bytes)
        elif job and job.scheduler and offsets:
            shards.append(_Shard(replace(draft, is_durable=True), name, file._replace(payloads=()), offsets, threads))
        else:
            write_file(draft, name, file, executor)
    if job and job.scheduler:
        from tensorsmith.jobs.cluster import distribute

        def count(shard: _Shard) -> None:
            executor.advance(plan.files[shard.name].payload_bytes)

        distribute(job.scheduler, job.recipe, job.versions, _write_shard, shards, count)


@checking_keywords(Saving)
def save(tensors: Mapping[str, object], destination: PathLike, **options: Unpack[Saving]) -> Conversion:
    """Stream a checkpoint, or a mapping of tensors or other libraries' arrays, to a file or a folder.

    `dtype` and `quantize` apply to the floating-point tensors that no glob of `keep_dtype` matches.
    `dedupe` writes tied tensors once. `metadata` is added to a checkpoint's own. `verify` reads the output
    back before it is published. `progress` is called with the bytes done and the bytes in all.
    """
    return _save(as_checkpoint(tensors), destination, None, **options)


def _save(
    checkpoint: Checkpoint,
    destination: PathLike,
    job: _Job | None,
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
    target, executor = Destination.parse(destination, format, max_shard_size, byte_order), Executor(threads, progress)
    can = target.format.abilities
    if quantize and "quantized" not in can:
        raise ArgumentError(f"--quantize is for GGUF output, and {target.format.name} has no quantised types")
    if job and job.scheduler and "shards" not in can:
        raise ArgumentError(f"a cluster writes safetensors only, not {target.format.name}")
    refuse_unwritable(checkpoint)
    if dedupe and "ties" not in can:
        if "metadata" not in can and checkpoint.ties:
            raise ArgumentError(f"--dedupe records the other names as metadata, which {target.format.name} can't hold")
        checkpoint = transforms.dedupe(checkpoint)
    checkpoint = transforms.cast(checkpoint, dtype, overflow, keep_dtype, quantize)
    checkpoint = transforms.with_metadata(checkpoint, metadata or {}, keeps_arrays="typed metadata" in can)
    config = ConfigChanges(None if dtype is None else as_dtype(dtype).name, checkpoint.origin.dequantized)

    with Scope() as scope:
        plan = plan_output(checkpoint, target, scope, config, force=force)
        resume = bool(job and job.resume)
        if not resume:  # whose draft has taken some of the room already
            plan.publication.check_room()
        if not dry_run:
            fingerprint = job.fingerprint(plan, overflow) if job and (resume or len(plan.files) > 1) else None
            with plan.publication.drafting(fingerprint, resume=resume) as draft:
                executor.expect(sum(file.payload_bytes for file in plan.files.values()) * (2 if verify else 1))
                with checking_across_files(
                    plan, executor.threads, is_read_here=not (resume or (job and job.scheduler))
                ):
                    _write_missing(plan, draft, job, executor, threads)
                for file in files_in(checkpoint):
                    file.require_unchanged()
                if verify:
                    read_back(plan, draft, checkpoint, target.format, executor)
                for owner in (scope, checkpoint) if job else (scope,):  # Windows can't replace a file that is open
                    owner.close()
    return Conversion(
        {plan.publication.folder / name: file.size for name, file in plan.files.items()},
        tuple(checkpoint),
        (*checkpoint.origin.notes, *plan.notes),
        tuple(map(PlannedTensor.of, checkpoint.values())) if dry_run else (),
    )


@checking_keywords(Converting)
def convert(
    source: Sources,
    destination: PathLike,
    *,
    scheduler: Scheduler | None = None,
    resume: bool = False,
    **options: Unpack[Converting],
) -> Conversion:
    """`open` and then `save`, with the options of both. It is an error if all that is left has no tensor.

    `scheduler` is a Dask address or a `concurrent.futures.Executor`, whose workers write the shards.
    With `resume`, the shards that an interrupted run of the same job finished are kept.
    """
    # Workers go through the options again, which an iterator wouldn't survive.
    others: dict[str, Any] = {
        name: list(each) if isinstance(each, Iterator) else each for name, each in options.items()
    }
    reading: Any = {name: others.pop(name) for name in options if name in Reading.__optional_keys__}
    places = [as_place(each) for each in opening.each_source(source)]
    with opening.open(places, **reading) as checkpoint:
        if not checkpoint and (checkpoint.origin.notes or checkpoint.origin.metadata_in_tree):
            reason = f" after leaving out {'; '.join(checkpoint.origin.notes)}" if checkpoint.origin.notes else ""
            raise ArgumentError(f"{checkpoint.where}there is no tensor to write{reason}")
        casting: dict[str, Any] = {name: others[name] for name in ("dtype", "overflow", "keep_dtype") if name in others}
        places = list(map(portable, places))
        recipe = partial(_reopened, places, reading, casting)
        job = _Job(recipe, list(map(str, places)), opening.file_versions(checkpoint), scheduler, resume)
        return _save(checkpoint, destination, job, **others)
