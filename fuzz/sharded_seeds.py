"""Small folders of training shards. torch's fake process group lets one process play each rank in turn."""

import io
import json
from contextlib import contextmanager

import safetensors.torch
import torch
import torch.distributed as dist
from target import Scene
from torch.distributed.checkpoint import FileSystemWriter, save
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

WORLD = 2


@contextmanager
def state_of(rank):
    dist.init_process_group("fake", rank=rank, world_size=WORLD, store=FakeStore())
    try:
        yield {"w": DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (WORLD,)), [Shard(1)]), "step": 3}
    finally:
        dist.destroy_process_group()


def legacy(content):
    """Not a zip, so that a mutation may change the pickle's length."""
    torch.save(content, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    return stream.getvalue()


def dcp(scratch):
    for kind in SerializationFormat:
        for rank in range(WORLD):
            with state_of(rank) as state:
                writer = FileSystemWriter(scratch / kind.name, serialization_format=kind)
                save(state, storage_writer=writer, use_collectives=False)
        files = {path.name: path.read_bytes() for path in sorted((scratch / kind.name).iterdir())}
        yield from (Scene(files, name, ".") for name in files if name.startswith("__1"))
    yield from _hugging_face_pieces()


def _hugging_face_pieces():
    files = {}
    for rank in range(WORLD):
        offsets = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, 2 * rank]}})}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        files[name] = safetensors.torch.save({"w": torch.ones(2, 2)}, offsets)
    yield Scene(files, name, ".")


def dtensor():
    files = {}
    for rank in range(WORLD):
        with state_of(rank) as state:
            files[f"model_world_size_{WORLD}_rank_{rank}.pt"] = legacy(state)
    return (Scene(files, name, ".") for name in files)


def deepspeed():
    for stage, key in ((2, "single_partition_of_fp32_groups"), (3, "fp32_flat_groups")):
        model = {
            "module": {"w": torch.ones(0 if stage == 3 else (2, 2)), "count": torch.tensor(1)},
            "buffer_names": ["count"],
            "param_shapes": [{"w": torch.Size([2, 2])}],
            "frozen_param_shapes": {"frozen": torch.Size([2])},
            "frozen_param_fragments": {"frozen": torch.ones(1 if stage == 3 else 2)},
            "shared_params": {"tied": "w"},
        }
        state = {key: [torch.ones(2)], "partition_count": WORLD, "param_alignment_paddings": [[0]]}
        files = {"latest": b"global_step1"}
        for rank in range(WORLD):
            prefix = f"zero_pp_rank_{rank}_"
            files[f"global_step1/{prefix}mp_rank_00_optim_states.pt"] = legacy({"optimizer_state_dict": state})
            files[f"global_step1/{prefix if stage == 3 else ''}mp_rank_00_model_states.pt"] = legacy(model)
        yield from (Scene(files, name, ".") for name in files)
