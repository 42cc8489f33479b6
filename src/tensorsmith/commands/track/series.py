"""Finding the checkpoints in a run's folder, going by their names."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorsmith import formats
from tensorsmith.commands.verification.listing import is_checkpoint
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import CONTAINERS, WEIGHTS, is_training_state, model_names, visible_names
from tensorsmith.formats.tensorflow import signs
from tensorsmith.models.pipelines import component_names
from tensorsmith.storage.places import Place

# The loss in the name of a checkpoint that has diverged is `nan`.
_NUMBER = r"(?i)(?<==)-?(nan|inf)|((?<==)-)?\d+(\.\d+)?(e[-+]\d+|[kmb](?![a-z]))?"
_REMARK = r"(?i)(?<=\*)([-_](v\*|last|final|best|nan))+$"  # that a trainer adds to one save's name
_UNFINISHED = (".tmp", ".part", ".partial")
_DEEPEST_SERIES = 3  # as in lightning_logs/version_0/checkpoints


class Series(NamedTuple):
    """Checkpoints whose names differ only in their numbers."""

    members: list[Place]
    unnumbered: list[Place]  # of the same kind beside them, such as `last.ckpt`, which may state their steps
    others: list[Place]


def series_in(folder: Input) -> Series | None:
    """None for a file, or for a folder that is one checkpoint."""
    if not folder.is_folder:
        return None
    series = _series_at(folder)
    if series and len(series.members) > 1:
        return series
    if _is_one_checkpoint(folder):
        return None
    return series or _series_below(folder)


def is_stray(source: Input) -> bool:
    """Whether it is one of the other things that `run/*` stands for: a log, a config, a shard, an optimizer."""
    if not source.exists:
        return False
    if source.is_folder:
        return "*" not in _pattern(source) and not _is_one_checkpoint(source)
    is_unknown = not CONTAINERS.search(source.path.name) and not is_checkpoint(source.path.name)
    return _is_part(source.path.name) or (is_unknown and not formats.identify(source))


def _is_part(name: str) -> bool:
    is_beside_an_index = signs.is_data(name) or name.endswith(".meta")
    return bool(is_training_state(name) or partial.as_shard(name) or partial.as_rank(name) or is_beside_an_index)


def _is_one_checkpoint(folder: Input) -> bool:
    try:
        return bool(formats.identify(folder) or model_names(folder) or component_names(folder))
    except FormatError:  # in a file that only a checkpoint has
        return True


def _pattern(entry: Input) -> str:
    """Its name, with `*` for each number. The 5 of `.h5` is none."""
    name = entry.path.name
    stem = name if entry.is_folder else WEIGHTS.sub("", name)
    return re.sub(_REMARK, "", re.sub(_NUMBER, "*", stem)) + name.removeprefix(stem)


def _may_be_a_save(entry: Input) -> bool:
    name = entry.path.name
    is_named_like_one = is_checkpoint(name) or name.endswith((".index", *_UNFINISHED))
    return not _is_part(name) and (is_named_like_one or entry.is_folder or not entry.exists)  # a link may be dead


def _series_at(folder: Input) -> Series | None:
    """The longest, among the folder's own entries. A member may be empty, as after a save that was cut off."""
    groups: dict[str, list[Input]] = {}
    for entry in filter(_may_be_a_save, _entries(folder)):
        groups.setdefault(_pattern(entry), []).append(entry)
    subfolders = [entry for entries in groups.values() for entry in entries if entry.is_folder]
    groups = {
        pattern: entries
        for pattern, entries in groups.items()
        if any(not entry.is_folder or _is_one_checkpoint(entry) for entry in entries)
    }
    numbered = (pattern for pattern in groups if "*" in pattern and not pattern.endswith(_UNFINISHED))
    lengths = {pattern: len(groups[pattern]) for pattern in numbered}
    if not lengths:
        return None
    longest = [pattern for pattern, length in lengths.items() if length == max(lengths.values())]
    if len(longest) > 1 and lengths[longest[0]] > 1:
        raise ArgumentError(
            f"{folder.path} holds several series of checkpoints: {some_of(longest, 8)}. "
            f"Name one, as in {folder.path / longest[0]}"
        )
    members = groups.pop(longest[0])
    rest = [entry for entries in groups.values() for entry in entries]
    unnumbered = [entry for entry in rest if "*" not in _pattern(entry) and _kind(entry) == _kind(members[0])]
    others = [entry for entry in rest if entry not in unnumbered]
    others += [entry for entry in subfolders if _pattern(entry) != longest[0] and _has_saves(entry, longest[0])]
    return Series(_paths(members), _paths(unnumbered), _paths(others))


def _paths(entries: list[Input]) -> list[Place]:
    return list(dict.fromkeys(entry.path for entry in entries))


def _entries(folder: Input) -> list[Input]:
    return [Input(folder.path / name, folder.scope) for name in visible_names(folder)]


def _has_saves(folder: Input, pattern: str) -> bool:
    """As the folder of a resumed run has."""
    return any(_pattern(entry) == pattern for entry in _entries(folder))


def _kind(entry: Input) -> str:
    return "/" if entry.is_folder else entry.path.suffix


def _series_below(top: Input) -> Series | None:
    """The only one at the least depth that has any."""
    folders = [top]
    for _ in range(_DEEPEST_SERIES):
        folders = [entry for folder in folders for entry in _entries(folder) if entry.is_folder]
        found = {str(folder.path): series for folder in folders if (series := _series_at(folder))}
        if len(found) > 1:
            raise ArgumentError(f"{top.path} holds several runs: {some_of(list(found), 8)}. Name the one to follow.")
        if found:
            return next(iter(found.values()))
    return None
