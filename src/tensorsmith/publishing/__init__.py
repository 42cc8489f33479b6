"""Making output appear, on a disk or in an object store."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from re import Pattern

from tensorsmith.publishing.base import Publication
from tensorsmith.storage.places import Place


def publication(
    folder: Place, sizes: Mapping[str, int], *, force: bool, family: Pattern[str] | None = None
) -> Publication:
    if isinstance(folder, Path):
        from tensorsmith.publishing.local import LocalPublication

        return LocalPublication(folder, sizes, force=force, family=family)
    from tensorsmith.publishing.remote import RemotePublication

    return RemotePublication(folder, sizes, force=force, family=family)
