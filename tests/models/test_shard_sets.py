"""A whole set of numbered shards is read when its index is stale or missing. Anything less is refused."""

import gzip
import json
import os
import shutil

import pytest
import tiny_models
import torch
from oracles import assert_holds
from sharded_files import refuses
from training_files import write

import tensorsmith as ts

STATE = {name: torch.full((2, 2), float(number + 1)) for number, name in enumerate("abcd")}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "m"


def weight_map(count, pattern="model-{:05}-of-{:05}.safetensors"):
    return {name: pattern.format(1 + number % count, count) for number, name in enumerate(STATE)}


def write_set(folder, homes):
    for file in set(homes.values()):
        write(folder, [file], {name: STATE[name] for name in homes if homes[name] == file})
    return sorted(set(homes.values()))


def write_index(folder, homes, name=INDEX):
    (folder / name).write_text(json.dumps({"weight_map": homes}))


def note(folder):
    (only,) = ts.inspect(folder)["left_out"]
    return only


@pytest.mark.parametrize(
    "pattern",
    [
        "model-{:05}-of-{:05}.safetensors",
        "model.safetensors-{:05}-of-{:05}.safetensors",
        "model.fp16-{:05}-of-{:05}.safetensors",
        "pytorch_model-{:05}-of-{:05}.bin",
        "llama_{}_of_{}.pt",
    ],
)
def test_a_set_without_an_index(folder, pattern):
    write_set(folder, weight_map(3, pattern))
    write(folder, ["training_args.bin"])
    assert_holds(folder, STATE)
    assert "found by their names" in ts.inspect(folder)["left_out"][0]
    assert ts.verify(folder).faults == ()


STALE = {
    "aren't here": weight_map(4),
    "names files that": weight_map(2, "model-{:05}-of-{:05}.bin"),
    "that no shard has ('e')": weight_map(4) | {"e": weight_map(4)["a"]},
    "lacks 'd'": {name: weight_map(2)[name] for name in "abc"},
    "lacks 'b', 'd'": {name: weight_map(2)[name] for name in "ac"},
    "wrong shards": dict(zip("badc", weight_map(2).values(), strict=True)),
}


@pytest.mark.parametrize("cause", STALE)
def test_a_stale_index_is_noted_and_replaced_in_place(folder, cause):
    write_set(folder, weight_map(2))
    write_index(folder, STALE[cause])
    assert_holds(folder, STATE)
    assert cause in note(folder)
    assert ts.verify(folder).faults == ()
    ts.convert(folder, folder, force=True, max_shard_size=16)
    assert json.loads((folder / INDEX).read_text())["weight_map"].keys() == STATE.keys()
    assert len(os.listdir(folder)) == 5
    assert_holds(folder, STATE)


def test_an_index_of_the_format_that_was_not_downloaded(folder):
    write_set(folder, homes := weight_map(2, "pytorch_model-{:05}-of-{:05}.bin"))
    write_index(folder, homes, "pytorch_model.bin.index.json")
    write_index(folder, weight_map(2))
    assert_holds(folder, STATE)


def test_an_index_that_is_named_decides(folder):
    write_set(folder, weight_map(2))
    write_index(folder, {"a": weight_map(2)["a"]})
    assert_holds(folder / INDEX, {"a": STATE["a"]})


@pytest.mark.parametrize(
    "trace",
    [
        "model-00001-of-00004.safetensors",
        "model-00001-of-00004.safetensors.part",
        ".model-00001-of-00004.safetensors.Xa3fQ1",
        ".cache/huggingface/download/x.1234.incomplete",
    ],
)
def test_a_download_under_way_is_not_passed_over(folder, trace):
    write_set(folder, weight_map(2))
    write_index(folder, weight_map(4))
    write(folder, [trace], {"a": STATE["a"]})
    refuses(folder, r"of-00004\.safetensors is missing")


@pytest.mark.parametrize("other", ["model.fp16", "adapter_model", "vision"])
def test_another_models_shards_do_not_replace_an_index(folder, other):
    write_set(folder, weight_map(2, other + "-{:05}-of-{:05}.safetensors"))
    write_index(folder, weight_map(4))
    refuses(folder, r"of-00004\.safetensors is missing")


def test_a_tensor_that_the_indexs_own_shards_lack_is_an_error(folder):
    write_set(folder, homes := weight_map(2))
    write_index(folder, {"e": homes["a"], "b": homes["b"]})
    refuses(folder, "'e'.*which lacks it")


@pytest.mark.parametrize("lost", range(3))
def test_an_incomplete_set(folder, lost):
    files = write_set(folder, weight_map(3))
    (folder / files[lost]).unlink()
    refuses(folder, f"'{files[lost]}' is missing")
    write_set(folder, weight_map(2))
    refuses(folder, f"'{files[lost]}' is missing.*move that set away")


def test_a_set_that_counts_from_zero(folder):
    files = write_set(folder, {name: f"model-0000{number}-of-00003.safetensors" for number, name in enumerate(STATE)})
    assert_holds(folder, STATE)
    (folder / files.pop()).unlink()
    refuses(folder, "count from 0.*name each of them")
    assert_holds([folder / file for file in files], {name: STATE[name] for name in "abc"})


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("other", [weight_map(3), weight_map(2, "pytorch_model-{:05}-of-{:05}.bin")])
def test_two_complete_sets(folder, other, has_index):
    write_set(folder, weight_map(2))
    write_set(folder, other)
    if has_index:
        write_index(folder, weight_map(4))
    refuses(folder, "several complete sets")


def test_sets_of_two_models(folder):
    for stem in ("text", "vision"):
        write_set(folder, weight_map(2, stem + "-{}-of-{}.pt"))
    refuses(folder, "several checkpoints")


def test_only_an_index_picks_among_repeated_names(folder):
    first, second = write_set(folder, homes := weight_map(2))
    write(folder, [first], {"a": STATE["a"], "b": -STATE["b"], "c": STATE["c"]})
    refuses(folder, f"both {first} and {second} have 'b'")
    write_index(folder, {name: homes[name] for name in "abc"})
    assert_holds(folder, STATE)


def test_a_damaged_shard_is_named(folder):
    files = write_set(folder, weight_map(2))
    (folder / files[1]).write_text("version https://git-lfs.github.com/spec/v1")
    refuses(folder, f"{files[1]}: this is a Git LFS pointer")


def test_one_ranks_set_is_not_the_model(folder):
    write_set(folder, weight_map(2, "model-rank0-part-{}-of-{}.pt"))
    refuses(folder, "only part of a sharded checkpoint")


def test_a_component_keeps_its_name_and_variant(tmp_path):
    write_set(tmp_path / "in/unet", weight_map(2, "diffusion_pytorch_model.fp16-{:05}-of-{:05}.safetensors"))
    write(tmp_path / "in/vae", ["diffusion_pytorch_model.fp16.safetensors"])
    ts.convert(tmp_path / "in", f"{tmp_path}/out/", variant="fp16")
    assert os.listdir(tmp_path / "out/unet") == ["diffusion_pytorch_model.fp16.safetensors"]
    assert_holds(tmp_path / "out/unet", STATE)


def test_a_set_in_an_archive(folder, tmp_path):
    write_set(folder, weight_map(2))
    assert_holds(shutil.make_archive(tmp_path / "packed", "tar", folder), STATE)


@pytest.mark.consumer
@pytest.mark.parametrize("is_stale", [False, True])
def test_transformers_loads_the_result(folder, tmp_path, is_stale):
    model = tiny_models.built("llama", torch.float32)
    model.save_pretrained(folder, max_shard_size="50KB")
    text = (folder / INDEX).read_text()
    (folder / INDEX).unlink()
    if is_stale:
        (folder / INDEX).write_text(text.replace("-of-0", "-of-1"))
    ts.convert(folder, f"{tmp_path}/out/")
    ts.convert(folder, folder, force=True, max_shard_size="80KB")
    assert [tiny_models.error_of(each, model) for each in (tmp_path / "out", folder)] == [0, 0]


@pytest.mark.parametrize(
    ("count", "has_index", "cause"), [(1, False, "missing"), (2, False, "Decompress"), (2, True, "Decompress")]
)
def test_shards_that_are_each_compressed_never_pass_for_the_model(tmp_path, count, has_index, cause):
    ts.save({"a": [1.0], "b": [2.0]}, f"{tmp_path}/whole/", max_shard_size=8)
    (folder := tmp_path / "packed").mkdir()
    for shard in sorted((tmp_path / "whole").glob("*.safetensors"))[:count]:
        (folder / f"{shard.name}.gz").write_bytes(gzip.compress(shard.read_bytes()))
    if has_index:
        (tmp_path / "whole/model.safetensors.index.json").rename(folder / "model.safetensors.index.json")
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.open(folder)
