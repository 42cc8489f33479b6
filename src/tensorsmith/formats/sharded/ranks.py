"""A state dict for each rank, of DTensors or of FSDP1's ShardedTensors.

Only placements or equal checksums say that pieces are replicas. Plain tensors are buffers, and are rank 0's.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.names import TRAINING_STATE_NOTE
from tensorsmith.formats.pytorch import portable
from tensorsmith.formats.pytorch.embedded import Embedder
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.formats.pytorch.rank_pieces import Process, RankPiece
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.sharded import rank_files, sharded_tensor
from tensorsmith.formats.sharded.cover import assembled, broken, dtype_problem, refused
from tensorsmith.formats.sharded.files import Loader, missing_ranks, model_folder, unsupported, zip_member_of
from tensorsmith.formats.sharded.placements import Placed, placed
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.sources.view import View, tie_key

_OTHER_STATE = re.compile(r"(optim|extra_state)_world_size_\d+_rank_\d+\.pt")
_ON_SEVERAL_MESHES = (
    "groups of ranks hold it on separate meshes with values that aren't shown to be equal, as in expert parallelism, "
    "and the files don't say how those fit together. Export the model with the framework that trained it"
)
_FLAT_PARAMETER = re.compile(r"(.*\.)?_?flat_param")
_FLATTENED = (
    "it is a flat parameter of FSDP1's LOCAL_STATE_DICT, and only the model knows the names and shapes of the weights "
    "in it. Load it into the model, and save that with FULL_STATE_DICT or SHARDED_STATE_DICT"
)


class _FlatParameter(Absent):
    __slots__ = ()

    remedy = ""  # without these, nothing is left of the model


@dataclass
class _Entry:
    """What the ranks have given so far under one name."""

    first: Tensor  # without data, if it is split
    pieces: dict[tuple[Shape, Shape], Piece] | None = None  # None for a plain tensor
    failure: Absent | None = None
    fingerprints: dict[Shape | None, Hashable] = field(default_factory=dict)  # of the pieces at each place
    varies: bool = False  # whether a plain tensor differs between ranks

    def add_pieces(self, found: list[Placed], rank: int) -> None:
        assert self.pieces is not None
        for place, pieces in found:
            # Two ranks at one place are in different groups, and nothing that they record says that they are replicas.
            fingerprints = tuple(_fingerprint(piece.tensor) or rank for piece in pieces)
            if self.fingerprints.setdefault(place, fingerprints) != fingerprints:
                self.failure = Absent(self.first.dtype, _ON_SEVERAL_MESHES)
            for piece in pieces:
                if damage := piece.tensor.source.problem:
                    self.failure = Broken(self.first.dtype, f"on rank {rank}, {damage}")
                self.pieces.setdefault((piece.corner, piece.tensor.shape), piece)


def sniff(source: Input) -> bool:
    return rank_files.has_rank_files(source)


def read(source: Input) -> Checkpoint:
    files = rank_files.find(source)
    found = files.found
    loader, entries = Loader(), dict[str, _Entry]()
    metadata, notes = dict[str, str](), dict[str, None]()
    processes: dict[int, Process] = {}
    notes_on_values: list[str] = []
    for rank, name in found.items():
        with parsing(source.path / name):
            rebuilder = rebuilder_for(str(source.path / name))
            content = flatten(loader.load(source.child(name)), rebuilder)
            # By way of a Checkpoint, which marks clashes.
            for key, tensor in source.checkpoint(content.named_tensors(), {}, "dtensor").items():
                _add(entries, key, tensor, rank, rebuilder)
                if isinstance(tensor.source, RankPiece) and tensor.source.process:
                    processes[rank] = tensor.source.process
        metadata = content.metadata | metadata
        notes |= dict.fromkeys(content.notes)
        notes_on_values += content.notes_on_values
    missing = files.missing(processes)
    is_plain = all(entry.pieces is None and not entry.first.source.problem for entry in entries.values())
    if is_plain and files.world != 1:
        cause = (
            f"the ranks' files {some_of(list(found.values()))} hold no DTensors or ShardedTensors, so nothing says how "
            f"their tensors fit together. If each has the whole model, open one of them."
        )
        raise source.error(f"{missing_ranks(missing)}, and {cause}") if missing else unsupported(source, cause)
    if missing:
        notes[f"whatever only a missing rank has: {missing_ranks(missing)}"] = None
    if varying := [name for name, entry in entries.items() if entry.varies]:
        notes[f"the values of {some_of(varying)} on ranks other than 0, which differ"] = None
    if others := [name for name in source.names if _OTHER_STATE.fullmatch(name)]:
        notes[f"{TRAINING_STATE_NOTE} {some_of(others, 1)}"] = None
    return source.checkpoint(
        _merged(entries, missing),
        portable(metadata),
        "dtensor",
        framework="pt",
        folder=model_folder(source),
        shards=tuple(source.path / name for name in (*found.values(), *others)),
        metadata_in_tree=True,
        foreign_classes=loader.foreign_classes,
        nested=partial(_nested, source.child(found[min(found)])),
        notes=tuple(notes),
        notes_on_values=tuple(notes_on_values),
    )


def _nested(file: Input) -> object:
    """The first rank's object, whose names stand for the whole tensors."""
    from tensorsmith.formats.pytorch.nested import tree_of

    with parsing(file.path):
        rebuilder = rebuilder_for(str(file.path))
        return tree_of(Loader().load(file), rebuilder, Embedder(rebuilder, file.scope))


def _add(entries: dict[str, _Entry], name: str, tensor: Tensor, rank: int, rebuilder: Rebuilder) -> None:
    """Keeps nothing that refers to the rank's pickle."""
    source = tensor.source
    is_split = isinstance(source, RankPiece)
    if name not in entries:
        entries[name] = _Entry(refused(tensor.dtype, tensor.shape, ""), {}) if is_split else _Entry(tensor)
    entry = entries[name]
    first = entry.first
    if (first.dtype, first.shape, entry.pieces is not None) != (tensor.dtype, tensor.shape, is_split):
        problem = f"rank {rank} has it as another kind of tensor ({tensor.dtype} {tensor.shape}) than earlier ranks do"
        entry.failure = entry.failure or Broken(first.dtype, problem)
    elif isinstance(source, RankPiece) and not entry.failure:
        found = _placed(name, tensor, source, rank, rebuilder)
        if isinstance(found, Absent):
            entry.failure = found
        else:
            entry.add_pieces(found, rank)
    elif not is_split:
        entry.varies |= _fingerprint(tensor) != _fingerprint(first)


def _placed(name: str, whole: Tensor, source: RankPiece, rank: int, rebuilder: Rebuilder) -> list[Placed] | Absent:
    if problem := dtype_problem(whole.dtype):
        return Absent(whole.dtype, problem)
    if source.is_dtensor:
        found = placed(whole, source.state, rank, rebuilder)
        return found if isinstance(found, Absent) else [found]
    if _FLAT_PARAMETER.fullmatch(name):
        return _FlatParameter(whole.dtype, _FLATTENED)
    shards = sharded_tensor.local_shards(source, rank, rebuilder)
    return shards if isinstance(shards, Absent) else [Placed(shard.corner, [shard]) for shard in shards]


def _fingerprint(tensor: View) -> Hashable:
    """Equal for copies, going by the zip's checksums so that nothing is read. None without one."""
    member = zip_member_of(tensor.source)
    return member and (member.crc, tensor.layout)


def _merged(entries: dict[str, _Entry], missing: dict[int, str]) -> Iterator[tuple[str, Tensor]]:
    why_short = missing_ranks(missing) if missing else "a rank's file is missing, or lacks its piece"
    tied: dict[Hashable, Tensor] = {}
    for name, entry in entries.items():
        dtype, shape = entry.first.dtype, entry.first.shape
        if entry.failure:
            yield name, Tensor(entry.failure, Layout.row_major(shape))
        elif entry.pieces is None:
            yield name, broken(dtype, shape, missing_ranks({0: missing[0]})) if 0 in missing else entry.first
        else:
            pieces = list(entry.pieces.values())
            key = dtype, shape, tuple((corner, tie_key(tensor)) for corner, tensor in pieces)
            if key not in tied:
                tied[key] = assembled(dtype, shape, pieces, why_short)
            yield name, tied[key]
