"""What a publication to an object store is about to do, kept in its draft so that a later run can finish it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.errors import StorageError
from tensorsmith.publishing.names import stays_inside
from tensorsmith.storage.remote.store import Stat

NAME = ".journal.json"
_VERSION = 1  # rises when the fields, or the steps that they stand for, change


class Journal(NamedTuple):
    request: str | None  # equal for runs of the same command
    sizes: dict[str, int]  # of the new files, in the order in which they are placed
    removed: list[str]  # the old files that go first, in that order
    before: dict[str, str]  # the version of every file in the folders that receive new ones

    def encoded(self) -> bytes:
        return json.dumps({"version": _VERSION, **self._asdict()}).encode()

    @classmethod
    def decoded(cls, data: bytes, path: str) -> Journal | None:
        """None unless we could have written it. One of another version is an error: its draft may be needed."""
        try:
            fields = json.loads(data)
            version = fields.pop("version", 1)
            if version != _VERSION:
                raise StorageError(
                    f"{path}: another release of tensorsmith left this write unfinished (journal version {version!r}, "
                    f"where this one reads {_VERSION}). Finish it with that release, or move the draft away."
                )
            journal = cls(**fields)
            names = [*journal.sizes.keys(), *journal.removed]
            return journal if all(map(stays_inside, names)) else None
        except (ValueError, TypeError, AttributeError):
            return None

    def written_since(self, files: Mapping[str, Stat]) -> list[str]:
        """The folder's files that are new or changed, and that finishing would replace, remove or clash with."""
        related = (name for name in files if name in self.sizes or name in self.removed or ".safetensors" in name)
        return [name for name in related if files[name].version != self.before.get(name)]

    def is_begun(self, files: Mapping[str, Stat]) -> bool:
        return bool(self.written_since(files)) or any(name not in files for name in self.removed)
