"""Which files of a folder are the ranks' state dicts, and which ranks are missing.

verl's and accelerate's are known by their names. Any other numbered names do if the files hold ShardedTensors,
since those record which of how many ranks saved them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import WEIGHTS, model_names
from tensorsmith.formats.partial import as_rank
from tensorsmith.formats.pytorch.containers import pickle_member
from tensorsmith.formats.pytorch.rank_pieces import Process

_VERL_FILE = re.compile(r"model_world_size_(\d+)_rank_(\d+)\.pt")
_ACCELERATE_FILE = re.compile(r"(pytorch_model_fsdp(?:_0)?_rank)(\d{1,6})\.bin")
_SHARDED_TENSOR = b"torch.distributed._shard.sharded_tensor"
_SEARCHED_BYTES = 1 * MIB  # of a pickle, for that module's name


class RankFiles(NamedTuple):
    folder: Input
    found: dict[int, str]  # by the number in the name, in order
    family: str  # the name with * for the number
    world: int | None = None  # if the names give it

    def missing(self, processes: Mapping[int, Process]) -> dict[int, str]:
        """By rank. `processes` has what files record of who saved them, by their number.

        Where nothing counts the ranks, missing last ones show in the tensors, which know their whole shapes.
        """
        world, first = self.world or max(self.found) + 1, 0
        worlds = sorted({process.world for process in processes.values()})
        if len(worlds) > 1:
            raise _mixed(self.folder, worlds)
        if worlds and self.world is None:
            world, first = worlds[0], int(all(number == each.rank + 1 for number, each in processes.items()))
        limits.ENTRIES.check(world, self.folder.path)
        return {rank: self._name(first + rank) for rank in range(world) if first + rank not in self.found}

    def _name(self, number: int) -> str:
        before, _, after = self.family.partition("*")
        digits = min(map(len, self.found.values())) - len(before + after)
        is_padded = any(name != f"{before}{each}{after}" for each, name in self.found.items())
        return f"{before}{number:0{digits if is_padded else 1}}{after}"


def has_rank_files(folder: Input) -> bool:
    if any(map(_VERL_FILE.fullmatch, folder.names)):
        return True
    if any(map(_ACCELERATE_FILE.fullmatch, folder.names)):
        return all(map(_ACCELERATE_FILE.fullmatch, model_names(folder)))
    files = _numbered_files(folder)
    return files is not None and _has_sharded_tensors(folder.child(next(iter(files.found.values()))))


def find(folder: Input) -> RankFiles:
    files = _verl_files(folder) or _accelerate_files(folder) or _numbered_files(folder)
    assert files is not None
    return files


def _mixed(folder: Input, worlds: list[int]) -> FormatError:
    return folder.error(f"the folder mixes saves of {worlds[0]} and {worlds[1]} ranks. Move each to its own folder.")


def _verl_files(folder: Input) -> RankFiles | None:
    matches = [match for match in map(_VERL_FILE.fullmatch, folder.names) if match]
    if not matches:
        return None
    world, *others = sorted({int(match[1]) for match in matches})
    if others:
        raise _mixed(folder, [world, *others])
    found = dict(sorted((int(match[2]), match[0]) for match in matches))
    if max(found) >= world:
        raise folder.error(f"{found[max(found)]} can't be one of {world} ranks. Move it out of the folder.")
    return RankFiles(folder, found, f"model_world_size_{world}_rank_*.pt", world)


def _accelerate_files(folder: Input) -> RankFiles | None:
    matches = [match for match in map(_ACCELERATE_FILE.fullmatch, folder.names) if match]
    if not matches:
        return None
    if len({match[1] for match in matches}) > 1:
        raise folder.error("the folder mixes the rank files of two saves. Move each to its own folder.")
    return RankFiles(folder, dict(sorted((int(match[2]), match[0]) for match in matches)), f"{matches[0][1]}*.bin")


def _numbered_files(folder: Input) -> RankFiles | None:
    """None unless all that may be a model in the folder is one family of names."""
    if not any(WEIGHTS.search(name) and as_rank(name) for name in folder.names):
        return None
    names = model_names(folder)
    ranks = {rank: name for name in names if (rank := as_rank(name))}
    families = {rank.family for rank in ranks}
    if len(ranks) < len(names) or len(families) != 1:
        return None
    return RankFiles(folder, dict(sorted((rank.number, name) for rank, name in ranks.items())), families.pop())


def _has_sharded_tensors(file: Input) -> bool:
    if file.is_folder:
        return False
    try:
        member = None if file.archive is None else pickle_member(file.archive)
        pickle = file.archive.open(member) if file.archive is not None and member else file.storage
        return _SHARDED_TENSOR in pickle.read(0, min(pickle.size, _SEARCHED_BYTES))
    except FormatError:  # which is for whoever reads the file to report
        return False
