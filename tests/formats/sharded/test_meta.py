"""Meta's `consolidated.NN.pth` files are joined along the axes that params.json implies, or refused."""

import json
import os
import shutil

import pytest
import torch
from meta_files import write_meta
from oracles import assert_holds, assert_same
from sharded_files import refuses

import tensorsmith as ts
from tensorsmith.base.scope import Scope
from tensorsmith.formats.base import Input
from tensorsmith.formats.sharded.meta_params import Params


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "llama"


def set_params(folder, **changes):
    file = folder / "params.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_rank(folder, rank, changes):
    file = folder / f"consolidated.{rank:02}.pth"
    torch.save(torch.load(file) | changes, file)


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize(
    ("world", "sizes"),
    [
        (2, {}),
        (2, {"vocab_size": 32}),  # a square embedding
        (2, {"n_kv_heads": 2, "ffn_dim_multiplier": 1.3}),
        (4, {"n_kv_heads": 2}),  # two ranks for each key head
        (4, {"n_kv_heads": 1}),
    ],
)
def test_ranks_are_joined(folder, tmp_path, generation, world, sizes):
    whole = write_meta(folder, world, generation, **sizes)
    assert ts.convert(folder, tmp_path / "out.safetensors", verify=True).left_out == ()
    assert_holds(tmp_path / "out.safetensors", whole)
    assert ts.verify(folder).faults == ()


@pytest.mark.parametrize(
    ("params", "hidden"),
    [
        ({"dim": 5120, "multiple_of": 256}, 13824),  # Llama 2 13B
        ({"dim": 8192, "multiple_of": 256}, 22016),  # Llama 1 65B
        ({"dim": 8192, "multiple_of": 4096, "ffn_dim_multiplier": 1.3}, 28672),  # 70B
        ({"dim": 16384, "multiple_of": 4096, "ffn_dim_multiplier": 1.2}, 53248),  # 405B
    ],
)
def test_the_widths_of_published_models(tmp_path, params, hidden):
    (tmp_path / "params.json").write_text(json.dumps(params | {"n_heads": 8, "n_layers": 1}))
    with Scope() as scope:
        assert Params.read(Input(tmp_path, scope)).hidden_dim == hidden


def test_an_output_folder_gets_the_other_files_but_no_checksums(folder, tmp_path):
    whole = write_meta(folder)
    for name in ("tokenizer.model", "checklist.chk"):
        (folder / name).write_text("text")
    ts.convert(folder, f"{tmp_path}/out/")
    assert sorted(os.listdir(tmp_path / "out")) == ["model.safetensors", "params.json", "tokenizer.model"]
    assert_holds(tmp_path / "out", whole)


def test_a_transformers_model_beside_the_ranks_is_preferred(folder):
    write_meta(folder)
    ts.save(state := {"w": torch.ones(2)}, folder / "model.safetensors")
    assert_holds(folder, state)


@pytest.mark.parametrize("lost", [[0], [2], [3], [2, 3]])
def test_missing_ranks_are_named(folder, lost):
    write_meta(folder, 4)
    for rank in lost:
        (folder / f"consolidated.{rank:02}.pth").unlink()
    refuses(folder, f"missing .*consolidated.0{lost[0]}.pth")
    assert ts.verify(folder).faults


def test_a_first_rank_is_refused_as_a_folder_and_noted_when_named(folder):
    write_meta(folder)
    for rank in range(2):
        assert "name the folder" in ts.inspect(folder / f"consolidated.0{rank}.pth")["left_out"][0]
    (folder / "consolidated.01.pth").unlink()
    refuses(folder, "other ranks' files are missing")


def test_without_params_nothing_is_guessed(folder):
    write_meta(folder)
    (folder / "params.json").unlink()
    refuses(folder, r"params\.json, which says how they fit together, is missing")
    assert ts.verify(folder).faults == ()


@pytest.mark.parametrize(
    "changes",
    [{"dim": 64}, {"n_layers": 3}, {"n_kv_heads": 2}, {"multiple_of": 64}, {"vocab_size": 12}, {"vocab_size": 48}],
)
def test_params_of_another_model(folder, changes):
    write_meta(folder)
    set_params(folder, **changes)
    refuses(folder, r"params\.json contradicts")


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"vocab_size": -1}, "Set vocab_size"),
        ({"dim": "32"}, "dim should be a positive integer"),
        ({"ffn_dim_multiplier": [2]}, "ffn_dim_multiplier should be a positive number"),
        ({"moe_args": {"num_experts": 16}}, "this is Llama 4"),
        ({"vision_chunk_size": 560}, "this is a vision model"),
    ],
)
def test_params_that_do_not_say_enough(folder, changes, pattern):
    write_meta(folder)
    set_params(folder, **changes)
    refuses(folder, pattern)


def test_key_heads_that_are_not_repeated_after_all(folder):
    write_meta(folder, 4)
    set_params(folder, n_kv_heads=2)  # which gives each rank a piece of the same shape
    refuses(folder, "ranks repeat their pieces of 'layers.0.attention.wk.weight', and those differ")


def test_whole_copies_are_not_joined(folder):
    write_meta(folder, 1)
    shutil.copy(folder / "consolidated.00.pth", folder / "consolidated.01.pth")
    refuses(folder, "each file has the whole of")


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [({"extra": torch.ones(2)}, "only one of ranks 0 and 1 has 'extra'"), ({"norm.weight": torch.ones(3)}, "may mix")],
)
def test_ranks_of_different_models(folder, changes, pattern):
    write_meta(folder)
    change_rank(folder, 1, changes)
    refuses(folder, pattern)


def test_an_unknown_tensor_must_be_left_out(folder):
    whole = write_meta(folder)
    for rank in range(2):
        change_rank(folder, rank, {"reward.weight": torch.ones(2, 2)})
    refuses(folder, "reward.weight.*nothing says how")
    assert_holds(folder, whole, exclude="reward.*")


def test_norms_that_differ_are_noted(folder):
    whole = write_meta(folder)
    change_rank(folder, 1, {"norm.weight": whole["norm.weight"] + 1})
    assert "'norm.weight' on ranks other than 0" in ts.inspect(folder)["left_out"][0]
    with ts.open(folder) as checkpoint:
        assert_same(checkpoint["norm.weight"], whole["norm.weight"])


def test_a_failed_download_is_named(folder):
    write_meta(folder)
    (folder / "consolidated.01.pth").write_text("version https://git-lfs.github.com/spec/v1")
    refuses(folder, r"consolidated\.01\.pth: this is a Git LFS pointer")
