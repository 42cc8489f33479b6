"""torch's HuggingFaceStorageWriter with `save_distributed`: safetensors files whose headers place each piece.

Nothing records the number of ranks or a tensor's whole shape, which is taken to end with its last piece.
So once any piece is known to be lost, no tensor can be trusted to be whole, and the folder is refused.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats import partial, safetensors
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.sharded.cover import assembled, broken, dtype_problem, refused
from tensorsmith.formats.sharded.files import missing_ranks, model_folder, unsupported
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.source import Broken

_FILE = r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors"  # the first two count from 1
_CONSOLIDATED = ("model.safetensors", "model.safetensors.index.json")
_EMBEDDING = "model.embed_tokens.weight"


class _File(NamedTuple):
    rank: int
    number: int  # of the output file that the tensors are meant for
    total: int

    @property
    def name(self) -> str:
        return f"shard-{self.rank + 1:05}-model-{self.number:05}-of-{self.total:05}.safetensors"


def _files(folder: Input) -> list[_File]:
    matches = (re.fullmatch(_FILE, name) for name in folder.names if name.startswith("shard-"))
    return [_File(int(match[1]) - 1, int(match[2]), int(match[3])) for match in matches if match]


def sniff(source: Input) -> bool:
    return bool(_files(source)) and not any(name in source.names for name in _CONSOLIDATED)


def _incomplete(folder: Input, cause: str) -> FormatError:
    return folder.error(f"the checkpoint is incomplete: {cause}. Copy every rank's files into the folder.")


def _absent_files(folder: Input, files: list[_File]) -> list[str]:
    """Those that a rank may have had nothing for. A rank or an output file that is absent altogether is an error."""
    total, world = files[0].total, files[-1].rank + 1
    if any(file.total != total for file in files):
        raise folder.error("the folder mixes the files of different saves. Move each to its own folder.")
    limits.ENTRIES.check(world * total, folder.path)
    ranks, numbers = {file.rank for file in files}, {file.number for file in files}
    if missing := {rank: _File(rank, 1, total).name for rank in range(world) if rank not in ranks}:
        raise _incomplete(folder, missing_ranks(missing))
    for number in range(1, total + 1):
        if number not in numbers:
            raise _incomplete(folder, f"the files shard-*-model-{number:05}-of-{total:05}.safetensors are missing")
    expected = {_File(rank, number, total) for rank in ranks for number in numbers}
    return [file.name for file in sorted(expected - set(files))]


def _read_file(file: Input) -> tuple[Checkpoint, dict[str, Shape]]:
    if file.head.startswith(b"PK\3\4"):
        raise unsupported(
            file,
            "values that aren't tensors were saved with the model, and they leave the file invalid as safetensors. "
            "Save the tensors alone, or use torch's FileSystemWriter.",
        )
    content = safetensors.read(file)
    with parsing(file.path):
        corners = partial.saved_offsets(file, content)
    for name, tensor in content.items():
        if name not in corners or len(corners[name]) != tensor.ndim:
            raise file.error(f"its header doesn't say where the piece of {name!r} belongs")
    return content, corners


def _whole_shape(pieces: list[Piece]) -> Shape:
    ends = [[start + length for start, length in zip(corner, tensor.shape, strict=True)] for corner, tensor in pieces]
    return tuple(map(max, zip(*ends, strict=False)))


def _joined(folder: Input, name: str, pieces: list[Piece], why_short: str) -> Tensor:
    dtype, shape = pieces[0].tensor.dtype, _whole_shape(pieces)
    if len(pieces) > 1 and (problem := dtype_problem(dtype)):
        return refused(dtype, shape, problem)
    tensor = assembled(dtype, shape, pieces, why_short)
    if tensor.source.problem and not any(piece.tensor.source.problem for piece in pieces):
        raise folder.error(f"{name!r} can't be joined: {tensor.source.problem}.")
    return tensor


def _require_even_cuts(folder: Input, pieces: dict[str, list[Piece]], ranks: int, why_short: str) -> None:
    """A mesh's axis divides its size. Only equal pieces are counted, since a short one shows where a tensor ends."""
    for name, found in pieces.items():
        if ranks % len(found) and len({piece.tensor.shape for piece in found}) == 1:
            raise _incomplete(folder, f"{why_short}, as {ranks} ranks can't cut {name!r} into {len(found)} pieces")


def _require_configured_size(folder: Input, config: Input, tensors: dict[str, Tensor], why_short: str) -> None:
    """A transformers config is the one witness of a whole shape, and so of missing last ranks."""
    if _EMBEDDING not in tensors:
        return
    settings, shape = config.json(), tensors[_EMBEDDING].shape
    for key, length in zip(("vocab_size", "hidden_size"), shape, strict=False):
        if isinstance(settings.get(key), int) and length < settings[key]:
            evidence = f"{_EMBEDDING!r} comes to {shape}, and config.json has {key} = {settings[key]}"
            raise _incomplete(folder, f"{why_short}, as {evidence}")


def read(source: Input) -> Checkpoint:
    files = _files(source)
    absent = _absent_files(source, files)
    boxes: dict[str, dict[tuple[Shape, Shape], Piece]] = {}  # of replicas, the first is kept
    holders: dict[str, set[int]] = {}
    metadata, notes = dict[str, str](), list[str]()
    for file in files:
        content, corners = _read_file(source.child(file.name))
        for name, tensor in content.items():
            if isinstance(tensor.source, Broken):
                tensor = broken(tensor.dtype, tensor.shape, f"in {file.name}, {tensor.source.problem}")
            boxes.setdefault(name, {}).setdefault((corners[name], tensor.shape), Piece(corners[name], tensor))
            holders.setdefault(name, set()).add(file.rank)
        metadata = content.metadata | metadata
        notes += content.origin.notes

    world = files[-1].rank + 1
    why_short = f"{some_of(absent)} or " if absent else ""
    why_short += f"rank {world} or a later one is missing"
    pieces = {name: list(found.values()) for name, found in boxes.items()}
    tensors = {name: _joined(source, name, found, why_short) for name, found in pieces.items()}
    cutting_ranks = {rank for name, found in pieces.items() if len(found) > 1 for rank in holders[name]}
    _require_even_cuts(source, pieces, len(cutting_ranks), why_short)
    if folder := model_folder(source):
        _require_configured_size(source, Input(folder / "config.json", source.scope), tensors, why_short)

    notes.append(f"the pieces of any rank missing after the {world} found: the files don't record how many there were")
    if absent:
        notes.append(f"whatever {some_of(absent)} held: either it is missing, or its rank had nothing for it")
    return source.checkpoint(
        tensors.items(),
        metadata,
        "dcp",
        framework="pt",
        folder=folder,
        shards=tuple(source.path / file.name for file in files),
        notes=tuple(notes),
    )
