"""Finding the files under a folder that are named like checkpoints, without reading them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.errors import StorageError, UnreachableError
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import INDEX, WEIGHTS, is_compressed_model, is_packed_model
from tensorsmith.storage.places import Place

_OTHER_CHECKPOINTS = re.compile(
    r"\.(pth?\.tar|pickle|pdparams|pdopt|params|ndlist|bpk|mpk|mpk\.gz|pt2|pb|data-\d+-of-\d+)$"
    r"|(^|/)checkpoint_\d+$",
    re.IGNORECASE,
)
_BESIDE_A_SAVED_MODEL = ("fingerprint.pb", "keras_metadata.pb")
_PACKAGES = "site-packages"  # where a .pth is a list of paths


class Folder(NamedTuple):
    path: Place
    sizes: dict[Place, int]  # of its files. Those that may refer to others come first
    problem: str | None = None  # why it can't be listed


def identity(path: Place) -> Place:
    """The same for all links to one file or folder."""
    try:
        return path.resolve() if isinstance(path, Path) else path
    except (OSError, RuntimeError):  # a link to itself
        return path


def is_checkpoint(name: str) -> bool:
    """An index is named after its shards, unlike `search.index.json`."""
    if name.endswith(_BESIDE_A_SAVED_MODEL):
        return False
    name = INDEX.sub("", name)
    return bool(
        WEIGHTS.search(name) or _OTHER_CHECKPOINTS.search(name) or is_compressed_model(name) or is_packed_model(name)
    )


def _size(path: Place) -> int:
    with Scope() as scope:
        try:
            return Input(path, scope).storage.size
        except StorageError:  # which is reported when the file is read
            return 0


def _list(path: Place) -> tuple[Folder, list[Place]]:
    """With its subfolders. Hidden names are left alone: they are caches, drafts and version control."""
    with Scope() as scope:
        entries = [Input(path / name, scope) for name in Input(path, scope).names if not name.startswith(".")]
        subfolders = [entry.path for entry in entries if entry.is_folder and entry.path.name != _PACKAGES]
        files = [entry.path for entry in entries if not entry.is_folder and is_checkpoint(entry.path.name)]
    files.sort(key=lambda file: not (INDEX.search(file.name) or file.suffix == ".onnx"))
    return Folder(path, {file: _size(file) for file in files}), subfolders


def walk(top: Place) -> Iterator[Folder]:
    """Each folder once, before those inside it. Links are followed, unless they lead back up."""
    real_top = identity(top)
    seen = {real_top, *(real_top.parents if isinstance(real_top, Path) else ())}
    folder, subfolders = _list(top)
    yield folder
    pending = subfolders[::-1]
    while pending:
        path = pending.pop()
        if identity(path) in seen:
            continue
        seen.add(identity(path))
        limits.ENTRIES.check(len(seen), top)
        try:
            folder, subfolders = _list(path)
        except UnreachableError:
            raise
        except StorageError as error:
            folder, subfolders = Folder(path, {}, str(error)), []
        yield folder
        pending += subfolders[::-1]
