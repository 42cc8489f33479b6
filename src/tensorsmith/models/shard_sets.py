"""Numbered shards whose index is missing or stale. Their names count them, so a whole set is read without it.

A set goes by its files' name with `*` for the number, as in `model-*-of-00003.safetensors`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import INDEX, visible_names
from tensorsmith.models.index import Shards
from tensorsmith.models.weights import shard_sets, weights_name, whole_name
from tensorsmith.storage.hidden import DRAFT_PREFIX

_DOWNLOADED_AS = r"\.?(.*?\.(safetensors|bin|pth?))(\..*)?"  # such as `.part` after it, or rsync's dot before it
_HUB_DOWNLOADS = ".cache/huggingface/download"


class _Set(NamedTuple):
    name: str
    files: list[str]

    @property
    def _numbers(self) -> dict[int, partial.Numbered]:
        return {shard.number: shard for shard in map(partial.as_shard, self.files) if shard}

    def problem(self) -> str | None:
        """Why it isn't shown to be whole. gpt-oss counts from 0 up to the total, so a 0 doesn't replace the last."""
        numbers = self._numbers
        total = next(iter(numbers.values())).total or 0
        limits.ENTRIES.check(total, self.name)
        digits = len(self.files[0]) - len(self.name) + 1
        if max(numbers) > total or len(numbers) < len(self.files):
            return f"the numbers of the shards {self.name!r} don't fit their count"
        lacking = [number for number in range(1, total + 1) if number not in numbers]
        names = some_of([self.name.replace("*", f"{number:0{digits}}") for number in lacking])
        if 0 in numbers and lacking == [total]:
            return f"the shards {self.name!r} count from 0, so {names} may be missing"
        return f"{names} {'is' if len(lacking) == 1 else 'are'} missing" if lacking else None


def _sets_in(folder: Input) -> list[_Set]:
    return [_Set(*each) for each in shard_sets(visible_names(folder)).items()]


def _model_key(name: str) -> object:
    """Equal for the sets and indexes of one model, whatever their format."""
    if usual := weights_name(name):
        return usual.file
    return INDEX.sub("", whole_name(name)).rpartition(".")[0]


def _sets_of_same_model(folder: Input, name: str) -> list[_Set]:
    return [each for each in _sets_in(folder) if _model_key(each.name) == _model_key(name)]


def _only_whole_set(folder: Input, sets: list[_Set], index_problem: str) -> _Set:
    """An incomplete set beside a complete one may be the newer of the two, so it isn't passed over."""
    whole = [each.name for each in sets if not each.problem()]
    for each in sets:
        if problem := each.problem():
            choice = f", or move that set away to read {some_of(whole)}" if whole else ""
            raise folder.error(
                f"{problem}, and {index_problem}. Fetch the rest{choice}. If the files here are all that there is, "
                f"name each of them as a source."
            )
    if len(sets) > 1:
        raise UnknownFormatError(
            f"{folder.path}: the folder holds several complete sets of shards, {some_of(whole, 8)}, "
            f"and {index_problem}. Move all but one out of the folder."
        )
    return sets[0]


def read_unindexed(folder: Input, name: str) -> Checkpoint:
    """`name` is that of one of the folder's sets."""
    chosen = _only_whole_set(folder, _sets_of_same_model(folder, name), "the .index.json file is missing")
    note = f"the check against an index, as there is none: the shards {chosen.name!r} were found by their names"
    return _read(folder, chosen, {}).derive(notes=[note])


def reconciled(folder: Input, index: Input, listed: Checkpoint, shards: Shards) -> Checkpoint:
    """What the folder's index lists, unless a whole set of shards shows it to be stale."""
    named = set(listed.origin.shards)
    if not shards.has_any:
        return _in_place_of_absent(folder, index, listed)
    own = next((each for each in _sets_in(folder) if named <= {folder.path / file for file in each.files}), None)
    if not shards.has_all or shards.has_offsets or own is None or own.problem():
        return listed
    if len(named) == len(own.files) and not shards.unlisted:
        return listed
    weight_map = index.json()["weight_map"]
    found = _read(folder, own, weight_map)
    # A tensor that is in none of the very files that it names was lost, as when they come from two saves.
    if any(name not in found for name in listed):
        return listed
    if added := [name for name in found if name not in listed]:
        return _noted(found, index, f"lacks {some_of(added)}")
    return _noted(found, index, "puts tensors in the wrong shards") if shards.has_misplaced else listed


def _in_place_of_absent(folder: Input, index: Input, listed: Checkpoint) -> Checkpoint:
    sets = _sets_of_same_model(folder, index.path.name)
    if all(each.problem() for each in sets) or _is_being_written(folder, (path.name for path in listed.origin.shards)):
        return listed
    chosen = _only_whole_set(folder, sets, f"{index.path.name} names other files")
    others = [name for name in folder.names if INDEX.search(name) and name != index.path.name]
    own_index = next((name for name in others if INDEX.sub("", name) == whole_name(chosen.name)), None)
    weight_map = folder.child(own_index).json().get("weight_map", {}) if own_index else {}
    found = _read(folder, chosen, weight_map)
    lacking = [name for name in listed if name not in found]
    tensors = f", and tensors that no shard has ({some_of(lacking)})" if lacking else ""
    return _noted(found, index, f"names files that aren't here{tensors}")


def _is_being_written(folder: Input, files: Iterable[str]) -> bool:
    """Whether there is any trace of the files: an index is small, so it arrives before its shards."""
    begun = {match[1] for name in folder.names if (match := re.fullmatch(_DOWNLOADED_AS, name))}
    if not begun.isdisjoint(files) or any(name.startswith(DRAFT_PREFIX) for name in folder.names):
        return True
    return ".cache" in folder.names and any(name.endswith(".incomplete") for name in folder.child(_HUB_DOWNLOADS).names)


def _noted(found: Checkpoint, index: Input, cause: str) -> Checkpoint:
    assert found.origin.path is not None
    instead = f"All of the shards {found.origin.path.name!r} were read instead"
    return found.derive(notes=[f"the stale index {index.path.name}, which {cause}. {instead}"])


def _read(folder: Input, chosen: _Set, weight_map: Mapping[str, str]) -> Checkpoint:
    """An index's `weight_map` serves only to pick among the copies of a name."""
    shards = Shards(folder)
    tensors: dict[str, Tensor] = {}
    homes: dict[str, str] = {}  # by name, the file that it is taken from
    repeated: dict[str, str] = {}  # by name, a later file that has it too
    for file in chosen.files:
        shard = shards.read(file)
        if isinstance(shard, str):
            folder_prefix = str(folder.path / "_").removesuffix("_")  # with its separator. The error names it already
            raise folder.error(f"{shard.removeprefix(folder_prefix)}.")
        for name, tensor in shard.items():
            if name in tensors:
                repeated[name] = file
            if name not in tensors or weight_map.get(name) == file:
                tensors[name], homes[name] = shards.located(tensor, file), file
    limits.ENTRIES.check(len(tensors), folder.path)
    if shards.has_offsets:
        raise folder.error(
            f"the shards {chosen.name!r} may hold only one rank's pieces, and their .index.json file is missing or "
            f"stale, which would show that. Put theirs beside them."
        )
    for name, file in repeated.items():
        if weight_map.get(name) != homes[name]:
            raise UnknownFormatError(
                f"{folder.path}: both {homes[name]} and {file} have {name!r}, and no index says which to take. "
                f"If they are one model's shards, put their .index.json file beside them."
            )
    return shards.checkpoint(Input(folder.path / chosen.name, folder.scope), tensors, chosen.files, [])
