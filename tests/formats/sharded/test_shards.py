"""Sharded training checkpoints come out as the whole tensors, or are refused with the cause."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_holds, assert_same, safetensors_metadata, torch_bytes
from sharded_files import refuses

import tensorsmith as ts
from tensorsmith.formats.sharded import chunks
from tensorsmith.formats.sharded.cover import assembled
from tensorsmith.sources.mosaic import Piece


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    command = [sys.executable, Path(__file__).parents[2] / "support/write_shards.py", folder]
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


@pytest.fixture(scope="session")
def whole(saved):
    return torch.load(saved / "whole.pt")


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


# torch.distributed.checkpoint


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize(
    "name", ["fsdp", "hsdp", "tp", "alone", "safetensors", "training", "tp/.metadata", "alone/__2.metadata"]
)
def test_dcp(saved, whole, name, tmp_path):
    ts.convert(saved / f"dcp-{name}", tmp_path / "out.safetensors", root="model", verify=True)
    assert_holds(tmp_path / "out.safetensors", whole["model"])


def test_views_of_a_tensor_cut_along_two_axes(saved, whole):
    with ts.open(saved / "dcp-loose", root="model") as checkpoint:
        assert checkpoint.format == "dcp"
        assert_same(checkpoint["twice"], whole["loose"]["twice"])
        assert_same(checkpoint["cube"][1:, ::2].T, whole["loose"]["cube"][1:, ::2].permute(2, 1, 0))


def test_other_values_are_metadata_or_the_tensors_they_hide(saved):
    with ts.open(saved / "dcp-training") as checkpoint:
        assert checkpoint.metadata == {"step": "3", "pair.1": "text"}
        assert_same(checkpoint["pair.0"], torch.arange(3))
        assert_same(checkpoint["turned"], torch.arange(6.0).reshape(2, 3).T)


def test_only_selected_chunks_are_opened(saved, tmp_path, monkeypatch):
    opened, load = [], chunks.Chunk._load
    monkeypatch.setattr(chunks.Chunk, "_load", lambda self: opened.append(self._name) or load(self))
    ts.inspect(saved / "dcp-training")
    assert not opened
    ts.convert(saved / "dcp-training", tmp_path / "out.safetensors", root="model")
    assert {name.partition(".")[0] for name in opened} == {"model"}


def test_a_damaged_chunk_fails_its_checksum(copy):
    file = copy("dcp-training") / "__1_0.distcp"
    file.write_bytes(file.read_bytes().replace(torch_bytes(torch.tensor([1234.5])), bytes(4), 1))
    refuses(file.parent, r"__1_0.distcp.*CRC.*optimizer.moments")
    assert [(each.kind, each.tensor) for each in ts.verify(file.parent).faults] == [("checksum", "optimizer.moments")]


@pytest.mark.parametrize(
    ("name", "file", "pattern"),
    [
        ("dcp-fsdp", "__2_0.distcp", "rank 2 is missing.*__2_0.distcp"),
        ("dcp-fsdp", ".metadata", r"\.metadata is missing"),
        ("dcp-alone", "__3.metadata", "rank 3 is missing"),
        ("ranks-fsdp", "model_world_size_4_rank_3.pt", "rank 3 is missing"),
    ],
)
def test_a_missing_file_is_named(copy, name, file, pattern):
    folder = copy(name)
    (folder / file).unlink()
    refuses(folder, pattern)


def test_dcp_refusals(copy):
    folder = copy("dcp-fsdp")
    refuses(folder / "__0_0.distcp", "Open its folder")
    os.truncate(folder / "__1_0.distcp", 100)
    refuses(folder, "__1_0.distcp is truncated")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.transform_descriptors = ["stream.zstd/1"]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refuses(folder, "zstd")


@given(st.lists(st.tuples(*[st.sampled_from([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])] * 2), max_size=4))
def test_the_cover_check_agrees_with_counting(boxes):
    counts, pieces, values = np.zeros((3, 3)), [], ts.asarray(np.ones((3, 3)))
    for (top, bottom), (left, right) in boxes:
        counts[top:bottom, left:right] += 1
        pieces.append(Piece((top, left), values[top:bottom, left:right]))
    assert (assembled(values.dtype, (3, 3), pieces).source.problem is None) == (counts == 1).all()


def test_an_overlap_that_makes_up_for_a_gap_is_found():
    values = ts.asarray(np.ones(2))
    assert "overlap" in assembled(values.dtype, (4,), [Piece((0,), values), Piece((1,), values)]).source.problem


# HuggingFaceStorageWriter


def piece(rank, number=1, total=1):
    return f"shard-{rank + 1:05}-model-{number:05}-of-{total:05}.safetensors"


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("name", ["fsdp", "hsdp", "tp"])
def test_pieces_are_joined_by_their_offsets(saved, whole, name, tmp_path):
    result = ts.convert(saved / f"pieces-{name}", output := tmp_path / "out.safetensors")
    assert_holds(output, whole["model"])
    assert safetensors_metadata(output) == {"format": "pt"}
    assert "any rank missing after the 4 found" in result.left_out[0]


def test_pieces_for_several_files_give_what_torch_consolidates(copy):
    folder, expected = copy("pieces-consolidated"), {}
    assert ts.verify(folder).verdict.endswith("of 2 checkpoints")
    for file in folder.glob("model-*"):
        expected |= {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
        file.unlink()
    (folder / "model.safetensors.index.json").unlink()
    assert_holds(folder, expected)
    assert_holds(folder / "sharded", expected)


@pytest.mark.parametrize(
    ("name", "files", "pattern"),
    [
        ("pieces-fsdp", [piece(0)], "rank 0 is missing.*shard-00001"),
        ("pieces-hsdp", [piece(1)], "rank 1 is missing.*shard-00002"),
        ("pieces-tp", [piece(3)], "rank 3 or a later one is missing"),
        ("pieces-consolidated/sharded", [piece(3, 2, 2)], "shard-00004-model-00002-of-00002.* is missing"),
        ("pieces-consolidated/sharded", [piece(rank, 2, 2) for rank in range(4)], "00002-of-00002.* are missing"),
    ],
)
def test_missing_pieces_refuse_every_tensor(copy, name, files, pattern):
    folder = copy(name)
    for file in files:
        (folder / file).unlink()
    refuses(folder, pattern)
    refuses(folder, pattern, include="norm.*")
    assert not ts.verify(folder)


def test_only_a_config_shows_that_the_last_of_even_pieces_is_missing(copy):
    folder = copy("pieces-even")
    (config := folder / "config.json").write_text(json.dumps({"vocab_size": 8, "hidden_size": 3}))
    assert_holds(folder, {"model.embed_tokens.weight": torch.arange(24.0).reshape(8, 3)})
    (folder / piece(3)).unlink()
    refuses(folder, "rank 3 or a later one is missing.*vocab_size = 8")
    config.unlink()
    assert "any rank missing after the 3 found" in ts.inspect(folder)["left_out"][0]


def test_a_truncated_file_of_pieces_is_named(copy):
    file = copy("pieces-fsdp") / piece(2)
    os.truncate(file, file.stat().st_size - 1)
    refuses(file.parent, "shard-00003.*truncated")


@pytest.mark.parametrize("rank", [0, 2])
def test_one_file_of_pieces_says_what_it_is(saved, tmp_path, rank):
    file = saved / "pieces-fsdp" / piece(rank)
    result = ts.convert(file, output := tmp_path / "out.safetensors")
    assert "only part of a sharded checkpoint" in result.left_out[0]
    assert_holds(output, safetensors.torch.load_file(file))
    assert safetensors_metadata(output) == {"format": "pt"}


def test_a_renamed_file_of_pieces_is_no_model_folder(saved, tmp_path):
    (folder := tmp_path / "m").mkdir()
    shutil.copy(saved / "pieces-fsdp" / piece(1), folder / "model.safetensors")
    refuses(folder, "only part of a sharded checkpoint")


@pytest.mark.parametrize("rank", [0, 3])
def test_ranks_that_overwrote_one_another(saved, copy, rank):
    """Which rank writes last is a race, so its file is put in place here."""
    folder = copy("pieces-overwritten")
    shutil.copy(saved / "pieces-fsdp" / piece(rank), folder / "model-00001-of-00001.safetensors")
    refuses(folder, "save_distributed=True")


# A file of DTensors for each rank


def test_accelerates_rank_files(saved, whole, tmp_path):
    (folder := tmp_path / "state").mkdir()
    for rank in range(4):
        file = folder / f"pytorch_model_fsdp_0_rank{rank}.bin"
        shutil.copy(saved / f"ranks-fsdp/model_world_size_4_rank_{rank}.pt", file)
        torch.save({"step": torch.ones(1)}, folder / f"optimizer_0_rank{rank}.bin")
    assert_holds(folder, whole["model"])
    file.unlink()
    refuses(folder, "file is missing")


def test_verify_checks_the_optimizers_rank_files(copy):
    folder = copy("ranks-fsdp")
    for rank in range(4):
        file = folder / f"optim_world_size_4_rank_{rank}.pt"
        shutil.copy(folder / f"model_world_size_4_rank_{rank}.pt", file)
    report = ts.verify(folder)
    assert (report.faults, [each.kind for each in report.warnings]) == ((), ["unchecked"])
    os.truncate(file, 500)
    assert [each.message.partition(":")[0] for each in ts.verify(folder).faults] == [file.name]


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("name", ["fsdp", "hsdp", "tp", "loose"])
def test_rank_files(saved, whole, name):
    assert_holds(saved / f"ranks-{name}", whole["loose" if name == "loose" else "model"])
    assert ts.inspect(saved / f"ranks-{name}")["ties"] == ([] if name == "loose" else [["embed.weight", "head.weight"]])


def test_a_shard_order_may_only_restate_a_strided_placement(saved, whole):
    """torch 2.10 saves FSDP2 over tensor parallelism that way."""
    assert_holds(saved / "ranks-restated", {"up.weight": whole["model"]["up.weight"]})
    refuses(saved / "ranks-reordered", "shard order")
    refuses(saved / "ranks-misstrided", "shard order")


def test_a_replica_stands_in_for_a_missing_rank(copy, whole):
    folder = copy("ranks-hsdp")
    (folder / "model_world_size_4_rank_1.pt").unlink()
    assert_holds(folder, whole["model"])
    assert "rank 1 is missing" in ts.inspect(folder)["left_out"][0]


def test_rank_file_refusals(saved, tmp_path):
    refuses(saved / "ranks-partial", "'sum'.*Partial")
    refuses(saved / "ranks-fsdp/model_world_size_4_rank_0.pt", "DTensor.*Open the folder")
    for rank in range(2):
        torch.save({"w": torch.ones(2)}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    refuses(tmp_path, "no DTensors")


@pytest.mark.parametrize("place", [".", "huggingface"])
def test_the_config_and_tokenizer_go_along(copy, tmp_path, place):
    folder = copy("ranks-fsdp")
    (folder / place).mkdir(exist_ok=True)
    for name in ("config.json", "tokenizer.json"):
        (folder / place / name).write_text("{}")
    ts.convert(folder, f"{tmp_path}/out/")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def old_dtensor(full, rank, world):
    """With the mesh as a tensor of ranks, the way earlier releases pickled it."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    mesh = Reduced(DeviceMesh, (), {"mesh": torch.arange(world, dtype=torch.int32), "device_type": "cpu"})
    spec = Reduced(DTensorSpec, (), {"mesh": mesh, "placements": (Shard(0),)})
    state = {"_local_tensor": full.chunk(world)[rank].clone(), "_spec": spec}
    arguments = (DTensor, full.dtype, full.shape, full.stride(), 0, torch.strided, "cpu", False)
    return Reduced(
        torch._tensor._rebuild_from_type_v2, (torch._utils._rebuild_wrapper_subclass, DTensor, arguments, state)
    )


def test_hundreds_of_ranks_with_an_older_mesh_under_a_limit_of_open_files(cli, tmp_path):
    full, world = torch.randn(600, 3), 300
    (tmp_path / "many").mkdir()
    for rank in range(world):
        torch.save({"w": old_dtensor(full, rank, world)}, tmp_path / f"many/model_world_size_{world}_rank_{rank}.pt")
    done = cli(
        "convert", "many", "out.safetensors", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    )
    assert done.status == 0, done.err
    assert_holds(tmp_path / "out.safetensors", {"w": full})


def test_sub_meshes_are_replicas_only_if_their_values_are_equal(saved):
    refuses(saved / "ranks-experts", "'experts'.*separate meshes")
    assert_holds(
        saved / "ranks-experts", {"same": torch.zeros(4, 2), "running_mean": torch.tensor(0.0)}, exclude="experts"
    )
    assert "'running_mean' on ranks other than 0" in ts.inspect(saved / "ranks-experts")["left_out"][0]


def test_the_limit_on_an_index_grows_with_the_data(copy, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_MAX_STEPS", "1000")
    refuses(folder := copy("dcp-fsdp"), "TENSORSMITH_MAX_STEPS")
    os.truncate(folder / "__0_0.distcp", 100 * 2**30)
    assert "model.head.weight" in ts.open(folder)


# DeepSpeed ZeRO, which test_zero.py reads


def test_rank_files_load_as_the_object_that_was_saved(saved, whole):
    state = ts.load(saved / "ranks-nested", "torch")
    assert (type(state["model"]), state["groups"]) == (type(whole["model"]), [{"betas": (0.9, 0.99)}])
    torch.testing.assert_close(state["model"], whole["model"], rtol=0, atol=0)
    assert state["model"]["head.weight"].data_ptr() == state["model"]["embed.weight"].data_ptr()
