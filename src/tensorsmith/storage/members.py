"""A tar or a zip as a folder, so that whatever reads a folder reads an archive in place."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, final

from tensorsmith.base import limits
from tensorsmith.errors import StorageError
from tensorsmith.storage.allowance import Allowance
from tensorsmith.storage.base import Storage, Window
from tensorsmith.storage.tar import inner_path
from tensorsmith.storage.virtual import VirtualPath

_SHADOWS = ("__MACOSX", "._")  # of each file, which macOS adds when it packs
_STEPS_OF_A_NAME = 3


class Packed(Protocol):
    """A Tar, or a zip's Archive."""

    storage: Storage

    @property
    def names(self) -> Collection[str]: ...
    def open(self, name: str) -> Storage: ...


class _Member(Window):
    """Under a path of its own, for messages."""

    __slots__ = ()

    def __init__(self, content: Storage, path: str) -> None:
        super().__init__(content, 0, content.size)
        self.path = path

    @property
    def file_offset(self) -> None:
        return None


class Tree:
    """An archive's files and folders by key."""

    def __init__(self, archive: Packed, allowance: Allowance, depth: int) -> None:
        """`depth` counts the containers that a member is in."""
        self.archive, self.allowance, self.depth = archive, allowance, depth
        self.files: dict[str, str] = {}  # to the archive's own names
        self.folders: dict[str, set[str]] = {"": set()}
        self._opened: dict[str, Storage] = {}
        for name in archive.names:
            key = inner_path(name)
            if key and not name.endswith("/") and not any(part.startswith(_SHADOWS) for part in key.split("/")):
                self._add(key, name)

    def _add(self, key: str, name: str) -> None:
        limits.NESTING.check(key.count("/"), self.archive.storage.path)
        self.files[key] = name
        while key:
            self.allowance.steps.spend(_STEPS_OF_A_NAME + len(key) // 64)
            key, _, last = key.rpartition("/")
            self.folders.setdefault(key, set()).add(last)

    def open(self, key: str, path: str) -> Storage:
        """The same Storage each time, which keeps ties, and a stream's bookmarks."""
        if key not in self._opened:
            content = self.archive.open(self.files[key])
            self.allowance.decoded_bytes.spend(content.size)  # since a zip may deflate it
            self._opened[key] = _Member(content, path)
        return self._opened[key]


@final
@dataclass(frozen=True, repr=False)
class MemberPath(VirtualPath):
    """Shown as the archive's path with the member's after it, which is also how a user names a member."""

    tree: Tree
    key: str = ""

    def __str__(self) -> str:
        return f"{self.tree.archive.storage.path}/{self.key}" if self.key else self.tree.archive.storage.path

    __repr__ = __str__

    def at(self, key: str) -> MemberPath:
        return MemberPath(self.tree, key)

    def is_file(self) -> bool:
        return self.key in self.tree.files and not self.is_dir()

    def is_dir(self) -> bool:
        return self.key in self.tree.folders

    def iterdir(self) -> list[MemberPath]:
        return [self / name for name in self.tree.folders.get(self.key, ())]

    def open(self) -> Storage:
        if not self.is_file():
            raise StorageError(f"can't read {self}: the archive has no such file")
        return self.tree.open(self.key, str(self))
