"""One of four processes that save ShardedTensors with torch's FSDP1: `write_fsdp1_ranks.py FOLDER RANK`."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_tensor import Shard
from torch.distributed._shard.sharding_spec import ShardMetadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel.fsdp import _chunk_tensor
from write_shards import WORLD, model

MATRIX = torch.arange(48.0).reshape(8, 6)


def state_of(kind, **options):
    policy = ModuleWrapPolicy({nn.LayerNorm})
    wrapped = FullyShardedDataParallel(model(), device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)
    with FullyShardedDataParallel.state_dict_type(wrapped, kind):
        return wrapped.state_dict()


def chunked(tensor, group):
    return _create_chunk_sharded_tensor(tensor, group.rank(), group.size(), 1, group)


def in_boxes(rank):
    """Cut along both axes, with two shards on rank 0 and none on rank 3."""
    corners = [[(0, 0), (4, 3)], [(4, 0)], [(0, 3)], []][rank]
    shards = [
        Shard(
            MATRIX[row : row + 4, column : column + 3].clone(), ShardMetadata([row, column], [4, 3], f"rank:{rank}/cpu")
        )
        for row, column in corners
    ]
    return sharded_tensor.init_from_local_shards(shards, *MATRIX.shape)


def main(folder, rank):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=WORLD)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    data, inner = grid["data"].get_group(), grid["tensor"].get_group()
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "process_group": (inner, data)}
    tied = chunked(MATRIX.bfloat16(), dist.group.WORLD)
    parallel = chunked(MATRIX, inner)
    states = {
        "sharded": state_of(StateDictType.SHARDED_STATE_DICT),
        "hybrid": state_of(StateDictType.SHARDED_STATE_DICT, **hybrid),
        "local": state_of(StateDictType.LOCAL_STATE_DICT),
        "loose": {
            "model": {"tied": [tied, tied], "boxes": in_boxes(rank), "empty": chunked(MATRIX[:0], dist.group.WORLD)},
            "parallel": _chunk_tensor(parallel, data.rank(), data.size(), 1, data),
            "step": 3,
        },
        "experts": {"experts": chunked(MATRIX + rank // 2, inner), "same": chunked(MATRIX, inner)},
    }
    for name, state in states.items():
        (folder / name).mkdir(exist_ok=True)
        torch.save(state, folder / name / f"model_world_size_{WORLD}_rank_{rank}.pt")
    (folder / "legacy").mkdir(exist_ok=True)
    torch.save(states["sharded"], folder / f"legacy/rank_{rank}.pt", _use_new_zipfile_serialization=False)
    whole = state_of(StateDictType.FULL_STATE_DICT)
    if rank == 0:
        torch.save(whole, folder / "whole.pt")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # gloo's threads can abort while the interpreter shuts down
