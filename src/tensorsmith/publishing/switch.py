"""Replacing several files of a folder in one step, which no single system call does.

Each name first becomes a symbolic link through `<hidden>/current`, which leads to the old files. One rename
points that at the new files, and each link is then replaced by the file that it leads to. So at every moment,
a kill included, all the names give the old content or all give the new.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorsmith.publishing.base import random_name
from tensorsmith.storage import system
from tensorsmith.storage.hidden import SWITCH_PREFIX, leads_into


def _set_link(link: Path, target: str, hidden: Path) -> None:
    os.symlink(target, spare := hidden / "link")
    os.replace(spare, link)


def _settle(hidden: Path) -> None:
    """Replace each link with what it gives now. That ends a switch, undoes one, or tidies up after a kill."""
    folder, moved = hidden.parent, dict[Path, Path]()
    subfolders = {folder / path.name for path in hidden.glob("*/*") if path.is_dir()}
    # Every link, since one that a kill left may have been renamed or copied.
    for link in sorted(path for each in (folder, *subfolders) for path in each.glob("*")):
        if leads_into(link, f"{hidden.name}/current/"):
            name = Path(os.readlink(link).partition(f"{hidden.name}/current/")[2])
            if name in moved:
                _set_link(link, os.path.relpath(moved[name], link.parent), hidden)
            elif ".." not in name.parts and not name.anchor and os.path.lexists(content := hidden / "current" / name):
                os.replace(content, moved.setdefault(name, link))
            else:
                link.unlink()
    system.sync(hidden.parent)
    shutil.rmtree(hidden)


def settle_abandoned(folder: Path) -> None:
    """Only what stays inside its hidden folder is touched: a downloaded folder might hold a made-up one."""
    for hidden in folder.glob(f"{SWITCH_PREFIX}*"):
        with suppress(OSError):
            folders = (path for path in (hidden, *hidden.glob("*"), *hidden.glob("*/*")) if path.is_dir())
            if all(path.resolve().is_relative_to(folder.resolve() / hidden.name) for path in folders):
                _settle(hidden)


def _prepare(hidden: Path, old_names: Sequence[str]) -> None:
    (hidden / "old").mkdir(parents=True)
    for name in old_names:
        path, kept = hidden.parent / name, hidden / "old" / name
        kept.parent.mkdir(exist_ok=True)
        if path.is_symlink():  # a relative one would lead elsewhere from here
            kept.symlink_to(os.path.realpath(path))
        else:
            os.link(path, kept)
    _set_link(hidden / "current", "old", hidden)


def switch(folder: Path, old_names: Sequence[str], new: Path, new_names: Sequence[str]) -> bool:
    """`new` is a folder of the files to move in. False, with nothing changed, if links can't be made here."""
    hidden = folder / f"{SWITCH_PREFIX}{random_name()}"
    try:
        _prepare(hidden, old_names)
    except OSError:
        shutil.rmtree(hidden, ignore_errors=True)
        return False
    try:
        os.rename(new, hidden / "new")
        for each in (hidden / "old", hidden / "new", hidden):
            system.sync(each)
        for name in dict.fromkeys((*old_names, *new_names)):
            (link := folder / name).parent.mkdir(exist_ok=True)
            _set_link(link, os.path.relpath(hidden.resolve() / "current" / name, link.parent.resolve()), hidden)
        system.sync(folder)
        _set_link(hidden / "current", "new", hidden)
    except OSError:
        with suppress(OSError):  # the links give the old files even so
            with suppress(OSError):
                os.rename(hidden / "new", new)  # for --resume
            _settle(hidden)
        raise
    with suppress(OSError):  # and now the new ones
        system.sync(hidden)
        _settle(hidden)
    return True
