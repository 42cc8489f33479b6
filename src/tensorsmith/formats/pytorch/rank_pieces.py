"""Tensors of which a file has only one rank's piece. Each is listed with its whole shape, and `sharded/` joins them."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.storages import dtype_in_properties, torch_dtype
from tensorsmith.sources.source import Absent


class Process(NamedTuple):
    """The one that saved a file."""

    rank: int
    world: int


class RankPiece(Absent):
    """Its `state` has the rank's piece, which must not pass for the whole. A ShardedTensor records its `process`."""

    __slots__ = ("process", "state")

    def __init__(self, dtype: DType, problem: str, state: Any, process: Process | None = None) -> None:
        super().__init__(dtype, problem)
        self.state = state
        self.process = process

    @property
    def is_dtensor(self) -> bool:
        return self.process is None


def dtensor(rebuilder: Rebuilder, arguments: tuple[Any, ...], state: Any) -> Tensor:
    """The arguments start with (class, dtype, shape)."""
    _, dtype, shape = arguments[:3]
    problem = (
        "it is a DTensor, of which this file has only one rank's piece. Open the folder that holds "
        "the files of all ranks, named model_world_size_<N>_rank_<R>.pt"
    )
    return Tensor(RankPiece(torch_dtype(dtype), problem, state), Layout.row_major(as_shape(rebuilder.integers(shape))))


def sharded_tensor(rebuilder: Rebuilder, state: Any) -> Tensor:
    """The state starts with (this rank's shards, the whole tensor's metadata, the ranks and sizes of its group)."""
    shards, metadata, group = state[:3]
    dtype = dtype_in_properties(metadata.state["tensor_properties"])
    process = Process(*as_shape((group.state["global_rank"], group.state["global_world_size"])))
    problem = (
        f"it is an FSDP1 ShardedTensor, of which this file has only rank {process.rank}'s piece. Open the folder that "
        f"holds the files of all ranks and no other model, named like model_world_size_{process.world}_rank_<R>.pt"
    )
    shape = as_shape(rebuilder.integers(metadata.state["size"]))
    return Tensor(RankPiece(dtype, problem, shards, process), Layout.row_major(shape))
