"""Where a file is: a local path, or a URL or an archive's member that behaves like one."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorsmith.errors import ArgumentTypeError
from tensorsmith.storage.base import Storage
from tensorsmith.storage.hidden import is_placeholder
from tensorsmith.storage.local import LocalFile

if TYPE_CHECKING:
    from tensorsmith.storage.virtual import VirtualPath

Place: TypeAlias = "Path | VirtualPath"
PathLike: TypeAlias = "str | os.PathLike[str] | VirtualPath"

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


class MemberUse(NamedTuple):
    """A scope's record that it opened an archive's member. The member itself closes with its archive."""

    path: Place

    def close(self) -> None:
        pass


def as_place(given: PathLike) -> Place:
    if isinstance(given, str) and _URL.match(given) and not given.startswith("file://"):
        from tensorsmith.storage.remote import parse_url

        return parse_url(given)
    if isinstance(given, str | os.PathLike):
        return Path(os.path.expanduser(os.fspath(given).removeprefix("file://")))
    if not hasattr(given, "denial"):  # as a VirtualPath has, which most jobs needn't import
        raise ArgumentTypeError(
            f"expected a path or a URL, not {type(given).__name__}. "
            f"For bytes there is decode(), and for tensors in memory save() and assert_close()."
        )
    return given


def portable(given: PathLike) -> Place:
    """The same place for a process in another folder, or on another machine, now or later."""
    place = as_place(given)
    return place.absolute() if isinstance(place, Path) else place


def names_in(folder: Place) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not (isinstance(path, Path) and is_placeholder(path)))


def open_file(place: Place) -> Storage:
    return LocalFile(place) if isinstance(place, Path) else place.open()
