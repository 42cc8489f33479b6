"""Shards, and the index that lists their tensors.

The index decides. Where shards repeat a name it picks the copy, and files that it doesn't name are
not read. Where it is a folder's, `shard_sets.py` may find it stale.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorsmith import formats
from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import TensorsmithError, UnknownFormatError, UnreachableError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import archive_of
from tensorsmith.formats.names import INDEX, is_compressed_model, uncompressed
from tensorsmith.sources.source import Broken
from tensorsmith.storage import system
from tensorsmith.storage.places import Place, names_in

_MANY_TENSORS = 20_000
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")
_INDEX_KEYS = re.compile(r'\s*\{.*"(weight_map|total_size)"', re.DOTALL)


def is_index(source: Input) -> bool:
    text = source.head.decode(json.detect_encoding(source.head), "ignore")
    return bool(_INDEX_KEYS.match(text) or (INDEX.search(source.path.name) and text.lstrip().startswith("{")))


class Shards:
    """What is kept of the shards once their tensors are taken."""

    def __init__(self, home: Input) -> None:
        self._home = home  # their index or their folder
        self._origins: list[Origin] = []
        self._metadata: dict[str, str] = {}
        self.unlisted: list[str] = []  # tensors that a shard has and the index doesn't put there
        self.has_all = True  # every shard could be read
        self.has_any = False  # some shard exists
        self.has_misplaced = False  # the index puts a tensor in a shard that lacks it
        self.has_offsets = self.has_inner_pieces = False

    def tensors(self, file: str, names: list[str]) -> list[Tensor]:
        """Those that the index puts in one file. What can't be found is Broken."""
        shard = self.read(file)
        if isinstance(shard, str):
            return [_missing(shard)] * len(names)
        if unlisted := set(shard).difference(names):
            self.unlisted += [f"{name} in {file}" for name in shard if name in unlisted]
        tensors = []
        for name, tensor in zip(names, map(shard.get, names), strict=True):
            if tensor is None:
                self.has_misplaced = True
                tensor = _missing(f"the index puts it in {file}, which lacks it")
            elif type(tensor.source) is Broken:
                tensor = self.located(tensor, file)
            tensor.name = name  # the index's copy of the text, so that the shard's is freed
            tensors.append(tensor)
        return tensors

    @staticmethod
    def located(tensor: Tensor, file: str) -> Tensor:
        """If it is Broken, it says where."""
        if type(tensor.source) is not Broken:
            return tensor
        return Tensor(Broken(tensor.dtype, f"in its shard {file}, {tensor.source.problem}"), tensor.layout)

    def read(self, file: str) -> Checkpoint | str:
        """Or why it can't be read."""
        shard = self._read(file)
        if isinstance(shard, str):
            self._refuse_compressed(file)
            self.has_all = False
            return shard
        self._origins.append(shard.origin)
        self._metadata |= shard.metadata
        self.has_offsets |= partial.has_offsets(shard)
        self.has_inner_pieces |= partial.has_inner_pieces(self._home, shard)
        return shard

    def checkpoint(
        self, source: Input, tensors: Mapping[str, Tensor], files: Iterable[str], notes: list[str]
    ) -> Checkpoint:
        origins = self._origins
        return source.checkpoint(
            tensors.items(),
            self._metadata,
            origins[0].format if origins else "safetensors",
            framework=origins[0].framework if origins else None,
            folder=source.path.parent,
            shards=tuple(self._home.child(file).path for file in files),
            foreign_classes=tuple(sorted({name for origin in origins for name in origin.foreign_classes})),
            notes=(*(note for origin in origins for note in origin.notes), *notes),
        )

    @property
    def _folder(self) -> Place:
        return self._home.path if self._home.is_folder else self._home.path.parent

    @cached_property
    def _compressed_files(self) -> dict[str, str]:
        """By their names without the compression. A remote folder isn't listed for this."""
        if not (isinstance(self._folder, Path) or archive_of(self._folder)):
            return {}
        names = Input(self._folder, self._home.scope).names
        return {uncompressed(name): name for name in reversed(names) if is_compressed_model(name)}

    def _refuse_compressed(self, file: str) -> None:
        """Each would keep a decoder's window, and together they would pass the promise on memory."""
        if compressed := self._compressed_files.get(uncompressed(file)):
            raise UnknownFormatError(
                f"{self._folder}: its shards are each compressed, as {compressed} is. Decompress them first."
            )

    def _read(self, file: str) -> Checkpoint | str:
        shard = self._home.child(file)
        try:
            if not shard.exists:
                denial = None if isinstance(shard.path, Path) else shard.path.denial()
                return str(denial or f"its shard {file} is missing")
            self.has_any = True
            if shard.is_folder or is_index(shard):
                return f"its shard {file} is a folder or an index, not a file of tensors"
            return formats.read(shard)
        except (limits.LimitError, UnreachableError):
            raise
        except TensorsmithError as error:
            return str(error).removesuffix(".")


def _missing(problem: str) -> Tensor:
    return Tensor(Broken(opaque("unknown"), problem), Layout((), ()))


def _names_by_file(index: Input, weight_map: Any) -> dict[str, list[str]]:
    """Also clears the map's values, each of which is a string of its own."""
    if not isinstance(weight_map, dict) or not set(map(type, weight_map.values())) <= {str}:
        raise index.error('the index has no "weight_map" of tensor names to file names')
    limits.ENTRIES.check(len(weight_map), index.path)
    names = defaultdict[str, list[str]](list)
    for name, file in weight_map.items():
        names[file].append(name)
        weight_map[name] = None
    return names


def _refuse_overwritten(index: Input, content: dict[str, Any], shards: Shards) -> None:
    """torch's HuggingFaceStorageWriter lets ranks overwrite each other's files, and then indexes the survivors."""
    if not shards.has_offsets:
        return
    promised = content.get("metadata", {}).get("total_size", 0)
    is_short = shards.has_all and sum(tensor.nbytes for tensor in content["weight_map"].values()) < promised
    if is_short or shards.has_inner_pieces:
        raise index.error(
            "its shards hold only one rank's pieces of the tensors. "
            "Ranks overwrite each other's files unless they save with save_distributed=True, so save the model again."
        )


def read_index(index: Input) -> Checkpoint:
    return read_listed(index)[0]


def read_listed(index: Input) -> tuple[Checkpoint, Shards]:
    """The weight map's values become the tensors, a shard at a time, since a second map would take megabytes."""
    content = index.json()
    tensors = content.get("weight_map")
    names_by_file = _names_by_file(index, tensors)
    if len(tensors) > _MANY_TENSORS:
        system.return_freed_memory()  # that the text took
    shards = Shards(index)
    for file, names in names_by_file.items():
        tensors.update(zip(names, shards.tensors(file, names), strict=True))
    _refuse_overwritten(index, content, shards)
    notes = [f"{some_of(shards.unlisted)}, which the index doesn't list"] if shards.unlisted else []
    return shards.checkpoint(index, tensors, names_by_file, notes), shards


def stale_shards(origin: Origin) -> list[str]:
    """Files that are named like this checkpoint's shards, but are left over from another save."""
    if origin.folder is None or origin.path is None:
        return []
    used = {path.name for path in (origin.path, *origin.shards)}
    families = {_SHARD_NUMBERS.sub("", name) for name in used}
    names = names_in(origin.folder)
    return [name for name in names if name not in used and _SHARD_NUMBERS.sub("", name) in families - {name}]
