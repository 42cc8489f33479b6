"""What a publication to an object store is about to do, kept in its draft so that a later run can finish it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.storage.remote.path import Stat

NAME = ".journal.json"


class Journal(NamedTuple):
    request: str | None  # equal for runs of the same command
    sizes: dict[str, int]  # of the new files, in the order in which they are placed
    removed: list[str]  # the old files that go first, in that order
    before: dict[str, str]  # the version of every file that the folder had

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decoded(cls, data: bytes) -> Journal | None:
        try:
            return cls(**json.loads(data))
        except (ValueError, TypeError):
            return None

    def explains(self, files: Mapping[str, Stat]) -> bool:
        """Whether a folder with these files has had no other writer since. Finishing would undo that one's work."""
        return all(
            stat.version == self.before.get(name) or stat.size == self.sizes.get(name) for name, stat in files.items()
        )

    def is_begun(self, files: Mapping[str, Stat]) -> bool:
        return self.before != {name: stat.version for name, stat in files.items()}

    def is_done(self, files: Mapping[str, Stat]) -> bool:
        """Of one that is begun. The name that is placed last is also the first to be removed."""
        return next(reversed(self.sizes)) in files
