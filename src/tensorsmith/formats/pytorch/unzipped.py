"""What is left when someone unzips a `torch.save` file: `data.pkl`, with the storages in `data/` beside it."""

from __future__ import annotations

from collections.abc import KeysView

from tensorsmith.formats.base import Input
from tensorsmith.formats.names import TORCH_PICKLE
from tensorsmith.storage.archive import Archive
from tensorsmith.storage.base import Storage

_RECORDS = (TORCH_PICKLE, "constants.pkl", "byteorder")
_STORAGE_FOLDERS = ("data", "constants")
_OWN_FILES = {"version", "byteorder", ".data", ".format_version"}  # which only torch would put beside a data.pkl


class _Unzipped(Archive):
    """The folder's files as the members that they were."""

    def __init__(self, folder: Input) -> None:
        self._files = {name: folder.child(name) for name in _RECORDS if name in folder.names}
        for name in _STORAGE_FOLDERS:
            storages = Input(folder.path / name, folder.scope)
            self._files |= {f"{name}/{key}": Input(storages.path / key, folder.scope) for key in storages.names}
        self.storage, self.shadowed, self.start = self._files[TORCH_PICKLE].storage, [], 0

    @property
    def names(self) -> KeysView[str]:
        return self._files.keys()

    @property
    def end(self) -> int:
        return self.storage.size

    def open(self, name: str) -> Storage:
        return self._files[name].storage


def _is_unzipped(folder: Input) -> bool:
    """Other programs call a plain pickle `data.pkl` too, and keep it beside a `data/` of their own."""
    if TORCH_PICKLE not in folder.names:
        return False
    keys = folder.child("data").names
    return bool(_OWN_FILES.intersection(folder.names)) or (bool(keys) and all(map(str.isdigit, keys)))


def as_zip(source: Input) -> Input | None:
    """For the folder or its `data.pkl`: the file that it was. None if it never was one, or is that file already."""
    if source.archive is not None:
        return None
    folder = source if source.is_folder else Input(source.path.parent, source.scope)
    if not _is_unzipped(folder):
        return None
    archive = _Unzipped(folder)
    file = folder.with_content(archive.storage)
    file.archive = archive
    return file
