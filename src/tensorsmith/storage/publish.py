"""The one way that output reaches its place: written under a hidden name, then renamed.

Whatever goes wrong before the renaming, the old output is untouched and nothing is left behind.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorsmith.errors import StorageError, some_of
from tensorsmith.storage import system
from tensorsmith.units import format_size


class OutputFile:
    """A new file that takes writes at any offset, from any thread."""

    def __init__(self, path: Path, size: int, final_path: Path) -> None:
        self._final_path = final_path
        with system.explaining("write", final_path):
            path.parent.mkdir(exist_ok=True)
            self._file = open(path, "xb", buffering=0)  # noqa: SIM115 - close() closes it
            try:
                system.reserve(self._file.fileno(), size)
            except OSError:
                self._file.close()
                raise

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        try:
            system.write_at(self._file.fileno(), offset, data)
        except OSError as error:
            raise system.failure("write", self._final_path, error) from error

    def close(self) -> None:
        with system.explaining("write", self._final_path):
            self._file.close()


class Publication:
    """Files that are to appear together in one folder.

    `sizes` ends with the file that readers start from, such as an index. `obsolete` names files of
    an earlier output that must go although none of the new ones has their name.
    """

    def __init__(self, folder: Path, sizes: Mapping[str, int], *, force: bool, obsolete: Sequence[str] = ()) -> None:
        self.folder = folder
        self._sizes = sizes
        # In the order of removal: what readers start from goes first.
        self._replaced = [name for name in (*obsolete, *reversed(list(sizes))) if os.path.lexists(folder / name)]
        # The draft goes in the nearest folder that exists, since renaming can't cross file systems.
        self._base = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        self._draft = self._base / f".tensorsmith-{os.urandom(6).hex()}.tmp"
        self._check(force)

    def _check(self, force: bool) -> None:
        if not self._base.is_dir():
            raise StorageError(f"can't write in {self._base}: it is not a folder")
        for name in self._replaced:
            if (path := self.folder / name).exists() and not path.is_file():
                raise StorageError(f"can't write {path}: it exists, and is not a regular file")
        if self._replaced and not force:
            raise self._taken(self._replaced)
        needed, free = sum(self._sizes.values()), system.free_space(self._base)
        if free is not None and needed > free:
            raise StorageError(
                f"can't write in {self.folder}: the output needs {format_size(needed)} of space, "
                f"and the disk has {format_size(free)} free"
            )

    def _taken(self, names: Sequence[str]) -> StorageError:
        paths = [str(self.folder / name) for name in names]
        return StorageError(f"the output already exists: {some_of(paths)}. Use --force to replace it.")

    def draft_path(self, name: str) -> Path:
        return self._draft / "new" / name

    def create(self, name: str) -> OutputFile:
        return OutputFile(self.draft_path(name), self._sizes[name], self.folder / name)

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Create the files inside this block. They are published if it ends without an error."""
        try:
            with system.explaining("write in", self.folder):
                (self._draft / "new").mkdir(parents=True)
            yield
            with system.explaining("write in", self.folder):
                self._publish()
        finally:
            with system.signals_deferred():
                shutil.rmtree(self._draft, ignore_errors=True)

    def _publish(self) -> None:
        if self._replaced:  # old data is given up only for data that is safely on disk
            for name in self._sizes:
                system.sync(self.draft_path(name))
        with system.signals_deferred():
            if self._base != self.folder and self._publish_as_new_folder():
                return
            if len(self._sizes) == 1 and self._replaced == list(self._sizes):
                os.replace(self.draft_path(self._replaced[0]), self.folder / self._replaced[0])
            else:
                self._publish_one_by_one()
        if self._replaced:
            system.sync(self.folder)

    def _publish_as_new_folder(self) -> bool:
        """False if someone else made the folder meanwhile."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(self._draft / "new", self.folder)
        except OSError:
            if self.folder.is_dir():
                return False
            raise
        return True

    def _publish_one_by_one(self) -> None:
        """Move the old files out and then the new ones in, so that the two sets never mix."""
        done: list[tuple[Path, Path]] = []
        try:
            for name in self._replaced:
                set_aside = self._draft / f"old-{name.replace('/', '-')}"
                os.rename(self.folder / name, set_aside)
                done.append((self.folder / name, set_aside))
            for name in self._sizes:
                (self.folder / name).parent.mkdir(exist_ok=True)
                try:
                    system.rename_unless_taken(self.draft_path(name), self.folder / name)
                except FileExistsError:
                    raise self._taken([name]) from None
                done.append((self.draft_path(name), self.folder / name))
        except OSError:
            for source, target in reversed(done):
                with suppress(OSError):
                    os.rename(target, source)
            raise
