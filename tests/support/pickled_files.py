"""Arrays in the files that keep them in a pickle, each written by its own library."""

import warnings
from pathlib import Path

import joblib
import numpy as np


def boxed(value):
    """As an array of one object and no axes, which is what NumPy makes of a dict."""
    box = np.empty((), object)
    box[()] = value
    return box


def write_pickled_npy(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    np.save(path := folder / "weights.npy", arrays)
    return path


def write_pickled_npz(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    np.savez(path := folder / "weights.npz", **{name: boxed(array) for name, array in arrays.items()})
    return path


def write_joblib(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    joblib.dump(arrays, path := folder / "model.joblib")
    return path


def write_fsdp1(folder: Path, arrays: dict[str, np.ndarray], world: int = 4) -> Path:
    """FSDP1's own helper cuts them. It needs no communication, so this one process is each rank in turn."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def share(tensor, rank):
        if not tensor.ndim:
            return tensor
        return _create_chunk_sharded_tensor(tensor, rank, world, 1, dist.group.WORLD, torch.device("cpu"))

    (actor := folder / "actor").mkdir()
    for rank in range(world):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
        try:
            with warnings.catch_warnings(action="ignore"):  # that ShardedTensor is deprecated
                state = {name: share(torch.from_numpy(array), rank) for name, array in arrays.items()}
                torch.save(state, actor / f"model_world_size_{world}_rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
    return actor
