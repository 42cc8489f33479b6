"""Reading one checkpoint through once, and listing all that is wrong with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from tensorsmith.base.layout import unravel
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
from tensorsmith.storage.checked import Checked, checked_under
from tensorsmith.streaming.checksums import check, users_of, watching
from tensorsmith.streaming.chunking import Singly
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan
from tensorsmith.streaming.updates import Update, follow_chunk
from tensorsmith.transforms.checks import refuse_expansion

_WARNINGS = ("zeros", "not_numeric", "left_out", "unchecked", "nonfinite_scalar")  # kinds; the others are faults
_TENSORS_AT_ONCE = 4096


def _read(tensors: list[Tensor], executor: Executor) -> list[Update | str | None]:
    """For each tensor its figures, or why reading it failed."""

    def measure(number: int, start: int, chunks: Sequence[memoryview]) -> Update | str:
        dtype = tensors[number].dtype
        return follow_chunk(chunks[0], dtype, chunks[0], dtype, start) if kernels.can_decode(dtype) else Update()

    def explain(error: TensorsmithError) -> Update | str:
        if isinstance(error, UnreachableError) or not isinstance(error, FormatError | StorageError):
            raise error
        return str(error)

    def merge(a: Update | str, b: Update | str) -> Update | str:
        if isinstance(a, str):
            return a
        return b if isinstance(b, str) else a.then(b)

    return scan(Singly(tensors), measure, merge, executor, on_error=explain)


def _value_findings(checkpoint: Checkpoint, executor: Executor) -> dict[str, list[Finding]]:
    """For the names that have any. A tied tensor is read once, and figures are kept only for a while."""
    ties = {first: others for first, *others in checkpoint.ties}
    aliases = set(chain.from_iterable(ties.values()))
    distinct = [tensor for name, tensor in checkpoint.items() if not tensor.source.problem and name not in aliases]
    executor.expect(sum(tensor.nbytes for tensor in distinct))
    by_name = {}
    for start in range(0, len(distinct), _TENSORS_AT_ONCE):
        some = distinct[start : start + _TENSORS_AT_ONCE]
        for tensor, figures in zip(some, _read(some, executor), strict=True):
            for name in (str(tensor.name), *ties.get(str(tensor.name), ())):
                if found := list(_about_values(name, tensor, figures)):
                    by_name[name] = found
    return by_name


def _is_mislabelled(tensor: Tensor) -> bool:
    """bitsandbytes may store its packed codes as wide floats, whose values mean nothing."""
    part = tensor.source.part
    return part is not None and part.is_codes and tensor.is_floating_point and tensor.itemsize > 1


def _is_offset(tensor: Tensor) -> bool:
    """The zero points of a symmetric scheme are all zero."""
    part = tensor.source.part
    return part is not None and "zero" in part.suffix


def _about_values(name: str, tensor: Tensor, found: Update | str | None) -> Iterator[Finding]:
    if isinstance(found, str):
        yield Finding("unreadable", name, found)
    elif found is not None and kernels.can_decode(tensor.dtype) and not _is_mislabelled(tensor):
        if found.nans:
            yield Finding("nan", name, f"{found.nans:,} NaN in {_among(tensor, found.first_nan)}")
        if found.infinities:
            count = counted(found.infinities, "infinity", "infinities")
            yield Finding("infinity", name, f"{count} in {_among(tensor, found.first_infinity)}")
        is_all_zeros = not (found.max_abs or found.nans or found.infinities)
        if is_all_zeros and tensor.ndim >= 2 and not is_state_tensor(name) and not _is_offset(tensor):
            yield Finding("zeros", name, "the matrix is all zeros")


def _among(tensor: Tensor, first: int) -> str:
    where = f", the first at {list(unravel(first, tensor.shape))}" if tensor.ndim else ""
    return counted(tensor.size, "value") + where


def _other_members(checkpoint: Checkpoint, done: Iterable[Checked], executor: Executor) -> Iterator[Finding]:
    """Check the zip members that no tensor reads, such as the moments in DeepSpeed's optimizer files."""
    known, origin = {(checked.path, checked.name) for checked in done}, checkpoint.origin
    opened = {file.path for file in files_in(checkpoint)}
    for path in origin.shards or filter(None, [origin.path]):
        if str(path) not in opened:
            continue
        with Scope() as scope, suppress(TensorsmithError):  # a file that can't be opened is a finding already
            archive = Input(path, scope).archive
            if not archive:
                continue
            for name in archive.names:
                try:
                    if (str(path), name) not in known and (checked := checked_under(archive.open(name))):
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
    refuse_expansion(checkpoint, (tensor for tensor in checkpoint.values() if not tensor.source.problem))
    users = users_of((name, tensor) for name, tensor in checkpoint.items() if not tensor.source.problem)
    with watching(users, stop_on_failure=False):
        found = _value_findings(checkpoint, executor)
        for checked, names in users.items():
            try:
                check(checked, executor.threads)
            except UnreachableError:
                raise
            except (FormatError, StorageError):
                message = f"its {checked.kind.part} {checked.name!r} fails its CRC checksum"
                yield from (Finding("checksum", name, message) for name in names)
    if len(checkpoint) == len(whole):
        yield from _other_members(checkpoint, users, executor)
    for name, tensor in checkpoint.items():
        if problem := tensor.source.problem:
            is_harmless = tensor.dtype.kind == "opaque" and not isinstance(tensor.source, Broken)
            yield Finding("not_numeric" if is_harmless else "unreadable", name, problem)
        else:
            yield from found.get(name, ())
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
