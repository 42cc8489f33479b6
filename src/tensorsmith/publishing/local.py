"""Publishing on a disk, by renaming."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tensorsmith.base.units import format_size
from tensorsmith.errors import StorageError
from tensorsmith.publishing import switch
from tensorsmith.publishing.base import Draft, Publication, WriteAt, random_name, warn_of_leftover
from tensorsmith.storage import system
from tensorsmith.storage.hidden import DRAFT_PREFIX, is_placeholder

_DURABLE = "durable"


class LocalDraft(Draft):
    """Whole files are under `new`. Others are still being written."""

    folder: Path

    def path(self, name: str) -> Path:
        return self.folder / "new" / name

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[WriteAt]:
        partial = self.folder / f"partial-{random_name()}"
        with system.explaining("write", self.destination / name):
            with open(partial, "xb", buffering=0) as file:
                system.reserve(descriptor := file.fileno(), size)
                yield lambda offset, data: system.write_at(descriptor, offset, data)
            if self.is_durable:
                system.sync(partial)
            self.path(name).parent.mkdir(exist_ok=True)
            os.replace(partial, self.path(name))


class LocalPublication(Publication):
    folder: Path

    @property
    def _nearest_folder(self) -> Path:
        """The nearest folder that exists. The draft goes there, since renaming can't cross file systems."""
        return next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))

    def _names_in(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def _existing(self, names: Sequence[str]) -> list[str]:
        if not self._nearest_folder.is_dir():
            raise StorageError(f"can't write in {self._nearest_folder}: it is not a folder")
        existing = [name for name in names if os.path.lexists(path := self.folder / name) and not is_placeholder(path)]
        for name in existing:
            with suppress(FileNotFoundError):  # a dangling link, or another writer has just removed it
                if not stat.S_ISREG((self.folder / name).stat().st_mode):
                    raise StorageError(f"can't write {self.folder / name}: it exists, and is not a regular file")
        return existing

    def check_room(self) -> None:
        needed, free = sum(self._sizes.values()), system.free_space(self._nearest_folder)
        if free is not None and needed > free:
            raise StorageError(
                f"can't write in {self.folder}: the output needs {format_size(needed)} of space, "
                f"and the disk has {format_size(free)} free"
            )

    def _start(self, job: str, *, resume: bool) -> LocalDraft:
        # Files that were never synced can be trusted only until the machine restarts.
        prefix, boot = f"{DRAFT_PREFIX}{job[:32]}-", system.boot_id()
        folder = self._nearest_folder.absolute() / f"{prefix}{_DURABLE if resume else boot}-{random_name()}.tmp"
        with system.explaining("write in", self.folder):
            left = [
                path
                for trust in (_DURABLE, boot)
                if resume
                for path in self._nearest_folder.glob(f"{prefix}{trust}-*.tmp")
            ]
            if left:
                fullest = max(left, key=lambda path: len(list(path.glob("new/*"))))
                for path in fullest.glob("new/*.*"):
                    system.sync(path)
                fullest.rename(folder)
                for path in folder.glob("partial-*"):
                    path.unlink()
            folder.mkdir(self._draft_mode(), exist_ok=True)
            (folder / "new").mkdir(exist_ok=True)
        return LocalDraft(folder, self.folder, is_durable=resume)

    def _draft_mode(self) -> int:
        """Closed to whoever can't read the files that it will replace."""
        mode = 0o777
        for name in self._files_to_replace():
            with suppress(FileNotFoundError):
                old = (self.folder / name).stat().st_mode
                mode &= ~(0 if old & stat.S_IRGRP else stat.S_IRWXG)
                mode &= ~(0 if old & stat.S_IROTH else stat.S_IRWXO)
        return mode

    def _keep_permissions(self, draft: LocalDraft, replaced: list[str]) -> None:
        """A file gets those of its namesake. Weights under new names get those of the old weights."""
        old_weights = [name for name in replaced if self._is_in_family(name) and not name.endswith(".json")]
        for name in self._sizes:
            if name in replaced:
                system.copy_permissions(self.folder / name, draft.path(name))
            elif old_weights and self._is_in_family(name):
                system.copy_permissions(self.folder / old_weights[0], draft.path(name))

    def _discard(self, draft: Draft) -> None:
        assert isinstance(draft, LocalDraft)
        system.remove_folder(draft.folder)
        if os.path.lexists(draft.folder):
            warn_of_leftover(draft.folder, "it can't be removed")

    def _publish(self, draft: Draft, request: str | None) -> None:
        assert isinstance(draft, LocalDraft)
        with system.explaining("write in", self.folder):
            is_synced = bool(self._files_to_replace())
            if is_synced:  # slow, so it comes before the lock, and Ctrl-C still works
                self._sync(draft)
            if not os.path.lexists(self.folder) and self._publish_as_new_folder(draft):
                return
            with system.locked(self.folder) if self._family else nullcontext():
                if self._family:
                    switch.settle_abandoned(self.folder)
                if (replaced := self._files_to_replace()) and not is_synced:
                    self._sync(draft)
                self._keep_permissions(draft, replaced)
                with system.signals_deferred():
                    self._move_in(draft, replaced)
            if replaced:
                system.sync(self.folder)

    def _sync(self, draft: LocalDraft) -> None:
        """Old data is given up only for data that is safely on disk."""
        for name in self._sizes:
            system.sync(draft.path(name))

    def _move_in(self, draft: LocalDraft, replaced: list[str]) -> None:
        names = list(self._sizes)
        if len(names) == 1 and (replaced == names or (self._force and not replaced)):
            os.replace(draft.path(names[0]), self.folder / names[0])
        elif not (
            len(names) + len(replaced) > 1
            and system.CAN_RENAME_OVER_LINKS
            and switch.switch(self.folder, replaced, draft.path(""), names)
        ):
            self._move_one_by_one(draft, replaced)

    def _publish_as_new_folder(self, draft: LocalDraft) -> bool:
        """False if someone else made the folder meanwhile."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(draft.folder / "new", self.folder)
        except OSError:
            if self.folder.is_dir():
                return False
            raise
        return True

    def _move_one_by_one(self, draft: LocalDraft, replaced: list[str]) -> None:
        """Move the old files out and then the new ones in, so that the two sets never mix."""
        done: list[tuple[Path, Path]] = []
        try:
            for name in replaced:
                set_aside = draft.folder / f"old-{name.replace('/', '-')}"
                os.rename(self.folder / name, set_aside)
                done.append((self.folder / name, set_aside))
            for name in self._sizes:
                (self.folder / name).parent.mkdir(exist_ok=True)
                try:
                    system.rename_unless_taken(draft.path(name), self.folder / name)
                except FileExistsError:
                    raise self._exists_error([name]) from None
                done.append((draft.path(name), self.folder / name))
        except OSError as error:
            try:
                for source, target in reversed(done):
                    os.rename(target, source)
            except OSError:
                self._must_keep_draft = True
                raise StorageError(
                    f"can't write in {self.folder}: {error.strerror or error}. Undoing failed too, so the old files "
                    f"that are missing there are in {draft.folder}, as old-*."
                ) from error
            raise
