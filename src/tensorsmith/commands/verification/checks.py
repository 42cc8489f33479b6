"""Reading one checkpoint through once, and listing all that is wrong with it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from tensorsmith.base.scope import Scope
from tensorsmith.base.units import MIB, counted
from tensorsmith.commands.verification.report import Finding, Verification
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import FormatError, StorageError, TensorsmithError, UnreachableError
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import is_state_tensor
from tensorsmith.models.index import stale_shards
from tensorsmith.sources.source import Broken
from tensorsmith.sources.view import tie_key
from tensorsmith.storage.checked import Checked, checked_under
from tensorsmith.streaming.checksums import check, users_of, watching
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of
from tensorsmith.streaming.statistics import Summary, summarize_range
from tensorsmith.transforms.checks import refuse_expansion

_WARNINGS = ("zeros", "not_numeric", "left_out", "unchecked", "nonfinite_scalar")  # kinds; the others are faults


def _read(tensors: list[Tensor], executor: Executor) -> list[Summary | str | None]:
    """For each tensor its statistics, or why reading it failed."""

    def read(number: int, start: int, stop: int) -> Summary | str:
        try:
            if kernels.can_decode(tensors[number].dtype):
                return summarize_range(tensors[number], start, stop)
            with chunk_of(tensors[number], start, stop):
                return Summary()
        except UnreachableError:
            raise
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
        if found.zeros == tensor.size and tensor.ndim >= 2 and not is_state_tensor(name):
            yield Finding("zeros", name, "the matrix is all zeros")


def _other_members(checkpoint: Checkpoint, done: Iterable[Checked], executor: Executor) -> Iterator[Finding]:
    """Check the zip members that no tensor reads, such as the moments in DeepSpeed's optimizer files."""
    known, origin = {(checked.path, checked.name) for checked in done}, checkpoint.origin
    opened = {file.path for file in files_in(checkpoint)}
    for path in origin.shards or filter(None, [origin.path]):
        if str(path) not in opened:
            continue
        with Scope() as scope, suppress(TensorsmithError):  # a file that can't be opened is a finding already
            archive = Input(path, scope).archive
            for name in archive.names if archive else ():
                try:
                    if archive and (str(path), name) not in known and (checked := checked_under(archive.open(name))):
                        _check_member(checked, executor)
                except FormatError as error:
                    yield Finding("checksum", None, str(error))


def _check_member(checked: Checked, executor: Executor) -> None:
    checked.check()
    if checked.size >= MIB:
        executor.expect(checked.size)
        executor.advance(checked.size)


def findings(checkpoint: Checkpoint, whole: Checkpoint, executor: Executor) -> Iterator[Finding]:
    """Of a selection from `whole`."""
    readable = {name: tensor for name, tensor in checkpoint.items() if not tensor.source.problem}
    refuse_expansion(checkpoint, readable.values())
    distinct: dict[Hashable, Tensor] = {tie_key(tensor): tensor for tensor in readable.values()}
    with watching(users := users_of(readable.items()), stop_on_failure=False):
        found = dict(zip(distinct, _read(list(distinct.values()), executor), strict=True))
        for checked, names in users.items():
            try:
                check(checked, executor.threads)
            except UnreachableError:
                raise
            except (FormatError, StorageError):
                yield from (
                    Finding("checksum", name, f"its zip member {checked.name!r} fails its CRC checksum")
                    for name in names
                )
    if len(checkpoint) == len(whole):
        yield from _other_members(checkpoint, users, executor)
    for name, tensor in checkpoint.items():
        if problem := tensor.source.problem:
            is_harmless = tensor.dtype.kind == "opaque" and not isinstance(tensor.source, Broken)
            yield Finding("not_numeric" if is_harmless else "unreadable", name, problem)
        else:
            yield from _about_values(name, tensor, found[tie_key(tensor)])
    for file in stale_shards(checkpoint.origin):
        yield Finding("stale_shard", None, f"{file} is a stale shard: it is not part of {checkpoint.origin.path}")
    for note in whole.origin.notes:
        yield Finding("left_out", None, f"left out {note}")


def verification(found: Iterable[Finding], tensors: int, nbytes: int, checkpoints: int = 1) -> Verification:
    faults, warnings = [], []
    for finding in found:
        if finding.kind in _WARNINGS:
            warnings.append(finding)
        else:
            faults.append(finding)
    return Verification(tuple(faults), tuple(warnings), tensors, nbytes, checkpoints)
