"""One of four processes that save sharded checkpoints with torch: `write_shards.py FOLDER RANK`."""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

WORLD = 4


def with_shard_order(tensor, mesh_axes):
    tensor = tensor.clone()
    tensor._spec = copy.copy(tensor._spec)
    tensor._spec.shard_order = (ShardOrderEntry(tensor_dim=0, mesh_dims=mesh_axes),)
    return tensor


def model():
    """Its lengths leave some ranks a short piece, and some none."""
    torch.manual_seed(0)
    layers = {
        "embed": nn.Embedding(13, 6),
        "up": nn.Linear(6, 12),
        "down": nn.Linear(12, 6),
        "norm": nn.LayerNorm(6),
        "gate": nn.Linear(6, 1),
        "head": nn.Linear(6, 13, bias=False),
    }
    layers["head"].weight = layers["embed"].weight
    net = nn.Sequential()
    for name, layer in layers.items():
        net.add_module(name, layer)
    net.register_buffer("count", torch.tensor(5))
    return net


def loose():
    return {
        "cube": torch.arange(105.0).reshape(3, 5, 7).bfloat16(),
        "twice": torch.arange(22).reshape(11, 2),
        "strided": torch.arange(48.0).reshape(16, 3),
        "same": torch.arange(4.0),
    }


def main(folder, rank):
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=WORLD)
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def save_ranks(name, state):
        (folder / name).mkdir(exist_ok=True)
        torch.save(state, folder / name / f"model_world_size_{WORLD}_rank_{rank}.pt")

    split = parallelize_module(model(), grid["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    states = {
        "fsdp": fully_shard(model(), mesh=line).state_dict(),
        "hsdp": fully_shard(model(), mesh=grid).state_dict(),
        "tp": fully_shard(split, mesh=grid["data"]).state_dict(),
    }
    placements = {"cube": [Shard(2), Shard(1)], "twice": [Shard(0), Shard(0)], "same": [Replicate(), Replicate()]}
    states["loose"] = {name: distribute_tensor(loose()[name], grid, each) for name, each in placements.items()}
    for name, state in states.items():
        dcp.save({"model": state}, checkpoint_id=folder / f"dcp-{name}")
    strided = distribute_tensor(loose()["strided"], line, [_StridedShard(0, split_factor=2)])
    states["loose"]["strided"] = strided
    for name, state in states.items():
        save_ranks(f"ranks-{name}", state)
    misstrided = distribute_tensor(torch.zeros(12, 2), grid, [_StridedShard(0, split_factor=3), Shard(0)])
    ordered = {"restated": states["tp"]["up.weight"], "reordered": states["loose"]["twice"], "misstrided": misstrided}
    for name, tensor in ordered.items():
        save_ranks(f"ranks-{name}", {"up.weight": with_shard_order(tensor, (1, 0))})
    save_ranks("ranks-nested", {"model": states["fsdp"], "groups": [{"betas": (0.9, 0.99)}]})

    state = {"model": states["tp"]}
    dcp.save(state, checkpoint_id=folder / "dcp-alone", use_collectives=False)
    writer = dcp.FileSystemWriter(folder / "dcp-safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    untied = {name: each.clone() for name, each in states["fsdp"].items()}  # safetensors refuses shared memory
    dcp.save({"model": untied, "step": 3}, storage_writer=writer)
    extras = {"step": 3, "pair": (torch.arange(3), "text"), "turned": torch.arange(6.0).reshape(2, 3).T}
    moments = distribute_tensor(torch.full((8, 8), 1234.5), line, [Shard(0)])
    dcp.save({**state, **extras, "optimizer": {"moments": moments}}, checkpoint_id=folder / "dcp-training")

    def save_pieces(name, state, **options):
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), **{"save_distributed": True} | options)
        dcp.save({key: each.clone() for key, each in state.items()}, storage_writer=writer)

    for name in ("fsdp", "hsdp", "tp"):
        save_pieces(f"pieces-{name}", states[name])
    floats = {name: each for name, each in states["fsdp"].items() if name != "count"}  # all that torch consolidates
    two_files = {name: 1 + name.startswith("up") for name in floats}
    save_pieces("pieces-consolidated", floats, fqn_to_index_mapping=two_files, enable_consolidation=True)
    save_pieces("pieces-overwritten", floats, save_distributed=False)
    embedding = distribute_tensor(torch.arange(24.0).reshape(8, 3), line, [Shard(0)])
    save_pieces("pieces-even", {"model.embed_tokens.weight": embedding})

    experts = torch.full((4, 2), float(rank // 2))
    on_rows = {
        name: distribute_tensor(each, grid["tensor"], [Shard(0)])
        for name, each in (("experts", experts), ("same", experts * 0))
    }
    save_ranks("ranks-experts", {**on_rows, "running_mean": torch.tensor(float(rank))})
    save_ranks("ranks-partial", {"sum": DTensor.from_local(torch.ones(2), line, [Partial()])})
    if rank == 0:
        torch.save({"model": model().state_dict(), "loose": loose()}, folder / "whole.pt")
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # gloo's threads can abort while the interpreter shuts down
