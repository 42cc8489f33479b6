"""Shards, and the index that lists their tensors.

The index decides. Where shards repeat a name it picks the copy, and files that it doesn't name are
not read.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from tensorsmith import formats
from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import TensorsmithError, UnreachableError, some_of
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import INDEX
from tensorsmith.sources.source import Broken
from tensorsmith.storage.places import names_in

_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")
_INDEX_KEYS = re.compile(r'\s*\{.*"(weight_map|total_size)"', re.DOTALL)


def is_index(source: Input) -> bool:
    text = source.head.decode(json.detect_encoding(source.head), "ignore")
    return bool(_INDEX_KEYS.match(text) or (INDEX.search(source.path.name) and text.lstrip().startswith("{")))


def _refuse_overwritten(index: Input, content: dict[str, Any], shards: list[Checkpoint], *, has_all: bool) -> None:
    """torch's HuggingFaceStorageWriter lets ranks overwrite each other's files, and then indexes the survivors."""
    if not any(map(partial.has_offsets, shards)):
        return
    promised = content.get("metadata", {}).get("total_size", 0)
    is_short = has_all and sum(shard.nbytes for shard in shards) < promised
    if is_short or any(partial.has_inner_pieces(index, shard) for shard in shards):
        raise index.error(
            "its shards hold only one rank's pieces of the tensors. "
            "Ranks overwrite each other's files unless they save with save_distributed=True, so save the model again."
        )


def read_index(index: Input) -> Checkpoint:
    content = index.json()
    weight_map = content.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise index.error('the index has no "weight_map" of tensor names to file names')
    limits.ENTRIES.check(len(weight_map), index.path)
    shards: dict[str, Checkpoint] = {}
    problems: dict[str, str] = {}
    files = {file: index.child(file) for file in dict.fromkeys(weight_map.values())}
    for file, shard in files.items():
        try:
            if not shard.exists:
                denial = None if isinstance(shard.path, Path) else shard.path.denial()
                problems[file] = str(denial or f"its shard {file} is missing")
            elif shard.is_folder or is_index(shard):
                problems[file] = f"its shard {file} is a folder or an index, not a file of tensors"
            else:
                shards[file] = formats.read(shard)
        except (limits.LimitError, UnreachableError):
            raise
        except TensorsmithError as error:
            problems[file] = str(error).removesuffix(".")
    _refuse_overwritten(index, content, list(shards.values()), has_all=not problems)

    def find(name: str, file: str) -> Tensor:
        if file in shards and name in shards[file]:
            tensor = shards[file][name]
            if isinstance(tensor.source, Broken):
                return Tensor(Broken(tensor.dtype, f"in its shard {file}, {tensor.source.problem}"), tensor.layout)
            return tensor
        problem = problems.get(file, f"the index puts it in {file}, which lacks it")
        return Tensor(Broken(opaque("unknown"), problem), Layout((), ()))

    origins = [shard.origin for shard in shards.values()]
    unlisted = [f"{name} in {file}" for file, shard in shards.items() for name in shard if weight_map.get(name) != file]
    notes = [note for origin in origins for note in origin.notes]
    return index.checkpoint(
        ((name, find(name, file)) for name, file in weight_map.items()),
        {key: value for shard in shards.values() for key, value in shard.metadata.items()},
        origins[0].format if origins else "safetensors",
        framework=origins[0].framework if origins else None,
        folder=index.path.parent,
        shards=tuple(shard.path for shard in files.values()),
        foreign_classes=tuple(sorted({name for origin in origins for name in origin.foreign_classes})),
        notes=(*notes, *([f"{some_of(unlisted)}, which the index doesn't list"] if unlisted else [])),
    )


def stale_shards(origin: Origin) -> list[str]:
    """Files that are named like this checkpoint's shards, but are left over from another save."""
    if origin.folder is None or origin.path is None:
        return []
    used = {path.name for path in (origin.path, *origin.shards)}
    families = {_SHARD_NUMBERS.sub("", name) for name in used}
    names = names_in(origin.folder)
    return [name for name in names if name not in used and _SHARD_NUMBERS.sub("", name) in families - {name}]
