"""Data that a reader found but doesn't list among the tensors. It is always reported, and it can be compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeGuard, TypeVar

from tensorsmith.base.units import format_size
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.base import bytes_of
from tensorsmith.storage.base import InMemory, Storage

if TYPE_CHECKING:
    from tensorsmith.storage.archive import Archive

Side = TypeVar("Side", bound=Checkpoint)

_LONGEST_TOKEN = 255  # bytes
_MOST_SHORT_VALUES = 1000
_SETTINGS = (".txt", ".json", ".yaml", ".yml", ".md")  # which often have a date


class Unlisted(str):
    """A note, as it follows "left out", that holds the data which it speaks of."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, note: str, tensors: Mapping[str, Tensor]) -> Self:
        unlisted = cls(note)
        unlisted.tensors = dict(tensors)
        return unlisted

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Notes outlive the files that they are about, in reports that may be copied or pickled."""
        return str, (str(self),)


def binary_values(values: Mapping[str, Storage]) -> list[str]:
    """The note, if one is needed, for named bytes whose meaning is unknown."""
    if not values:
        return []
    size = format_size(sum(storage.size for storage in values.values()))
    note = f"any arrays inside the binary values {some_of(list(values))} ({size}), which tensorsmith can't decode"
    short = [name for name, storage in values.items() if storage.size <= _LONGEST_TOKEN]
    if len(short) > _MOST_SHORT_VALUES:  # a vocabulary, where a tensor for each would cost far more than its bytes
        joined = b"".join(bytes([values[name].size]) + values[name].read(0, values[name].size) for name in short)
        together = InMemory(values[short[0]].path, joined)
        values = {name: storage for name, storage in values.items() if storage.size > _LONGEST_TOKEN}
        values = {**values, f"{short[0]} and the other short values": together}
    return [Unlisted.of(note, {name: bytes_of(storage) for name, storage in values.items()})]


def stray_bytes(storage: Storage, start: int, place: str) -> list[str]:
    """The note, if one is needed, for the bytes from `start` on. `place` is such as "after the last array"."""
    size = storage.size - start
    if size <= 0:
        return []
    return [Unlisted.of(f"{format_size(size)} {place}", {f"(bytes {place})": bytes_of(storage.window(start, size))})]


def around_zip(archive: Archive) -> list[str]:
    """The notes for what a file has besides its last zip, as when several were saved one after another."""
    before = stray_bytes(archive.storage.window(0, max(0, archive.start)), 0, "before the zip")
    return before + stray_bytes(archive.storage, archive.end, "after the zip")


def other_members(archive: Archive, names: Sequence[str], what: str, folder: str = "") -> list[str]:
    """The note, if one is needed, for members that are no part of the format. `folder` differs between saves."""
    members = {}
    for name in names:
        try:
            if not name.endswith(_SETTINGS):
                members[name.removeprefix(folder)] = bytes_of(archive.open(name))
        except FormatError:  # encrypted, or compressed in a way that we don't read
            continue
    return [Unlisted.of(f"what the zip holds besides {what}: {some_of(names)}", members)] if names else []


def _has_data(note: str) -> TypeGuard[Unlisted]:
    return isinstance(note, Unlisted) and bool(note.tensors)


def with_unlisted(sides: Sequence[Side]) -> list[Side]:
    """For comparing: each checkpoint with its unlisted data as tensors, provided that all of them have some.

    Converting leaves such data out, and says so. A file therefore still equals its own conversion.
    """
    if not all(any(map(_has_data, side.origin.notes)) for side in sides):
        return list(sides)
    return [_with_unlisted(side) for side in sides]


def _with_unlisted(checkpoint: Side) -> Side:
    """The notes go, and the same data as metadata, since it now counts."""
    tensors, notes = dict(checkpoint.items()), []
    for note in checkpoint.origin.notes:
        if not _has_data(note):
            notes.append(note)
            continue
        for name, tensor in note.tensors.items():
            while name in tensors:
                name += " (unlisted)"
            tensors[name] = tensor
    metadata = {key: value for key, value in checkpoint.metadata.items() if key in checkpoint or key not in tensors}
    listed = checkpoint.derive(tensors.items(), metadata)
    listed.origin = listed.origin._replace(notes=tuple(notes))
    return listed
