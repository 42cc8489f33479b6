"""Which problems of a folder's files are faults, and which are only worth a warning."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tensorsmith.base.limits import LimitError
from tensorsmith.base.units import counted
from tensorsmith.commands.verification.listing import Folder, is_checkpoint
from tensorsmith.commands.verification.report import Finding
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.errors import FormatError, MissingExtraError, TensorsmithError, UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import archive_of
from tensorsmith.formats.names import INDEX, is_training_state
from tensorsmith.formats.unknown import failed_download, is_foreign
from tensorsmith.sources.source import Broken
from tensorsmith.storage.places import Place

# With another name, such as `.bin` or `.ckpt`, a file may be sound in a format that we don't know.
_KNOWN_FORMAT = re.compile(r"(\.(safetensors|sft|pth?|gguf|np[yz]|h5|hdf5|json)|(pytorch|adapter)_model.*\.bin)$")


def condensed(found: Iterable[Finding], checkpoint: Checkpoint, *, is_state: bool) -> Iterator[Finding]:
    """For a checkpoint beside the folder's model: damage stays a fault, and the rest takes a line of each kind."""
    zeros, unchecked, damaged = [], [], dict[str, list[Finding]]()
    for finding in found:
        name = finding.tensor or ""
        tensor = checkpoint.get(name)
        is_sound_but_unread = tensor is not None and tensor.source.problem and not isinstance(tensor.source, Broken)
        if finding.kind == "zeros":
            zeros.append(name)
        elif finding.kind in ("unreadable", "not_numeric") and is_sound_but_unread:
            unchecked.append(finding)
        elif finding.kind == "unreadable":
            damaged.setdefault(finding.message, []).append(finding)
        elif finding.kind in ("infinity", "nan") and tensor.size == 1:  # a best loss so far, or a constant for masking
            yield finding._replace(kind="nonfinite_scalar")
        elif finding.kind != "left_out" or not is_state:
            yield finding
    for first, *others in damaged.values():  # a missing shard takes all its tensors with it
        yield first._replace(message=f"{first.message}, as for {len(others):,} more") if others else first
    if zeros and not is_state:
        yield Finding("zeros", None, f"{counted(len(zeros), 'matrix', 'matrices')} of all zeros: {some_of(zeros)}")
    if is_state:
        unchecked = [each for each in unchecked if each.kind != "not_numeric"]
    if unchecked:
        first = unchecked[0]
        count = counted(len(unchecked), "tensor")
        yield Finding("unchecked", None, f"the values of {count} weren't checked. {first.tensor!r}: {first.message}")


def shows_damage(source: Input, error: TensorsmithError) -> bool:
    """For what can't be opened: whether it is damaged, rather than in a format that we don't read."""
    if isinstance(error, LimitError | MissingExtraError):
        return False
    if not isinstance(error, FormatError):
        return True
    is_unknown = isinstance(error, UnknownFormatError)
    if source.is_folder:
        return not is_unknown
    if is_unknown and not is_checkpoint(source.path.name):
        return False
    if failed_download(source):
        return True
    name = source.path.name.lower()
    # Other programs extend the pickle format. A pickle that still has its end mark wasn't cut short.
    if name.endswith((".pkl", ".pickle", ".joblib")) and source.storage.read(source.storage.size - 1, 1) == b".":
        return False
    if not is_unknown:
        return True
    promises_format = _KNOWN_FORMAT.search(name) or (is_training_state(name) and name.endswith((".bin", ".pkl")))
    return bool(promises_format) and not is_foreign(source)


def is_index_without_shards(source: Input, whole: Checkpoint) -> bool:
    """As when a download leaves out `*.bin`. A folder's own model is opened through its folder."""
    if source.is_folder or archive_of(source.path) or not INDEX.search(source.path.name):
        return False
    return bool(whole.origin.shards) and len(files_in(whole)) == 1


def missing_shards(folder: Folder, alone: list[Place]) -> Iterator[str]:
    """A message for each numbered set with a gap, if its files were each checked `alone`, for want of an index."""
    sets: dict[tuple[str, int], list[Place]] = {}
    for file in folder.sizes:
        if file.suffix != ".gguf" and (shard := partial.as_shard(file.name)) and shard.total:
            sets.setdefault((shard.family, shard.total), []).append(file)
    for (family, total), files in sets.items():
        if len(files) < total and set(files) <= set(alone):
            yield f"{folder.path / family}: only {len(files)} of these {total} shards are here"


def missing_ranks(folder: Folder, alone: list[Place]) -> Iterator[str]:
    """The same for the sets that we can't join. Their names show a gap, and some say how many there are."""
    sets: dict[tuple[str, int | None], set[int]] = {}
    for file in alone:
        if (rank := partial.as_rank(file.name)) and (rank.total or file.name.startswith("consolidated.")):
            sets.setdefault((rank.family, rank.total), set()).add(rank.number)
    for (family, total), numbers in sets.items():
        expected = total or max(numbers) + 1
        if len(numbers) < expected:
            yield f"{folder.path / family}: only {len(numbers)} of {expected} ranks are here"
