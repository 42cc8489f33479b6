"""What `np.savez` writes: a zip with a member `<name>.npy` for each array. We write it uncompressed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from zlib_ng.zlib_ng import crc32, crc32_combine

from tensorsmith.base import limits
from tensorsmith.base.units import KIB, MIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.dtype import NUMPY_DTYPES
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.formats.base import FilePlan, Input, metadata_left_out, parsing, require_dtypes
from tensorsmith.formats.numpy.arrays import Entry, read_arrays, unreadable
from tensorsmith.formats.numpy.contents import Contents, read_checkpoint
from tensorsmith.formats.numpy.header import encode_header, starts_array
from tensorsmith.formats.pytorch.unpickle import Pickle
from tensorsmith.formats.unlisted import around_zip, other_members
from tensorsmith.storage.checked import checked_under
from tensorsmith.storage.zip_layout import LONGEST_NAME, ZipLayout

if TYPE_CHECKING:
    from tensorsmith.storage.archive import Archive


_SUFFIX = ".npy"
_EMPTY_ZIP = b"PK\5\6" + bytes(18)
_CHECKED_AT_OPEN = 1 * KIB  # jobs check only a member that they mostly read, and a small one is mostly header
_PICKLE_CHECKED_AT_OPEN = 1 * MIB  # a larger one is likely to be mostly arrays


def sniff(source: Input) -> bool:
    if source.archive is None:
        return source.head == _EMPTY_ZIP
    return any(map(_is_named_as_array, source.archive.names))


def _is_named_as_array(member: str) -> bool:
    """When macOS zips, it adds a shadow of each file under the same extension."""
    return member.endswith(_SUFFIX) and not member.startswith("__MACOSX/")


def read(source: Input) -> Checkpoint:
    return read_checkpoint(source, "npz", contents)


def contents(source: Input, steps: limits.Budget) -> Contents:
    if (archive := source.archive) is None:
        return Contents()
    entries, notes, others = [], [], []
    for member in archive.names:
        if found := _read_member(archive, member, steps):
            entries += found[0]
            notes += found[1]
        elif not member.endswith("/"):
            others.append(member)
    return Contents(entries, notes + other_members(archive, others, "arrays") + around_zip(archive))


def _read_member(archive: Archive, member: str, steps: limits.Budget) -> tuple[list[Entry], list[str]] | None:
    """None if it is no array. `np.load` tells that by content, whatever the name."""
    name, path, is_array = member.removesuffix(_SUFFIX), archive.storage.path, _is_named_as_array(member)
    try:
        with parsing(path):
            content = archive.open(member)
            if starts_array(content):
                is_array = True
                entries, notes = read_arrays(content, name, steps)
                is_pickle = isinstance(entries[0][1], Pickle)
                largest = _PICKLE_CHECKED_AT_OPEN if is_pickle else _CHECKED_AT_OPEN
                if content.size <= largest and (checked := checked_under(content)):
                    checked.check()
                return entries, notes
        problem = FormatError(f"the zip member {member!r} doesn't start as an .npy file does")
    except FormatError as error:
        problem = error
    return ([(name, unreadable(problem, path))], []) if is_array else None


def _name_problem(name: str, checkpoint: Checkpoint) -> str | None:
    if "\0" in name:
        return "zip readers end a name at a NUL"
    if "\\" in name:
        return "zip readers may turn a backslash into a slash"
    if name.endswith(_SUFFIX) and (shorter := name.removesuffix(_SUFFIX)) in checkpoint:
        return f"np.load would give the tensor {shorter!r} for it"
    try:
        length = len(name.encode()) + len(_SUFFIX)
    except UnicodeEncodeError:
        return "it is not valid Unicode"
    return f"a zip member's name has at most {LONGEST_NAME:,} bytes" if length > LONGEST_NAME else None


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "NumPy", NUMPY_DTYPES)
    for name in checkpoint:
        if problem := _name_problem(name, checkpoint):
            raise ArgumentError(
                f"{checkpoint.where}an .npz file can't hold the name {name!r:.200}: {problem}. "
                f"Change it with --rename, or leave the tensor out with --exclude."
            )
    arrays = [(encode_header(tensor), tensor) for tensor in checkpoint.values()]
    sizes = (len(header) + tensor.nbytes for header, tensor in arrays)
    layout = ZipLayout(zip((name + _SUFFIX for name in checkpoint), sizes, strict=True))

    def seal(crcs: Sequence[int]) -> Iterable[tuple[int, bytes]]:
        pairs = zip(arrays, crcs, strict=True)
        return layout.headers([crc32_combine(crc32(header), crc, tensor.nbytes) for (header, tensor), crc in pairs])

    placed = list(zip(layout.offsets, arrays, strict=True))
    literals = [(offset, header) for offset, (header, _) in placed]
    payloads = [(offset + len(header), tensor) for offset, (header, tensor) in placed]
    return FilePlan(layout.size, literals, payloads, metadata_left_out(checkpoint, "an .npz file"), seal)
