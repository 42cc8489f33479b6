"""FSDP1's ShardedTensors in a file for each rank come out as the full state dict has them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import assert_holds, random_array
from pickled_files import write_fsdp1
from sharded_files import refuses

import tensorsmith as ts

MATRIX = torch.arange(48.0).reshape(8, 6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp1")
    command = [sys.executable, Path(__file__).parents[2] / "support/write_fsdp1_ranks.py", folder]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(4)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture(scope="module")
def whole(saved):
    return torch.load(saved / "whole.pt")


@pytest.fixture
def renamed(saved, tmp_path):
    def renamed(name, template, first=0):
        (folder := tmp_path / name).mkdir()
        for rank in range(4):
            shutil.copy(saved / name / f"model_world_size_4_rank_{rank}.pt", folder / template.format(first + rank))
        return folder

    return renamed


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("name", ["sharded", "hybrid", "legacy"])
def test_it_equals_the_full_state_dict(saved, whole, name, tmp_path):
    ts.convert(saved / name, tmp_path / "out.safetensors", verify=True)
    assert_holds(tmp_path / "out.safetensors", whole)
    assert not ts.inspect(saved / name)["left_out"]


def test_boxes_ties_and_nesting(saved):
    tied = {f"model.tied.{number}": MATRIX.bfloat16() for number in range(2)}
    assert_holds(saved / "loose", {**tied, "model.boxes": MATRIX, "model.empty": MATRIX[:0], "parallel": MATRIX})
    with ts.open(saved / "loose") as checkpoint:
        assert (checkpoint.ties, checkpoint.metadata) == ([list(tied)], {"step": "3"})


@pytest.mark.parametrize(
    ("template", "first"),
    [
        ("model_world_size_4_rank_{}.pt", 0),
        ("pytorch_model_fsdp_0_rank{}.bin", 0),
        ("model_rank{:02}.pth", 0),
        ("part{}.pt", 1),
    ],
)
@pytest.mark.parametrize("lost", [0, 3])
def test_a_missing_rank_is_named(renamed, whole, template, first, lost):
    folder = renamed("sharded", template, first)
    assert_holds(folder, whole)
    (folder / (name := template.format(first + lost))).unlink()
    refuses(folder, rf"rank {lost} is missing \(the file '{name}'\)")


def test_a_replica_stands_in_for_a_missing_rank(renamed, whole):
    folder = renamed("hybrid", "rank{}.pt")
    (folder / "rank3.pt").unlink()
    assert_holds(folder, whole)
    assert "rank 3 is missing" in ts.inspect(folder)["left_out"][0]


def test_groups_that_differ_are_not_taken_for_replicas(saved):
    refuses(saved / "experts", "'experts'.*aren't shown to be equal")
    assert_holds(saved / "experts", {"same": MATRIX}, exclude="experts")


def test_one_file_lists_whole_shapes_and_points_to_the_folder(saved, whole):
    file = saved / "sharded/model_world_size_4_rank_1.pt"
    with ts.open(file) as checkpoint:
        assert {name: each.shape for name, each in checkpoint.items()} == {n: each.shape for n, each in whole.items()}
    refuses(file, "only rank 1's piece. Open the folder")


def test_flat_parameters_are_refused_by_name(saved):
    refuses(saved / "local", r"'_flat_param'.*LOCAL_STATE_DICT.*SHARDED_STATE_DICT\. Nor can 'norm._flat_param'\.$")


def test_saves_of_different_sizes_are_not_mixed(renamed, tmp_path):
    arrays = {"w": random_array((5, 3)), "step": np.array(3)}
    assert_holds(other := write_fsdp1(tmp_path, arrays, world=2), arrays)
    folder = renamed("sharded", "rank{}.pt")
    shutil.copy(other / "model_world_size_2_rank_1.pt", folder / "rank1.pt")
    refuses(folder, "mixes saves of 2 and 4 ranks")
