"""What a publication to an object store is about to do, kept in its draft so that a later run can finish it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.storage.remote.store import Stat

NAME = ".journal.json"


class Journal(NamedTuple):
    request: str | None  # equal for runs of the same command
    sizes: dict[str, int]  # of the new files, in the order in which they are placed
    removed: list[str]  # the old files that go first, in that order
    before: dict[str, str]  # the version of every file in the folders that receive new ones

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decoded(cls, data: bytes) -> Journal | None:
        try:
            return cls(**json.loads(data))
        except (ValueError, TypeError):
            return None

    def written_since(self, files: Mapping[str, Stat]) -> list[str]:
        """Of the folder's files now, those that are new or changed, and that finishing would replace or clash with."""
        related = (name for name in files if name in self.sizes or ".safetensors" in name)
        return [name for name in related if files[name].version != self.before.get(name)]

    def is_begun(self, files: Mapping[str, Stat]) -> bool:
        return bool(self.written_since(files)) or any(name not in files for name in self.removed)
