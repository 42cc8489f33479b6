"""Replacing several files of a folder and its subfolders in one step, which no single system call does.

Each name first becomes a symbolic link through `<hidden>/current`, which leads to the old files. One rename
points that at the new files, and each link is then replaced by the file that it leads to. So at every moment,
a kill included, all the names give the old content or all give the new.

Beside `current`, the hidden folder has these trees, each laid out like the folder itself:

    old     the old files
    new     the new files
    links   the old files that were symbolic links, as they were spelled
    added   a mark in each subfolder that the switch makes, so that undoing removes those and no others
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorsmith.publishing.base import random_name
from tensorsmith.publishing.names import subfolders_of
from tensorsmith.storage import system
from tensorsmith.storage.hidden import DRAFT_PREFIX, SWITCH_PREFIX, leads_into


def switch(folder: Path, old_names: Sequence[str], new: Path, new_names: Sequence[str]) -> bool:
    """`new` is a folder of the files to move in. False, with nothing changed, if links can't be made here.

    The subfolders on the way to the names must be real folders on the same file system, or missing.
    """
    hidden = folder / f"{SWITCH_PREFIX}{random_name()}"
    names = list(dict.fromkeys((*old_names, *new_names)))
    subfolders = subfolders_of(names)
    folders = [folder, *(folder / name for name in subfolders)]
    try:
        _prepare(hidden, old_names, subfolders)
    except OSError:
        shutil.rmtree(hidden, ignore_errors=True)
        return False
    try:
        os.rename(new, hidden / "new")
        for inner, _, _ in os.walk(hidden):
            system.sync(Path(inner))
        for name in subfolders:
            (folder / name).mkdir(exist_ok=True)
        for name in names:
            link = folder / name
            _set_link(link, os.path.relpath(hidden / "current" / name, link.parent), hidden)
        for each in folders:
            system.sync(each)
        _set_link(hidden / "current", "new", hidden)
    except OSError:
        with suppress(OSError):  # the links give the old files even so
            with suppress(OSError):
                os.rename(hidden / "new", new)  # for --resume
            _settle(hidden, [path for path in folders if path.is_dir()])
        raise
    with suppress(OSError):  # and now the new ones
        system.sync(hidden)
        _settle(hidden, folders)
    return True


def settle_abandoned(folder: Path) -> None:
    """Tidy up after a kill. A downloaded folder might hold a made-up switch, so no link to a folder is followed."""
    for hidden in folder.glob(f"{SWITCH_PREFIX}*"):
        with suppress(OSError):
            if hidden.is_dir() and not hidden.is_symlink():
                _settle(hidden, _folders_to_search(hidden))


def _set_link(link: Path, target: str, hidden: Path) -> None:
    spare = hidden / f"link-{random_name()}"
    os.symlink(target, spare)
    os.replace(spare, link)


def _added_mark(hidden: Path, subfolder: Path) -> Path:
    """It has the hidden folder's name, which no subfolder can have."""
    return hidden / "added" / subfolder.relative_to(hidden.parent) / hidden.name


def _prepare(hidden: Path, old_names: Sequence[str], subfolders: Sequence[str]) -> None:
    folder = hidden.parent
    (hidden / "old").mkdir(parents=True)
    for name in subfolders:
        if (folder / name).is_dir():
            (hidden / "old" / name).mkdir()
            system.copy_permissions(folder / name, hidden / "old" / name)
        else:
            _added_mark(hidden, folder / name).mkdir(parents=True)
    for name in old_names:
        path, kept = folder / name, hidden / "old" / name
        if path.is_symlink():
            kept.symlink_to(os.path.realpath(path))  # a relative one would lead elsewhere from here
            spelled = hidden / "links" / name
            spelled.parent.mkdir(parents=True, exist_ok=True)
            spelled.symlink_to(os.readlink(path))
        else:
            os.link(path, kept)
    _set_link(hidden / "current", "old", hidden)


def _folders_to_search(hidden: Path) -> list[Path]:
    """All, parents first, since a link that a kill left may have been renamed or copied, alone or with its folder."""

    def raise_if_switched(error: OSError) -> None:
        name = Path(error.filename).relative_to(hidden.parent)
        if os.path.lexists(hidden / "new" / name):  # so links that we can't see still need the hidden folder
            raise error

    folders = []
    for folder, inner, _ in os.walk(hidden.parent, onerror=raise_if_switched):
        inner[:] = [name for name in inner if not name.startswith(DRAFT_PREFIX)]
        folders.append(Path(folder))
    return folders


def _settle(hidden: Path, folders: Sequence[Path]) -> None:
    """Replace each link in these folders with what it gives now. That ends a switch, or undoes one."""
    through_current = f"{hidden.name}/current/"
    links = [path for folder in folders for path in folder.iterdir() if leads_into(path, through_current)]
    moved: dict[str, Path] = {}
    for link in sorted(links):
        name = os.readlink(link).partition(through_current)[2]
        if name in moved:
            _set_link(link, os.path.relpath(moved[name], link.parent), hidden)
        elif content := _content(hidden, name, link):
            os.replace(content, link)
            moved[name] = link
        else:
            link.unlink()
    for folder in reversed(folders):
        if _added_mark(hidden, folder).exists() and not os.listdir(folder):
            folder.rmdir()
        else:
            system.sync(folder)
    shutil.rmtree(hidden)


def _content(hidden: Path, name: str, link: Path) -> Path | None:
    """What takes the place of a link to this name. None if the current side has no such file."""
    content, spelled = hidden / "current" / name, hidden / "links" / name
    if not _holds(hidden, content):
        return None
    is_back_in_place = content.is_symlink() and link == hidden.parent / name
    return spelled if is_back_in_place and _holds(hidden, spelled) else content


def _holds(hidden: Path, path: Path) -> bool:
    """Whether the path exists, and is really inside the hidden folder. Nothing else is ever moved."""
    real_parent = Path(os.path.realpath(path.parent))
    return os.path.lexists(path) and real_parent.is_relative_to(os.path.realpath(hidden))
