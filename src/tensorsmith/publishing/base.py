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
from tensorsmith.publishing.names import check_names, folder_of, names_in_folder, subfolders_of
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
    """Files that are to appear together in one folder and its subfolders.

    Names are relative to the folder, with forward slashes. `sizes` ends with the file that readers start from,
    such as an index. `family` matches the names that an earlier output may have had, which must go even if none
    of the new files has them. It is tried only in the folders that receive a new file.

    `replaced` has the files that publishing would replace or remove, as found when the publication was made.
    """

    def __init__(self, folder: Place, sizes: Mapping[str, int], *, force: bool, family: Pattern[str] | None) -> None:
        check_names(sizes)
        self.folder = folder
        self._sizes, self._force, self._family = sizes, force, family
        self._subfolders = subfolders_of(sizes)
        self._must_keep_draft = False  # whether it has the only copy of a model, old or new
        with system.explaining("write in", folder):
            self.replaced: list[str] = self._files_to_replace()

    @property
    def _is_lone_file(self) -> bool:
        """Such an output has no say over the rest of its folder, so it neither locks nor tidies that."""
        return len(self._sizes) == 1 and not self._family and not self._subfolders

    def _is_in_family(self, name: str) -> bool:
        return bool(self._family and self._family.fullmatch(name))

    def _is_entry_point(self, name: str) -> bool:
        return name == list(self._sizes)[-1]

    def _old_family(self) -> list[str]:
        """Indexes come first, so that none outlasts a shard that it names."""
        if not self._family:
            return []
        names = []
        for folder in set(map(folder_of, self._sizes)):
            names += names_in_folder(folder, self._names_in(folder))
        return sorted(filter(self._is_in_family, names), key=lambda name: (name.endswith(".json"), name), reverse=True)

    def _files_to_replace(self) -> list[str]:
        """In the order of their removal: what readers start from is first. Another writer may change them any time."""
        self._check_folders()
        last_first = list(self._sizes)[::-1]
        above_family = [name for name in last_first[:1] if not self._is_in_family(name)]  # such as model_index.json
        candidates = dict.fromkeys((*above_family, *self._old_family(), *last_first))
        names = self._existing(list(candidates))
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
        draft = self._start(job or random_name(), resume=resume)
        is_finished = False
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
    def _check_folders(self) -> None:
        """Refuse whatever stands where a folder is needed and can't serve as one."""

    @abstractmethod
    def _names_in(self, subfolder: str) -> list[str]:
        """Empty if there is no such folder yet."""

    @abstractmethod
    def _existing(self, names: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def _start(self, job: str, *, resume: bool) -> Draft: ...

    @abstractmethod
    def _publish(self, draft: Draft, request: str | None) -> None: ...

    @abstractmethod
    def _discard(self, draft: Draft) -> None: ...
