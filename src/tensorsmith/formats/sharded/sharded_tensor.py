"""Where one rank's shards of an FSDP1 ShardedTensor belong.

A rank has any number of shards, each a `tensor` with `metadata` that gives its `shard_offsets` and `shard_sizes`.
Under tensor parallelism that tensor is a ShardedTensor again, whose offsets count from the outer shard's corner.
"""

from __future__ import annotations

from operator import add

from tensorsmith.base.layout import as_shape
from tensorsmith.formats.pytorch.rank_pieces import RankPiece
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.sharded.files import attributes
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.source import Absent, Broken

_STEPS_OF_A_SHARD = 20


def local_shards(whole: RankPiece, rank: int, rebuilder: Rebuilder) -> list[Piece] | Absent:
    """Those that aren't empty, or why they can't be placed."""
    pieces = []
    for shard in map(attributes, whole.state):
        rebuilder.steps.spend(_STEPS_OF_A_SHARD)
        tensor, metadata = rebuilder.tensor(shard["tensor"]), attributes(shard["metadata"])
        corner, extent = (as_shape(rebuilder.integers(metadata[key])) for key in ("shard_offsets", "shard_sizes"))
        if tensor.shape != extent or len(corner) != len(extent):
            problem = f"rank {rank} has a shard of shape {tensor.shape}, but records {extent} at {corner}"
            return Broken(whole.dtype, problem)
        if not isinstance(tensor.source, RankPiece):
            if tensor.size:
                pieces.append(Piece(corner, tensor))
            continue
        if tensor.source.is_dtensor:
            return Absent(whole.dtype, "its shards are DTensors. Save it as a full state dict")
        inner = local_shards(tensor.source, rank, rebuilder)
        if isinstance(inner, Absent):
            return inner
        pieces += [Piece(tuple(map(add, corner, piece.corner)), piece.tensor) for piece in inner]
    return pieces
