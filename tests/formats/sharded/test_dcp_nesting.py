"""`ts.load` gives back what was saved with torch.distributed.checkpoint, by torchtitan and Megatron-Core too."""

import argparse
import io
import json
import pickle
import shutil
import warnings
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from nested_objects import Training, assert_same
from oracles import assert_holds
from sharded_files import refuses
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from training_files import save_dcp

import tensorsmith as ts

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def torchs_tree(folder):
    dcp_to_torch_save(folder, folder.parent / "oracle.pt")
    return torch.load(folder.parent / "oracle.pt", weights_only=False)


def test_the_tree_is_torchs(tmp_path):
    state = {
        "model": {"a.b": torch.ones(2), "a": {"c": torch.zeros(2, 3).bfloat16()}},
        "list": [None, torch.arange(2), {"x": 1.5}, [torch.tensor(1), "text"]],
        "plain": [1, 2, (3, None)],
        "pair": (torch.arange(3), b"\xff"),
        7: {"size": torch.Size([2]), "dtype": torch.float16, "none": None},
    }
    save_dcp(folder := tmp_path / "saved", state)
    assert_same(ts.load(folder, "torch"), torchs_tree(folder))
    assert_same(ts.load(folder, "torch", root="model"), state["model"])
    ts.convert(folder, tmp_path / "out.pt", keep_nesting=True)
    assert_same(torch.load(tmp_path / "out.pt"), torchs_tree(folder))


def weights_after(run, steps):
    torch.manual_seed(0)
    return run.train(steps).model.state_dict()


@pytest.mark.parametrize("steps", [0, 3])
def test_training_goes_on_from_plain_state_dicts(tmp_path, steps):
    run, resumed = Training(0).train(steps), Training(1)
    save_dcp(tmp_path, {name: run.parts[name].state_dict() for name in ("model", "optimizer")})
    for name, state in ts.load(tmp_path, "torch").items():
        resumed.parts[name].load_state_dict(state)
    for each in (run, resumed):
        each.scheduler.milestones.clear()
    torch.testing.assert_close(weights_after(resumed, 2), weights_after(run, 2), rtol=0, atol=0)


def test_training_goes_on_from_state_dicts_by_name(tmp_path):
    run, resumed = Training(0).train(3), Training(1)
    save_dcp(tmp_path, dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True)))
    state = ts.load(tmp_path, "torch")
    set_state_dict(resumed.model, resumed.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    torch.testing.assert_close(resumed.optimizer.state_dict()["state"], run.optimizer.state_dict()["state"])
    assert resumed.optimizer.state_dict()["param_groups"] == run.optimizer.state_dict()["param_groups"]


def test_a_value_that_is_too_large_is_reported(tmp_path):
    save_dcp(tmp_path, {"w": torch.ones(1), "buffer": list(range(400_000))})
    with pytest.warns(UserWarning, match="left out the value 'buffer', which is too large"):
        assert list(ts.load(tmp_path)) == ["w"]


def test_torchtitan(tmp_path):
    run = Training(0).train(2)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    others = {
        "optimizer": get_optimizer_state_dict(run.model, run.optimizer, options=options),
        "lr_scheduler": {"last_epoch": 2, "base_lrs": [0.01], "lr_lambdas": [{}]},
        "dataloader": {"dp_rank_0": pickle.dumps({"token_buffer": [5, 6, 7] * 20}), "world_size": 1},
        "train_state": {"step": torch.tensor(2, dtype=torch.int32), "ntokens_seen": 64},
    }
    save_dcp(folder := tmp_path / "step-2", others | run.model.state_dict())
    assert_same(ts.load(folder, "torch"), torchs_tree(folder))
    assert_holds(folder, run.model.state_dict(), exclude=["optimizer.*", "train_state.*"])


# Megatron-Core

WEIGHT = "decoder.layers.mlp.linear_fc1.weight"
MOMENT = f"optimizer.state.exp_avg.{WEIGHT}"
WHOLE = torch.arange(48.0).reshape(2, 4, 6)  # of two layers
COMMON = {"args": argparse.Namespace(num_layers=2), "iteration": 7}


def flattened_ranges():
    """Of the blocks of two layers on two ranks that halve the columns, by their corners in the shape (2, 1, 2, 12)."""
    for layer, column, (start, stop) in product(range(2), range(2), [(0, 5), (5, 12)]):
        block = WHOLE[layer, :, 3 * column : 3 * column + 3].flatten()
        yield torch.Size([layer, 0, column, start]), block[start:stop].reshape(1, 1, 1, -1).clone()


def write_megatron(folder, *, has_common_file=True, real_shape=WHOLE.shape, lost=0):
    ranges = dict(list(flattened_ranges())[lost:])
    torch.save({"scale": 2.0}, extra_state := io.BytesIO())
    state = {WEIGHT: WHOLE, "decoder.layers.mlp._extra_state/shard_0_2": [extra_state]}
    state |= {} if has_common_file else {"common_state/shard_0_1": [COMMON]}
    with warnings.catch_warnings(action="ignore"):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(state | {str(corner): each for corner, each in ranges.items()}, checkpoint_id=folder, planner=planner)
    index = dcp.FileSystemReader(folder).read_metadata()
    for corner in ranges:
        properties = index.state_dict_metadata.pop(str(corner)).properties
        place = index.storage_data.pop(metadata.MetadataIndex(str(corner), [0] * 4))
        index.storage_data[metadata.MetadataIndex(MOMENT, corner)] = place
    boxes = [metadata.ChunkStorageMetadata(corner, each.shape) for corner, each in ranges.items()]
    index.state_dict_metadata[MOMENT] = metadata.TensorStorageMetadata(properties, torch.Size([2, 1, 2, 12]), boxes)
    index.mcore_data = {WEIGHT: {}, MOMENT: {"nd_reformulated_orig_global_shape": tuple(real_shape)}}
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    if has_common_file:
        torch.save(COMMON, folder / "common.pt")
    return folder


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("has_common_file", [True, False])
def test_megatron(tmp_path, has_common_file):
    folder = write_megatron(tmp_path / "saved", has_common_file=has_common_file)
    ts.convert(folder, tmp_path / "out.safetensors", verify=True)
    assert_holds(tmp_path / "out.safetensors", {WEIGHT: WHOLE, MOMENT: WHOLE})
    state = ts.load(folder)
    assert (state["iteration"], state["args"].num_layers) == (7, 2)
    assert ts.verify(folder).faults == ()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({"lost": 1}, "is missing"), ({"lost": 2}, "is missing"), ({"real_shape": (48,)}, "blocks")],
)
def test_flattened_ranges_that_do_not_fit(tmp_path, options, pattern):
    folder = write_megatron(tmp_path / "saved", **options)
    refuses(folder, f"{MOMENT}.*{pattern}")
    assert_holds(folder, {WEIGHT: WHOLE}, exclude="optimizer.*")


@pytest.mark.parametrize("name", ["weights", "model_weights"])
def test_nemos_folder(tmp_path, name):
    write_megatron(tmp_path / "run" / name)
    (tmp_path / "run/context").mkdir()
    for source in (tmp_path / "run", shutil.make_archive(tmp_path / "packed", "tar", tmp_path / "run")):
        assert_holds(source, {WEIGHT: WHOLE, MOMENT: WHOLE})


def test_a_run_opens_as_the_save_that_its_tracker_names(tmp_path):
    write_megatron(tmp_path / "iter_0000007")
    save_dcp(tmp_path / "iter_0000009", {"unfinished": torch.ones(1)})
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    assert_holds(tmp_path, {WEIGHT: WHOLE, MOMENT: WHOLE})
    assert "iter_0000009" in " ".join(ts.inspect(tmp_path)["left_out"])


@pytest.mark.parametrize(("backend", "pattern"), [("zarr", "Megatron-Core.*'zarr'"), ("torch_dist", "is missing")])
def test_the_common_file_is_never_the_model(tmp_path, backend, pattern):
    (folder := tmp_path / "saved").mkdir()
    torch.save(COMMON, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": backend}))
    refuses(folder, pattern)
    assert bool(ts.verify(folder).faults) == (backend != "zarr")


def test_a_scheduler_reaches_its_milestones(tmp_path):
    def scheduler():
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD([torch.ones(1)], 1.0), [1, 3, 3])

    dcp.save({"scheduler": scheduler().state_dict(), "w": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    assert ts.load(tmp_path, "torch")["scheduler"] == scheduler().state_dict()
