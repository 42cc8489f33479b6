"""The files that `verify` has to go through, and which of them it has done."""

from __future__ import annotations

import os
from collections.abc import Iterable

from tensorsmith.base.scope import Scope
from tensorsmith.commands.verification.listing import Folder, identity, is_checkpoint, walk
from tensorsmith.core.checkpoint import Checkpoint, files_in, members_in
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import unwrapped
from tensorsmith.models.index import stale_shards
from tensorsmith.storage.places import Place


class Inventory:
    """A file is done once a checkpoint has claimed it, by any of the links that lead to it."""

    def __init__(self, sources: Iterable[Place]) -> None:
        self.files: list[Place] = []  # that are named as sources
        self.folders: list[Folder] = []  # at or under the other sources
        self._identities: dict[str, Place] = {}  # of the files, by their paths
        self._sizes: dict[Place, int] = {}  # by identity
        self._done_files: set[Place | str] = set()  # by identity
        self._done_paths: set[str] = set()
        self._done_folders: set[str] = set()  # that one of those is directly in
        for source in sources:
            self._add_source(source)

    def _add_source(self, source: Place) -> None:
        with Scope() as scope:
            given = Input(source, scope)
            if given.is_folder:
                self.folders += self.add_folders(source)
            else:
                self.files.append(source)
                self._add_file(source, (given if given.exists else unwrapped(given)).storage.size)

    def _add_file(self, file: Place, size: int) -> None:
        self._identities[str(file)] = real = identity(file)
        self._sizes[real] = size

    def add_folders(self, top: Place) -> list[Folder]:
        """Note the files under it, and give its folders."""
        folders = list(walk(top))
        for folder in folders:
            for file, size in folder.sizes.items():
                self._add_file(file, size)
        return folders

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def is_done(self, file: Place) -> bool:
        return self._identities[str(file)] in self._done_files

    def is_entered(self, folder: Folder) -> bool:
        """Whether a checkpoint, such as its parent's, has claimed a file in it."""
        if folder.sizes:
            return any(str(file) in self._done_paths for file in folder.sizes)
        return str(folder.path) in self._done_folders  # Orbax's files have no suffix, and so aren't listed

    def claim(self, whole: Checkpoint) -> int:
        """Mark its files as done, and count the bytes of those that weren't."""
        origin, sizes = whole.origin, {file.path: file.size for file in files_in(whole)}
        sizes |= {str(member): self._sizes.get(member, 0) for member in members_in(whole)}
        if origin.folder is not None:  # they are findings of this checkpoint
            sizes |= {str(origin.folder / name): 0 for name in stale_shards(origin)}
        return sum(sizes[path] for path in self.claim_files(sizes) if is_checkpoint(path))

    def claim_files(self, paths: Iterable[str]) -> list[str]:
        """Gives those that weren't done."""
        new = []
        for path in paths:
            file = self._identities.get(path, path)
            if file not in self._done_files:
                new.append(path)
            self._done_files.add(file)
            self._done_paths.add(path)
            self._done_folders.add(os.path.dirname(path))
        return new
