"""Publishing to an object store: uploaded under a hidden prefix, then copied into place by the store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensorsmith.errors import StorageError
from tensorsmith.storage.publish import Draft, Publication, WriteAt, random_name
from tensorsmith.storage.remote.objects import ObjectStore
from tensorsmith.storage.remote.path import RemotePath
from tensorsmith.units import MIB

_SMALLEST_PART = 8 * MIB
_MOST_PARTS = 9000  # S3 takes 10,000


def _store_of(place: RemotePath) -> ObjectStore:
    if not isinstance(place.store, ObjectStore):
        raise StorageError(f"can't write to {place}: output goes to a disk or to an object store such as s3://")
    return place.store


class RemoteDraft(Draft):
    """An object appears only when its upload completes, so one that exists is whole."""

    is_sequential = True
    folder: RemotePath

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[WriteAt]:
        store, shown = _store_of(self.folder), self.folder.parent.joinpath(name).key
        with store.explaining("write", shown):
            part = max(_SMALLEST_PART, size // _MOST_PARTS)
            upload: Any = store.files.open(self.path(name).key, "wb", block_size=part, autocommit=False)

        def write_at(offset: int, data: bytes | memoryview) -> None:
            with store.explaining("write", shown):
                upload.write(bytes(offset - upload.tell()))
                upload.write(data)

        try:
            yield write_at
            write_at(size, b"")
            with store.explaining("write", shown):
                upload.close()
                upload.commit()
        except BaseException:
            with suppress(Exception):
                upload.discard()
            upload.closed = True  # or collecting it would upload what it has buffered
            raise

    def path(self, name: str) -> RemotePath:
        return self.folder / name


class RemotePublication(Publication):
    folder: RemotePath

    def _existing(self, names: Sequence[str]) -> list[str]:
        _store_of(self.folder)
        return [name for name in names if self.folder.store.stat((self.folder / name).key)]

    def check_room(self) -> None:
        """An object store has no end."""

    def _start(self, job: str, *, resume: bool) -> RemoteDraft:
        prefix = f".tensorsmith-{job[:32]}-"
        left = [name for name in self.folder.store.names(self.folder.key) if name.startswith(prefix)] if resume else []
        return RemoteDraft(self.folder / (left[0] if left else f"{prefix}{random_name()}.tmp"), self.folder)

    def _discard(self, draft: Draft) -> None:
        assert isinstance(draft, RemoteDraft)
        store, key = _store_of(self.folder), draft.folder.key
        with suppress(StorageError), store.explaining("remove", key):
            for each in store.files.find(key):
                store.files.rm_file(each)  # rm() would take a key for a glob

    def _publish(self, draft: Draft) -> None:
        """With several files the old ones go first, index first, so that the two sets never mix."""
        assert isinstance(draft, RemoteDraft)
        store, placed = _store_of(self.folder), []
        with store.explaining("write in", self.folder.key):
            replaced = self._in_the_way()
            for name in replaced if replaced != list(self._sizes) else ():
                store.files.rm_file((self.folder / name).key)
            try:
                for name in self._sizes:
                    store.files.cp_file(draft.path(name).key, (self.folder / name).key)
                    placed.append((self.folder / name).key)
            except BaseException:
                with suppress(Exception):
                    for key in placed:
                        store.files.rm_file(key)
                raise
