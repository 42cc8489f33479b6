"""The files that `torch.save` writes: a pickle, and the storages that it refers to.

Zip: `<folder>/data.pkl`, each storage as `<folder>/data/<key>`, and perhaps `<folder>/byteorder`.
TorchScript adds `constants.pkl` and `constants/<key>` in the same form, and code, which we ignore.
Legacy: five pickles (magic number, version, system, the object, storage keys), then for each key an
element count and the data, which is little-endian whatever the writing machine was.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError
from tensorsmith.formats.pytorch.shortcuts import Shortcut
from tensorsmith.formats.pytorch.storages import StorageTable, TorchStorage
from tensorsmith.formats.pytorch.tensor_shortcut import tensor_shortcuts
from tensorsmith.formats.pytorch.unpickle import Pickle, unpickle
from tensorsmith.storage.base import Storage
from tensorsmith.storage.checked import checked_under

if TYPE_CHECKING:
    from tensorsmith.storage.archive import Archive

_CHECKED_AT_OPEN = 32 * MIB  # a larger pickle is mostly arrays, and is checked when they are read
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# As their names start. Those with a dot are small records such as `.format_version`.
_USUAL_MEMBERS = (
    "data/",
    "data.pkl",
    "byteorder",
    "version",
    ".",
    "code/",
    "bytecode.pkl",
    "constants",
    "traced_inputs",
)


class Saved(NamedTuple):
    pickle: Pickle
    storages: list[TorchStorage]
    constants: tuple[Any, ...] = ()  # of TorchScript's code, which has the weights there if it was frozen or traced
    trailing_bytes: int = 0  # after a stream, as when several objects were saved one after another


def pickle_member(archive: Archive) -> str | None:
    """The one shallowest `data.pkl`, leaving aside the shadow files that macOS adds when it zips."""
    found = [name for name in archive.names if name.endswith("data.pkl")]
    found = [name for name in found if name.rpartition("/")[2] == "data.pkl" and "__MACOSX" not in name]
    found.sort(key=lambda name: name.count("/"))
    if len(found) > 1 and found[0].count("/") == found[1].count("/"):
        return None  # the zip is a container of unzipped checkpoints
    return found[0] if found else None


def root_folder(archive: Archive) -> str:
    """With its slash. torch names it after the file."""
    return (pickle_member(archive) or "").removesuffix("data.pkl")


def foreign_members(archive: Archive) -> list[str]:
    """Those that `torch.save` and `torch.jit.save` don't write of their own accord."""
    folder = root_folder(archive)
    usual = (*(folder + start for start in _USUAL_MEMBERS), "__MACOSX/")
    return [name for name in archive.names if not name.startswith(usual) and not name.endswith("/")]


def load_zip(archive: Archive, steps: limits.Budget | None = None) -> Saved:
    steps = steps or limits.Budget(limits.STEPS, archive.storage.path)
    member = pickle_member(archive)
    if member is None:
        raise FormatError(f"{archive.storage.path}: the zip has no data.pkl, so it is not a PyTorch archive")
    folder = member.removesuffix("data.pkl")
    order = b"little"
    if f"{folder}byteorder" in archive.names:
        marker = archive.open(f"{folder}byteorder")
        order = marker.read(0, min(marker.size, 16))
    if order not in (b"little", b"big"):
        raise FormatError(f"{archive.storage.path}: the byte order {order!r} is unknown")
    pickle, storages = _load_member(archive, f"{folder}data", steps, big_endian=order == b"big")
    if f"{folder}constants.pkl" not in archive.names:
        return Saved(pickle, storages)
    constants, more = _load_member(archive, f"{folder}constants", steps, big_endian=order == b"big")
    return Saved(pickle, storages + more, constants.root)


def _load_member(
    archive: Archive, stem: str, steps: limits.Budget, *, big_endian: bool
) -> tuple[Pickle, list[TorchStorage]]:
    table, content = StorageTable(archive.storage.path), archive.open(f"{stem}.pkl")
    if content.size <= _CHECKED_AT_OPEN and (checked := checked_under(content)):
        checked.check()
    pickle = unpickle(content, 0, steps, table.resolve, shortcuts=tensor_shortcuts(table))
    # By the archive's own names, so that a member shares its name and doesn't keep a copy.
    folder = f"{stem}/"
    for name in archive.names:
        if name.startswith(folder) and (storage := table.by_key.get(name.removeprefix(folder))):
            storage.data = archive.open(name)
            storage.big_endian = big_endian
    return pickle, list(table.by_key.values())


def load_stream(
    file: Storage,
    steps: limits.Budget | None = None,
    memo: dict[int, Any] | None = None,
    shortcuts: Mapping[str, Shortcut] | None = None,
) -> Saved:
    """A legacy file, or else a plain pickle, which `memo` and `shortcuts` are for.

    One that is nested in another spends that one's `steps`.
    """
    steps = steps or limits.Budget(limits.STEPS, file.path)
    first = unpickle(file, 0, steps, memo=memo, shortcuts=shortcuts)
    if not (isinstance(first.root, int) and first.root == _LEGACY_MAGIC):
        return Saved(first, [], trailing_bytes=file.size - first.end)
    version = unpickle(file, first.end, steps)
    system_info = unpickle(file, version.end, steps)
    table = StorageTable(file.path)
    pickle = unpickle(file, system_info.end, steps, table.resolve, shortcuts=tensor_shortcuts(table))
    keys = unpickle(file, pickle.end, steps)
    offset = keys.end
    for key in keys.root:
        storage = table.by_key[key]
        if offset + 8 <= file.size and int.from_bytes(file.read(offset, 8), "little") != storage.size:
            raise FormatError(f"{file.path}: the file is damaged: storage {key!r} doesn't have the size that it should")
        start = min(offset + 8, file.size)
        storage.data = file.window(start, min(storage.nbytes, file.size - start))
        offset += 8 + storage.nbytes
    return Saved(pickle, list(table.by_key.values()), trailing_bytes=max(0, file.size - offset))
