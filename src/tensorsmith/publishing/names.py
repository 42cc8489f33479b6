"""The names of a publication's files: relative to its folder, with forward slashes. The folder itself is ""."""

from collections.abc import Collection, Iterable
from pathlib import PurePath

from tensorsmith.errors import ArgumentError


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def subfolders_of(names: Iterable[str]) -> list[str]:
    """Every folder on the way to these files. Each comes before those inside it."""
    found = set()
    for name in names:
        while name := folder_of(name):
            found.add(name)
    return sorted(found)


def names_in_folder(folder: str, entries: Iterable[str]) -> list[str]:
    return [f"{folder}/{entry}" if folder else entry for entry in entries]


def stays_inside(name: str) -> bool:
    """Whether each part leads one step down, also as this system reads paths."""
    parts = tuple(name.split("/"))
    return ".." not in parts and PurePath(name).parts == parts


def check_names(names: Collection[str]) -> None:
    for name in names:
        if "/" in name and not stays_inside(name):
            raise ArgumentError(f"can't write {name!r}: it is not a plain path inside the output folder")
    for subfolder in subfolders_of(names):
        if subfolder in names:
            raise ArgumentError(f"can't write {subfolder!r} both as a file and as a folder")
