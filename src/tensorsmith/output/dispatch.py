"""Deciding who writes each file of a conversion: this process, a cluster, or nobody, since an earlier run did."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tensorsmith import __version__
from tensorsmith.formats.base import FilePlan
from tensorsmith.jobs.options import Scheduler
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model
from tensorsmith.output.plan import Plan
from tensorsmith.output.writing import Errors, checking_across_files, write_file
from tensorsmith.publishing.base import Draft
from tensorsmith.streaming.executor import Executor


class Sharing(NamedTuple):
    """What it takes to share the work with a cluster, or with an earlier or a later run."""

    spec: JobSpec
    versions: list[tuple[int, str]]  # of the source's files
    scheduler: Scheduler | None
    resume: bool
    threads: int | None  # as it was given, since a worker has its own default

    def fingerprint(self, plan: Plan) -> str | None:
        """Equal only for runs that write the same weights. None where no later run could use this one's files."""
        if len(plan.files) == 1 and not self.resume:
            return None
        from hashlib import sha256

        return sha256(repr((__version__, self.spec.digest(), self.versions)).encode()).hexdigest()


class _Shard(NamedTuple):
    draft: Draft
    name: str
    file: FilePlan  # without its payloads, which a worker finds by their names
    offsets: list[tuple[int, str]]
    threads: int | None


def _write_shard(models: list[Model], shard: _Shard) -> Errors:
    (model,) = models
    subfolder = shard.name.rpartition("/")[0]
    part = model.part(subfolder) if subfolder else model
    payloads = [(offset, part[name]) for offset, name in shard.offsets]
    return write_file(shard.draft, shard.name, shard.file._replace(payloads=payloads), Executor(shard.threads))


def _write_missing(plan: Plan, draft: Draft, sharing: Sharing, executor: Executor) -> Errors:
    shards, errors = [], Errors()
    for name, file in plan.files.items():
        offsets = [(offset, tensor.name) for offset, tensor in file.payloads if tensor.name is not None]
        if offsets and sharing.resume and draft.path(name).exists():
            executor.advance(file.payload_bytes)
        elif offsets and sharing.scheduler:
            durable = replace(draft, is_durable=True)
            shards.append(_Shard(durable, name, file._replace(payloads=()), offsets, sharing.threads))
        else:
            errors |= write_file(draft, name, file, executor)
    if sharing.scheduler:
        from tensorsmith.jobs.cluster import distribute

        def count(shard: _Shard) -> None:
            executor.advance(plan.files[shard.name].payload_bytes)

        for found in distribute(sharing.scheduler, [sharing.spec], sharing.versions, _write_shard, shards, count):
            errors |= found
    return errors


def write_files(plan: Plan, draft: Draft, sharing: Sharing | None, executor: Executor) -> Errors:
    if sharing and (sharing.resume or sharing.scheduler):
        with checking_across_files(plan.files.values(), executor.threads, is_read_here=False):
            return _write_missing(plan, draft, sharing, executor)
    errors = Errors()
    with checking_across_files(plan.files.values(), executor.threads, is_read_here=True):
        for name, file in plan.files.items():
            errors |= write_file(draft, name, file, executor)
    return errors
