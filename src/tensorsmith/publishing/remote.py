"""Publishing to an object store: uploaded under a hidden prefix, then copied into place by the store.

A store changes one object at a time, so between removing the old model and placing the last new file the
folder has neither. The draft is then the only whole model. It is kept until the folder is whole again.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.passes import Advance, counted_pass
from tensorsmith.base.units import KIB, MIB
from tensorsmith.errors import StorageError, some_of
from tensorsmith.publishing import journal
from tensorsmith.publishing.base import Draft, Publication, WriteAt, random_name, warn_of_leftover
from tensorsmith.publishing.journal import Journal
from tensorsmith.publishing.names import folder_of, names_in_folder
from tensorsmith.storage import system
from tensorsmith.storage.base import Storage
from tensorsmith.storage.hidden import DRAFT_PREFIX
from tensorsmith.storage.remote.objects import ObjectStore
from tensorsmith.storage.remote.path import RemotePath
from tensorsmith.storage.remote.s3 import MOST_PARTS
from tensorsmith.storage.remote.store import Stat

_SMALLEST_PART = 8 * MIB
_SAMPLES, _SAMPLE_BYTES = 64, 4 * KIB


def _store_of(place: RemotePath) -> ObjectStore:
    if not isinstance(place.store, ObjectStore):
        raise StorageError(f"can't write to {place}: output goes to a disk or to an object store such as s3://")
    return place.store


def _files_beside(folder: RemotePath, names: Iterable[str]) -> dict[str, Stat]:
    """The files, as they are now, of each folder that one of these names is in."""
    files: dict[str, Stat] = {}
    for subfolder in sorted(set(map(folder_of, names))):
        listed = _store_of(folder).files_in((folder / subfolder).key)
        files.update(zip(names_in_folder(subfolder, listed), listed.values(), strict=True))
    return files


def _placing(sizes: Mapping[str, int]) -> AbstractContextManager[Advance]:
    return counted_pass("Copying into place", sum(sizes.values()))


class RemoteDraft(Draft):
    """An object appears only when its upload completes, so one that exists is whole."""

    is_sequential = True
    folder: RemotePath
    destination: RemotePath

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[WriteAt]:
        store, shown = _store_of(self.folder), (self.destination / name).key
        options = {"block_size": max(_SMALLEST_PART, -(-size // MOST_PARTS)), "autocommit": False}
        upload: Any = store.request("write", shown, lambda files: files.open(self.path(name).key, "wb", **options))

        def write_at(offset: int, data: bytes | memoryview) -> None:
            store.request("write", shown, lambda _: upload.write(bytes(offset - upload.tell())))
            store.request("write", shown, lambda _: upload.write(data))

        try:
            yield write_at
            write_at(size, b"")
            store.request("write", shown, lambda _: upload.close())
            with system.signals_deferred():  # or the object could appear after the draft was removed
                store.request("write", shown, lambda _: upload.commit())
        except BaseException:
            with suppress(Exception):
                upload.discard()
            upload.closed = True  # or collecting it would upload what it has buffered
            raise

    def path(self, name: str) -> RemotePath:
        return self.folder / name

    def has(self, name: str) -> bool:
        """A refusal is an error here, and no sign of absence."""
        return self.folder.store.stat(self.path(name).key) is not None

    def place(self, name: str, size: int, advance: Advance) -> None:
        _store_of(self.folder).copy(self.path(name).key, (self.destination / name).key, size, advance)

    def remove(self) -> None:
        try:
            _store_of(self.folder).remove_folder(self.folder.key)  # the journal's name sorts first
        except StorageError as error:
            warn_of_leftover(self.folder, error)

    def write_journal(self, entries: Journal) -> None:
        """By way of a copy, so that a store which refuses copies does so while the old model is whole."""
        content, spare = entries.encoded(), f"{journal.NAME}.new"
        with self.create(spare, len(content)) as write_at:
            write_at(0, content)
        _store_of(self.folder).copy(self.path(spare).key, self.path(journal.NAME).key, len(content))

    def read_journal(self) -> Journal | None:
        if not self.has(journal.NAME):
            return None
        file = self.path(journal.NAME).open()
        limits.HEADER_BYTES.check(file.size, file.path)
        return Journal.decoded(file.read(0, file.size), file.path)

    def carry_out(self, entries: Journal) -> None:
        """The old files go first, index first, so that the two sets never mix. Doing it twice is harmless."""
        for name in entries.removed:
            _store_of(self.folder).remove((self.destination / name).key)
        with _placing(entries.sizes) as advance:
            for name, size in entries.sizes.items():
                self.place(name, size, advance)

    def is_copied_as(self, name: str) -> bool:
        """Whether the folder's file of this name is the draft's, by size and samples. A copy has another ETag."""
        if not self.has(name):
            return False
        ours, theirs = self.path(name).open(), (self.destination / name).open()
        return ours.size == theirs.size and _samples(ours) == _samples(theirs)

    @property
    def finishing_command(self) -> str:
        return f"`tensorsmith convert {self.folder}/ {self.destination}/ --force`"

    def unfinished_error(self, error: StorageError, entries: Journal) -> StorageError:
        rerun = "the same command again, with --resume to upload nothing"
        remedy = rerun if entries.request else self.finishing_command
        return StorageError(
            f"{str(error).rstrip('.')}. {self.destination} may now be incomplete, but the new model is whole in "
            f"{self.folder}, so keep that. To finish, run {remedy}."
        )


def _samples(file: Storage) -> bytearray:
    offsets = range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES))
    sizes = [min(_SAMPLE_BYTES, file.size - offset) for offset in offsets]
    samples = bytearray(sum(sizes))
    file.read_runs(offsets, sizes, memoryview(samples))
    return samples


@contextmanager
def _uninterrupted(folder: RemotePath) -> Iterator[None]:
    """Ctrl-C waits for the block. It then takes the place of the result or the error, so a warning gives that."""
    outcome = None
    try:
        with system.signals_deferred():
            try:
                yield
                outcome = f"the output in {folder} was complete before the interrupt took effect"
            except StorageError as error:
                outcome = str(error)
                raise
    except KeyboardInterrupt:
        if outcome:
            warnings.warn(outcome, stacklevel=1)
        raise


def _drafts_in(folder: RemotePath, prefix: str = DRAFT_PREFIX) -> list[RemoteDraft]:
    return [RemoteDraft(folder / name, folder) for name in folder.store.names(folder.key) if name.startswith(prefix)]


def _journaled_drafts_in(folder: RemotePath) -> list[tuple[RemoteDraft, Journal]]:
    return [(draft, entries) for draft in _drafts_in(folder) if (entries := draft.read_journal())]


def finish_interrupted(folder: RemotePath) -> Journal | None:
    """Finish a publication that stopped part-way, if there is one, and give its journal."""
    for draft, entries in _journaled_drafts_in(folder):
        files = _files_beside(folder, entries.sizes)
        if not entries.is_begun(files) or not all(map(draft.has, entries.sizes)):
            continue
        if foreign := [name for name in entries.written_since(files) if not draft.is_copied_as(name)]:
            raise StorageError(
                f"{folder}: an interrupted run left its model in {draft.folder}, and someone has written "
                f"{some_of(foreign)} since. To put that run's model in place, run {draft.finishing_command}. "
                f"To go on with the folder as it is, move the draft elsewhere, and keep it: the folder may lack "
                f"weights that only the draft has."
            )
        with _uninterrupted(folder):
            try:
                draft.carry_out(entries)
            except StorageError as error:
                raise draft.unfinished_error(error, entries) from None
            draft.remove()
        return entries
    return None


class RemotePublication(Publication):
    folder: RemotePath

    def _check_folders(self) -> None:
        """A store would take a file and a folder of one name, but readers would see only the file."""
        if files := self._existing(self._subfolders):
            raise StorageError(f"can't write in {self.folder / files[0]}: it is not a folder")

    def _names_in(self, subfolder: str) -> list[str]:
        return _store_of(self.folder).names((self.folder / subfolder).key)

    def _existing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if _store_of(self.folder).stat((self.folder / name).key)]

    def check_room(self) -> None:
        """An object store has no end."""

    def _start(self, job: str, *, resume: bool) -> RemoteDraft:
        # Found now, since one that appears later belongs to a writer who is still at work.
        self._earlier_drafts = [] if self._is_lone_file else _journaled_drafts_in(self.folder)
        prefix = f"{DRAFT_PREFIX}{job[:32]}-"
        left = _drafts_in(self.folder, prefix) if resume else []
        finished = [draft for draft, _ in self._earlier_drafts if draft in left]
        if left:
            return (finished or left)[0]
        return RemoteDraft(self.folder / f"{prefix}{random_name()}.tmp", self.folder)

    def _discard(self, draft: Draft) -> None:
        assert isinstance(draft, RemoteDraft)
        draft.remove()

    def _publish(self, draft: Draft, request: str | None) -> None:
        assert isinstance(draft, RemoteDraft)
        replaced = self._files_to_replace()
        with _uninterrupted(self.folder):
            if len({*replaced, *self._sizes}) == 1:
                ((name, size),) = self._sizes.items()
                with _placing(self._sizes) as advance:
                    draft.place(name, size, advance)  # in one step
            elif replaced:
                self._replace(draft, replaced, request)
            else:
                self._add(draft)
        self._remove_or_report_earlier_drafts(draft, request)

    def _remove_or_report_earlier_drafts(self, own: RemoteDraft, request: str | None) -> None:
        """Another command's may be the only copy of its model."""
        for draft, entries in self._earlier_drafts:
            if draft.folder == own.folder:
                continue
            if request and entries.request == request:
                draft.remove()
            else:
                message = f"{draft.folder} has the model of an earlier, interrupted write. Delete it if it isn't needed"
                warnings.warn(message, stacklevel=1)

    def _add(self, draft: RemoteDraft) -> None:
        """Where nothing is in the way, a failure is undone."""
        begun = []
        try:
            with _placing(self._sizes) as advance:
                for name, size in self._sizes.items():
                    begun.append(self.folder / name)  # beforehand, since a copy may succeed and its reply be lost
                    draft.place(name, size, advance)
        except StorageError:
            for path in reversed(begun):
                try:
                    _store_of(self.folder).remove(path.key)
                except StorageError as error:
                    warn_of_leftover(path, error)
            raise

    def _replace(self, draft: RemoteDraft, replaced: list[str], request: str | None) -> None:
        before = {name: stat.version for name, stat in _files_beside(self.folder, self._sizes).items()}
        # A config or a tokenizer is just written over.
        removed = [name for name in replaced if self._is_in_family(name) or self._is_entry_point(name)]
        entries = Journal(request, dict(self._sizes), removed, before)
        draft.write_journal(entries)
        self._must_keep_draft = True
        try:
            draft.carry_out(entries)
        except StorageError as error:
            if not self._is_untouched(entries):
                raise draft.unfinished_error(error, entries) from None
            self._must_keep_draft = False
            raise
        self._must_keep_draft = False

    def _is_untouched(self, entries: Journal) -> bool:
        with suppress(StorageError):
            return not entries.is_begun(_files_beside(self.folder, self._sizes))
        return False
