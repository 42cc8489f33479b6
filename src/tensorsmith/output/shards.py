"""Deciding who writes each file of a conversion: this process, a cluster, or nobody, since an earlier run did."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tensorsmith import __version__
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import FilePlan
from tensorsmith.output.plan import Plan
from tensorsmith.output.writing import checking_across_files, write_file
from tensorsmith.publishing.base import Draft
from tensorsmith.streaming.executor import Executor

if TYPE_CHECKING:
    from tensorsmith.jobs.cluster import Scheduler


class Job(NamedTuple):
    """What only a conversion from files has: a way to open them again, elsewhere or later."""

    recipe: Callable[[Scope], Checkpoint]
    sources: list[str]
    versions: list[tuple[int, str]]
    request: str | None  # equal for runs of the same command
    scheduler: Scheduler | None
    resume: bool
    threads: int | None  # as it was given, since a worker has its own default

    def fingerprint(self, plan: Plan, overflow: str) -> str | None:
        """Equal only for runs that write the same bytes. None where no later run could use this one's files."""
        if len(plan.files) == 1 and not self.resume:
            return None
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


def _write_shard(checkpoint: Checkpoint, shard: _Shard) -> None:
    payloads = [(offset, checkpoint[name]) for offset, name in shard.offsets]
    write_file(shard.draft, shard.name, shard.file._replace(payloads=payloads), Executor(shard.threads))


def _write_missing(plan: Plan, draft: Draft, job: Job, executor: Executor) -> None:
    shards = []
    for name, file in plan.files.items():
        offsets = [(offset, tensor.name) for offset, tensor in file.payloads if tensor.name is not None]
        if offsets and job.resume and draft.path(name).exists():
            executor.advance(file.payload_bytes)
        elif offsets and job.scheduler:
            durable = replace(draft, is_durable=True)
            shards.append(_Shard(durable, name, file._replace(payloads=()), offsets, job.threads))
        else:
            write_file(draft, name, file, executor)
    if job.scheduler:
        from tensorsmith.jobs.cluster import distribute

        def count(shard: _Shard) -> None:
            executor.advance(plan.files[shard.name].payload_bytes)

        distribute(job.scheduler, job.recipe, job.versions, _write_shard, shards, count)


def write_files(plan: Plan, draft: Draft, job: Job | None, executor: Executor) -> None:
    if job and (job.resume or job.scheduler):
        with checking_across_files(plan.files.values(), executor.threads, is_read_here=False):
            _write_missing(plan, draft, job, executor)
        return
    with checking_across_files(plan.files.values(), executor.threads, is_read_here=True):
        for name, file in plan.files.items():
            write_file(draft, name, file, executor)
