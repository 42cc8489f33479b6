"""Reading a checkpoint through once, and listing all that is wrong with it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorsmith.core.checkpoint import Checkpoint, tie_key
from tensorsmith.core.executor import Executor, Progress
from tensorsmith.core.reading import chunk_of
from tensorsmith.core.scope import Scope
from tensorsmith.core.source import Broken
from tensorsmith.core.statistics import Summary, summarize_range
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import FormatError, StorageError, TensorsmithError, UnknownFormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.folder import stale_shards
from tensorsmith.jobs.integrity import check, users_of, watching
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.jobs.opening import read_unchecked, refuse_expansion
from tensorsmith.jobs.select import Patterns, select
from tensorsmith.limits import LimitError
from tensorsmith.storage.checked import Checked
from tensorsmith.storage.places import PathLike
from tensorsmith.text import notebook_table
from tensorsmith.units import counted, format_size


class Finding(NamedTuple):
    kind: str
    tensor: str | None
    message: str


@dataclass(frozen=True)
class Verification:
    faults: tuple[Finding, ...]
    warnings: tuple[Finding, ...] = ()
    tensors: int = 0
    nbytes: int = 0

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def verdict(self) -> str:
        warnings = f", {counted(len(self.warnings), 'warning')}" if self.warnings else ""
        extent = f" in {counted(self.tensors, 'tensor')} ({format_size(self.nbytes)})" if self.tensors else ""
        return f"{'OK: no faults' if self.ok else 'FAULTY: ' + counted(len(self.faults), 'fault')}{warnings}{extent}"

    def rows(self) -> list[list[str]]:
        findings = (("fault", self.faults), ("warning", self.warnings))
        return [[level, each.tensor or "", each.message] for level, found in findings for each in found]

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "tensors": self.tensors,
            "nbytes": self.nbytes,
            "faults": [each._asdict() for each in self.faults],
            "warnings": [each._asdict() for each in self.warnings],
        }

    def _repr_html_(self) -> str:
        return notebook_table(self.verdict, ("", "tensor", "finding"), rows := self.rows(), len(rows))


_WARNINGS = ("zeros", "not_numeric", "left_out")


def _read(tensors: list[Tensor], executor: Executor) -> list[Summary | str | None]:
    """For each tensor its statistics, or why reading it failed."""

    def read(number: int, start: int, stop: int) -> Summary | str:
        try:
            if kernels.can_decode(tensors[number].dtype):
                return summarize_range(tensors[number], start, stop)
            with chunk_of(tensors[number], start, stop):
                return Summary()
        except (FormatError, StorageError) as error:
            return str(error)

    def merge(a: Summary | str, b: Summary | str) -> Summary | str:
        return a if isinstance(a, str) else b if isinstance(b, str) else a.then(b)

    return executor.run([(tensor,) for tensor in tensors], read, merge)


def _about_values(name: str, tensor: Tensor, found: Summary | str | None) -> Iterator[Finding]:
    if isinstance(found, str):
        yield Finding("unreadable", name, found)
    elif found is not None:
        if found.nans:
            yield Finding("nan", name, f"{found.nans:,} NaN in {counted(tensor.size, 'value')}")
        if found.infinities:
            yield Finding(
                "infinity",
                name,
                f"{counted(found.infinities, 'infinity', 'infinities')} in {counted(tensor.size, 'value')}",
            )
        if found.zeros == tensor.size and tensor.ndim >= 2:
            yield Finding("zeros", name, "the matrix is all zeros")


def _other_members(checkpoint: Checkpoint, done: Iterable[Checked]) -> Iterator[Finding]:
    """Check the zip members that no tensor reads."""
    known, origin = {(checked.path, checked.name) for checked in done}, checkpoint.origin
    for path in origin.shards or filter(None, [origin.path]):
        with Scope() as scope, suppress(TensorsmithError):  # a file that can't be opened is a finding already
            archive = Input(path, scope).archive
            for name in archive.names if archive else ():
                try:
                    if archive and (str(path), name) not in known and (checked := archive.open(name).checked):
                        checked.check()
                except FormatError as error:
                    yield Finding("checksum", None, str(error))


def _findings(checkpoint: Checkpoint, executor: Executor, *, is_whole: bool) -> Iterator[Finding]:
    readable = {name: tensor for name, tensor in checkpoint.items() if not tensor.source.problem}
    distinct: dict[Hashable, Tensor] = {tie_key(tensor): tensor for tensor in readable.values()}
    with watching(users := users_of(readable.items()), stop_on_failure=False):
        found = dict(zip(distinct, _read(list(distinct.values()), executor), strict=True))
        for checked, names in users.items():
            try:
                check(checked, executor.threads)
            except (FormatError, StorageError):
                yield from (
                    Finding("checksum", name, f"its zip member {checked.name!r} fails its CRC checksum")
                    for name in names
                )
    if is_whole:
        yield from _other_members(checkpoint, users)
    for name, tensor in checkpoint.items():
        if problem := tensor.source.problem:
            is_harmless = tensor.dtype.kind == "opaque" and not isinstance(tensor.source, Broken)
            yield Finding("not_numeric" if is_harmless else "unreadable", name, problem)
        else:
            yield from _about_values(name, tensor, found[tie_key(tensor)])
    for file in stale_shards(checkpoint.origin):
        yield Finding("stale_shard", None, f"{file} is a stale shard: it is not part of {checkpoint.origin.path}")


@checking_keywords()
def verify(
    source: PathLike,
    *,
    root: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check checksums, extents, shards and values. Damage is a finding; a file of no known format is an error."""
    executor = Executor(threads, progress)
    with Scope() as scope:
        try:
            whole = read_unchecked(source, scope)
        except (UnknownFormatError, LimitError):
            raise
        except FormatError as error:
            return Verification((Finding("unreadable", None, str(error)),))
        checkpoint = select(whole, root, include, exclude)
        refuse_expansion(checkpoint)
        findings = list(_findings(checkpoint, executor, is_whole=checkpoint is whole))
    findings += [Finding("left_out", None, f"left out {note}") for note in whole.origin.notes]
    return Verification(
        tuple(each for each in findings if each.kind not in _WARNINGS),
        tuple(each for each in findings if each.kind in _WARNINGS),
        len(checkpoint),
        checkpoint.nbytes,
    )
