"""The one way that output reaches its place: written under a hidden name, then renamed.

Whatever goes wrong before the renaming, the old output is untouched and nothing is left behind.
"""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from re import Pattern
from typing import ClassVar, TypeAlias

from tensorsmith.errors import OutputExistsError, StorageError, some_of
from tensorsmith.storage import system
from tensorsmith.storage.places import Place

WriteAt: TypeAlias = Callable[[int, bytes | memoryview], None]


def warn_of_leftover(place: Place, cause: object) -> None:
    warnings.warn(f"{place} is no longer needed, but is still there, so delete it: {cause}", stacklevel=1)


def random_name() -> str:
    return os.urandom(8).hex()


@dataclass(frozen=True)
class Draft(ABC):
    """Where files wait to be published. It can be sent to other processes, and a file there is always whole."""

    folder: Place
    destination: Place
    is_durable: bool = False  # whether a file must outlast a power cut as soon as it is there
    is_sequential: ClassVar[bool] = False  # whether offsets must rise

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[WriteAt]:
        """Two writers of one name don't disturb each other."""

    @abstractmethod
    def path(self, name: str) -> Place: ...


class Publication(ABC):
    """Files that are to appear together in one folder.

    `sizes` ends with the file that readers start from, such as an index. `family` matches the names that
    an earlier output may have had, which must go even if none of the new files has them.
    """

    def __init__(self, folder: Place, sizes: Mapping[str, int], *, force: bool, family: Pattern[str] | None) -> None:
        self.folder = folder
        self._sizes, self._force, self._family = sizes, force, family
        self._must_keep_draft = False  # whether it has the only copy of a model, old or new
        with system.explaining("write in", folder):
            self._files_to_replace()

    def _is_in_family(self, name: str) -> bool:
        return bool(self._family and self._family.fullmatch(name))

    def _files_to_replace(self) -> list[str]:
        """The files to replace, starting with what readers start from. Another writer may change that at any time."""
        listed = self._names_in() if self._family else []
        relatives = sorted(filter(self._is_in_family, listed), reverse=True)
        names = self._existing(list(dict.fromkeys((*relatives, *reversed(list(self._sizes))))))
        if names and not self._force:
            raise self._exists_error(names)
        return names

    def _exists_error(self, names: Sequence[str]) -> StorageError:
        paths = [str(self.folder / name) for name in names]
        return OutputExistsError(f"the output already exists: {some_of(paths)}. Use --force to replace it.")

    @contextmanager
    def drafting(self, job: str | None = None, *, resume: bool = False, request: str | None = None) -> Iterator[Draft]:
        """Create the files inside this block. They are published if it ends without an error.

        `job` is equal only for runs that write the same bytes. With `resume`, the files that such a
        run left behind are taken over, and a failure leaves this run's behind. `request` is equal for
        runs of the same command, whatever has become of its sources.
        """
        draft, is_finished = self._start(job or random_name(), resume=resume), False
        try:
            yield draft
            self._publish(draft, request)
            is_finished = True
        finally:
            if (is_finished or not resume) and not self._must_keep_draft:
                with system.signals_deferred():
                    self._discard(draft)

    @abstractmethod
    def check_room(self) -> None: ...

    @abstractmethod
    def _names_in(self) -> list[str]:
        """Empty if there is no folder yet."""

    @abstractmethod
    def _existing(self, names: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def _start(self, job: str, *, resume: bool) -> Draft: ...

    @abstractmethod
    def _publish(self, draft: Draft, request: str | None) -> None: ...

    @abstractmethod
    def _discard(self, draft: Draft) -> None: ...
