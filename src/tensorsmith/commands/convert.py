"""Writing a checkpoint, from a file (`convert`) or from Python (`save`)."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

from tensorsmith.base.layout import Shape
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs import opening
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.jobs.opening import Reading, Sources, as_checkpoint
from tensorsmith.models.folder import ConfigChanges
from tensorsmith.output import recovery
from tensorsmith.output.destination import Destination
from tensorsmith.output.plan import plan_output, refuse_unwritable
from tensorsmith.output.read_back import read_back
from tensorsmith.output.shards import Job, write_files
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.stored import stored_under
from tensorsmith.storage.places import PathLike, Place, as_place, portable
from tensorsmith.streaming.executor import Executor, Progress
from tensorsmith.transforms import tensors as transforms
from tensorsmith.transforms.metadata import with_metadata, without_long_arrays, without_metadata
from tensorsmith.transforms.select import Patterns, as_list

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
    drop_metadata: Patterns


class Converting(Reading, Saving, total=False):
    pass


def _reopened(places: list[Place], reading: Reading, casting: dict[str, Any], scope: Scope) -> Checkpoint:
    checkpoint = opening.prepared(places, scope, **reading)
    return transforms.cast(
        checkpoint, casting.get("dtype"), casting.get("overflow", "error"), casting.get("keep_dtype", ())
    )


@checking_keywords(Saving)
def save(tensors: Mapping[str, object], destination: PathLike, **options: Unpack[Saving]) -> Conversion:
    """Stream a checkpoint, or a mapping of tensors or other libraries' arrays, to a file or a folder.

    `dtype` and `quantize` apply to the floating-point tensors that no glob of `keep_dtype` matches.
    `dedupe` writes tied tensors once. `metadata` is added to a checkpoint's own, once the globs of
    `drop_metadata` have been taken out of that. For GGUF its values keep their types, and a key may state one,
    as in "count:uint16". `verify` reads the output back before it is published. `progress` is called with
    the bytes done and the bytes in all.
    """
    return _save(as_checkpoint(tensors), destination, None, **options)


def _save(
    checkpoint: Checkpoint,
    destination: PathLike,
    job: Job | None,
    *,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    keep_dtype: Patterns = (),
    overflow: Overflow = "error",
    dedupe: bool = False,
    metadata: Mapping[str, object] | None = None,
    drop_metadata: Patterns = (),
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
    drop_metadata = as_list(drop_metadata)
    checkpoint = without_metadata(checkpoint, drop_metadata)
    if dedupe and "ties" not in can:
        if "metadata" not in can and checkpoint.ties:
            raise ArgumentError(f"--dedupe records the other names as metadata, which {target.format.name} can't hold")
        checkpoint = transforms.dedupe(checkpoint)
    is_gguf = "typed metadata" in can
    checkpoint = with_metadata(checkpoint, metadata or {}, is_typed=is_gguf)
    if is_gguf:
        from tensorsmith.transforms import llama_cpp

        checkpoint = llama_cpp.cast(checkpoint, dtype, overflow, keep_dtype, quantize)
        checkpoint = llama_cpp.with_file_type(checkpoint, drop_metadata)
    else:
        checkpoint = without_long_arrays(transforms.cast(checkpoint, dtype, overflow, keep_dtype, quantize))
    config = ConfigChanges(None if dtype is None else as_dtype(dtype).name, checkpoint.origin.dequantized)

    with Scope() as scope:
        plan = plan_output(checkpoint, target, scope, config, force=force)
        resume = bool(job and job.resume)
        if not resume:  # whose draft has taken some of the room already
            plan.publication.check_room()
        if not dry_run:
            fingerprint, request = (job.fingerprint(plan, overflow), job.request) if job else (None, None)
            with plan.publication.drafting(fingerprint, resume=resume, request=request) as draft:
                executor.expect(sum(file.payload_bytes for file in plan.files.values()) * (2 if verify else 1))
                write_files(plan, draft, job, executor)
                for file in files_in(checkpoint) if job else ():  # also those that were read only to plan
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
    places, output = [as_place(each) for each in opening.each_source(source)], as_place(destination)
    request = recovery.request_of(places, output, others)
    may_replace = others.get("force") and not others.get("dry_run")
    if may_replace and (files := recovery.finished_in_place(places, output, request)):
        warnings.warn(f"finished an interrupted run of this conversion of {output}, and did no more", stacklevel=1)
        with opening.open(as_place(destination)) as written:
            return Conversion(files, tuple(written), ())
    reading: Any = {name: others.pop(name) for name in options if name in Reading.__optional_keys__}
    with opening.open(places, **reading) as checkpoint:
        if not checkpoint and (checkpoint.origin.notes or checkpoint.origin.metadata_in_tree):
            reason = f" after leaving out {'; '.join(checkpoint.origin.notes)}" if checkpoint.origin.notes else ""
            raise ArgumentError(f"{checkpoint.where}there is no tensor to write{reason}")
        casting: dict[str, Any] = {name: others[name] for name in ("dtype", "overflow", "keep_dtype") if name in others}
        places = list(map(portable, places))
        recipe = partial(_reopened, places, reading, casting)
        versions = opening.file_versions(checkpoint)
        job = Job(recipe, list(map(str, places)), versions, request, scheduler, resume, others.get("threads"))
        return _save(checkpoint, destination, job, **others)
