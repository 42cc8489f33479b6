"""Publishing on a disk, by renaming."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorsmith.base.units import format_size
from tensorsmith.errors import StorageError
from tensorsmith.publishing import switch
from tensorsmith.publishing.base import Draft, Publication, WriteAt, random_name, warn_of_leftover
from tensorsmith.publishing.names import folder_of
from tensorsmith.storage import system
from tensorsmith.storage.hidden import DRAFT_PREFIX, is_placeholder

_DURABLE = "durable"
_WEIGHTS = (".safetensors", ".gguf")  # a family may also have an index, and a tokenizer's files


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
                descriptor = file.fileno()
                system.reserve(descriptor, size)
                yield lambda offset, data: system.write_at(descriptor, offset, data)
            if self.is_durable:
                system.sync(partial)
            os.replace(partial, self.path(name))


def _finished_files(draft_folder: Path) -> list[Path]:
    return [path for path in (draft_folder / "new").rglob("*") if path.is_file()]


class LocalPublication(Publication):
    folder: Path

    @property
    def _nearest_folder(self) -> Path:
        """The nearest folder that exists. The draft goes there, since renaming can't cross file systems."""
        return next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))

    def _existing_folders(self) -> list[Path]:
        """Of the folder and the subfolders that the output needs. Each comes before those inside it."""
        return [path for name in ("", *self._subfolders) if (path := self.folder / name).is_dir()]

    def _check_folders(self) -> None:
        if not self._nearest_folder.is_dir():
            raise StorageError(f"can't write in {self._nearest_folder}: it is not a folder")
        for name in self._subfolders:
            with suppress(FileNotFoundError):  # it will be made
                self._check_subfolder(self.folder / name)

    def _check_subfolder(self, path: Path) -> None:
        """A link is never followed: it may lead to a part of another model, or, in a download, anywhere."""
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            raise StorageError(
                f"can't write in {path}: it is a symbolic link, and writing through it could change another model. "
                f"Remove the link, or write to another folder."
            )
        if not stat.S_ISDIR(status.st_mode):
            raise StorageError(f"can't write in {path}: it is not a folder")
        if status.st_dev != self.folder.stat().st_dev:
            raise StorageError(
                f"can't write in {path}: it is on another file system than {self.folder}, "
                f"so their files can't change together. Write to another folder."
            )
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise StorageError(f"can't write in {path}: {os.strerror(errno.EACCES)}")

    def _names_in(self, subfolder: str) -> list[str]:
        try:
            return os.listdir(self.folder / subfolder)
        except FileNotFoundError:
            return []

    def _existing(self, names: Sequence[str]) -> list[str]:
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
            is_taken_over = resume and self._take_over(folder, (f"{prefix}{_DURABLE}", f"{prefix}{boot}"))
            try:
                self._make_draft_folders(folder)
            except BaseException:
                if not is_taken_over:
                    system.remove_folder(folder)
                raise
        return LocalDraft(folder, self.folder, is_durable=resume)

    def _take_over(self, folder: Path, prefixes: Sequence[str]) -> bool:
        """Rename the fullest of the earlier drafts with these prefixes to `folder`. False if there is none."""
        earlier = [path for prefix in prefixes for path in self._nearest_folder.glob(f"{prefix}-*.tmp")]
        if not earlier:
            return False
        fullest = max(earlier, key=lambda path: len(_finished_files(path)))
        system.sync_files(_finished_files(fullest))
        fullest.rename(folder)
        for path in folder.glob("partial-*"):
            path.unlink()
        return True

    def _make_draft_folders(self, folder: Path) -> None:
        """All of them now, so that a writer who is late can't bring a discarded draft back."""
        folder.mkdir(self._draft_mode(), exist_ok=True)
        for name in ("", *self._subfolders):
            (folder / "new" / name).mkdir(exist_ok=True)

    def _draft_mode(self) -> int:
        """Closed to whoever can't read the files that it will replace, or enter the subfolders that it writes in."""
        mode = 0o777
        needs = [(name, stat.S_IRGRP, stat.S_IROTH) for name in self._files_to_replace()]
        needs += [(name, stat.S_IXGRP, stat.S_IXOTH) for name in self._subfolders]
        for name, of_group, of_others in needs:
            with suppress(FileNotFoundError):
                old = (self.folder / name).stat().st_mode
                if not old & of_group:
                    mode &= ~stat.S_IRWXG
                if not old & of_others:
                    mode &= ~stat.S_IRWXO
        return mode

    def _keep_permissions(self, draft: LocalDraft, replaced: list[str]) -> None:
        """A file gets those of its namesake. Weights under new names get those of the old weights beside them."""
        weights = [name for name in replaced if name.endswith(_WEIGHTS) and self._is_in_family(name)]
        old_weights = {folder_of(name): name for name in weights}
        for name in self._sizes:
            if name in replaced:
                system.copy_permissions(self.folder / name, draft.path(name))
            elif self._is_in_family(name) and folder_of(name) in old_weights:
                system.copy_permissions(self.folder / old_weights[folder_of(name)], draft.path(name))
        for name in self._subfolders:  # which guard the files while a switch leads to them
            system.copy_permissions(self.folder / name, draft.path(name))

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
            with self._locked_and_settled():
                replaced = self._files_to_replace()
                if replaced and not is_synced:
                    self._sync(draft)
                self._keep_permissions(draft, replaced)
                with system.signals_deferred():
                    self._move_in(draft, replaced)
            if replaced:
                for folder in self._existing_folders():
                    system.sync(folder)

    @contextmanager
    def _locked_and_settled(self) -> Iterator[None]:
        """Subfolders too, since each may be the destination of another writer, or of one that was killed."""
        with ExitStack() as locks:
            if not self._is_lone_file:
                for folder in self._existing_folders():
                    locks.enter_context(system.locked(folder))
                for folder in self._existing_folders():
                    switch.settle_abandoned(folder)
            yield

    def _sync(self, draft: LocalDraft) -> None:
        """Old data is given up only for data that is safely on disk."""
        system.sync_files([draft.path(name) for name in self._sizes])

    def _move_in(self, draft: LocalDraft, replaced: list[str]) -> None:
        names = list(self._sizes)
        target = self.folder / names[0]
        is_one_step = len({*names, *replaced}) == 1 and target.parent.is_dir()
        if is_one_step and self._force:
            os.replace(draft.path(names[0]), target)
            return
        can_switch = not is_one_step and system.CAN_RENAME_OVER_LINKS
        is_switched = can_switch and switch.switch(self.folder, replaced, draft.path(""), names)
        if not is_switched:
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
        added = [path for name in self._subfolders if not (path := self.folder / name).exists()]
        try:
            for name in replaced:
                set_aside = draft.folder / "old" / name
                set_aside.parent.mkdir(parents=True, exist_ok=True)
                os.rename(self.folder / name, set_aside)
                done.append((self.folder / name, set_aside))
            for subfolder in added:
                subfolder.mkdir(exist_ok=True)
            for name in self._sizes:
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
                    f"that are missing there are in {draft.folder / 'old'}."
                ) from error
            for subfolder in reversed(added):
                with suppress(OSError):  # it was never made, or someone else has put a file in it
                    subfolder.rmdir()
            raise
