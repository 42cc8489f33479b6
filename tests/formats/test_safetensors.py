"""safetensors files and Hugging Face folders, against the safetensors package."""

import json
import resource

import numpy as np
import pytest
import safetensors.torch
import torch
from oracles import assert_holds, assert_same, safetensors_metadata, torch_bytes, write_safetensors_header

import tensorsmith as ts

DTYPES = (  # noqa: SIM905
    "bool uint8 float16 float64 int8 float32 bfloat16 int64 int32 int16 uint16 uint32 uint64 complex64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
).split()
LAYERS = {f"layers.{n}.weight": torch.full((4, 8), float(n)) for n in range(5)}


def test_both_ways_with_the_reference(tmp_path):
    state = {name: torch.arange(1, 4).to(getattr(torch, name)) for name in DTYPES}
    state |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), 'größe "🙂"\n': torch.ones(1)}
    safetensors.torch.save_file(state, tmp_path / "theirs", {"title": "Café"})
    assert_holds(tmp_path / "theirs", state)

    ts.save(state, tmp_path / "ours.safetensors", metadata={"step": 3})
    loaded = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    assert safetensors_metadata(tmp_path / "ours.safetensors") == {"step": "3"}
    with ts.open(tmp_path / "ours.safetensors") as checkpoint:
        assert list(checkpoint) == list(state)
        for name, tensor in checkpoint.items():
            assert_same(tensor, state[name])
            assert_same(tensor, loaded[name])
            assert tensor.location.data_start % tensor.dtype.itemsize == 0


def test_float4_is_written_as_the_reference_reads_it(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    ts.save({"w": packed}, tmp_path / "a.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "a.safetensors")["w"]
    assert (loaded.dtype, loaded.shape) == (packed.dtype, packed.shape)
    assert torch_bytes(loaded.view(torch.uint8)) == bytes(range(6))


def entry(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "overlaps"),
        ({"a": entry(0, 12)}, "need 8 bytes"),
        ({"a": entry(12, 20)}, "truncated"),
        ({"a": entry(0, 8, [-2])}, "negative"),
        ({"a": entry(0, 8, [2.5])}, "integers"),
        ({"a": entry(0, 8, [2**40, 2**40])}, "elements"),
        ({"a": 3}, "damaged"),
        ('{"a": {', "JSON"),
        (f'{{"a": {json.dumps(entry(0, 8))}, "a": {json.dumps(entry(8, 16))}}}', "twice"),
    ],
)
def test_bad_headers(tmp_path, header, cause):
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.open(write_safetensors_header(tmp_path / "x", header, bytes(16)))


def test_unaligned_data_gives_an_aligned_array(tmp_path):
    path = write_safetensors_header(
        tmp_path / "x", json.dumps({"a": entry(1, 9)}).ljust(64), b"?" + np.float32([1, 2]).tobytes()
    )
    array = ts.open(path)["a"].numpy()
    assert (array.tolist(), array.flags.aligned, array.flags.writeable) == ([1, 2], True, False)


@pytest.fixture
def folder(tmp_path):
    """A model as transformers used to save one."""
    folder = tmp_path / "old"
    folder.mkdir()
    weight_map = {name: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, name in enumerate(LAYERS)}
    for file in set(weight_map.values()):
        torch.save({name: LAYERS[name] for name in LAYERS if weight_map[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text('{"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "n": 5}')
    (folder / "tokenizer.model").write_bytes(b"\0\1")
    torch.save({}, folder / "training_args.bin")
    return folder


def test_folder_to_folder(folder, tmp_path):
    result = ts.convert(folder, f"{tmp_path}/a/new/", dtype="bf16", max_shard_size="130B")
    new, shards = tmp_path / "a/new", [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(path.name for path in new.iterdir()) == [
        "config.json",
        *shards,
        "model.safetensors.index.json",
        "tokenizer.model",
    ]
    index = json.loads((new / "model.safetensors.index.json").read_text())
    assert (index["metadata"]["total_size"], list(index["weight_map"])) == (320, list(LAYERS))
    for name, file in index["weight_map"].items():
        assert torch.equal(safetensors.torch.load_file(new / file)[name], LAYERS[name].bfloat16())
        assert safetensors_metadata(new / file) == {"format": "pt"}
    config = json.loads((new / "config.json").read_text())
    assert config == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}, "n": 5}
    assert (new / "tokenizer.model").read_bytes() == b"\0\1"
    assert result.left_out == ("the folder's 'training_args.bin'",)


def test_replacing_a_folder_removes_stale_weights_and_nothing_else(folder):
    ts.convert(folder, folder)
    before = {path.name for path in folder.iterdir()}
    with pytest.raises(ts.TensorsmithError, match="--force"):
        ts.convert(folder, folder, max_shard_size=300)
    ts.convert(folder, folder, max_shard_size=300, force=True)
    assert before - {path.name for path in folder.iterdir()} == {"model.safetensors"}
    assert_holds(folder, LAYERS)
    ts.convert(folder, folder, force=True)
    assert {path.name for path in folder.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(folder, encoding):
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(index.read_text().replace(",", ",\r\n"), encoding)
    assert_holds(folder, LAYERS)
    assert_holds(index, LAYERS)


def test_a_missing_shard_matters_only_if_it_is_needed(folder):
    (folder / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(ts.TensorsmithError, match=r"00002-of-00002\.bin is missing"):
        ts.open(folder)
    assert list(ts.open(folder, include="layers.0.*")) == ["layers.0.weight"]


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "..\\x.safetensors", "C:\\x.safetensors"])
def test_an_index_stays_inside_its_folder(folder, name):
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(ts.TensorsmithError, match="inside the model's folder"):
        ts.open(folder)


def test_links_as_in_the_hugging_face_cache(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(folder / f"blob{number}"))
    assert_holds(snapshot, LAYERS)


def test_more_shards_than_may_be_open(cli, tmp_path):
    state = {str(n): torch.full((2,), float(n)) for n in range(400)}
    ts.save(state, tmp_path / "a", max_shard_size=8)
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))  # noqa: E731
    assert cli("convert", "a", "b/", "--max-shard-size", "8", preexec_fn=limit).status == 0
    assert_holds(tmp_path / "b", state)


def test_a_damaged_shard_matters_only_if_it_is_needed(folder):
    (folder / "pytorch_model-00002-of-00002.bin").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ts.TensorsmithError, match=r"00002-of-00002\.bin: this is a Git LFS pointer"):
        ts.open(folder)
    assert list(ts.open(folder, include="layers.0.*")) == ["layers.0.weight"]


def test_other_shards_are_reported_and_other_dtypes_in_the_config_stay(folder, tmp_path):
    (folder / "vision-00001-of-00002.bin").touch()
    (folder / "config.json").write_text(config := '{"quantization_config": {"dtype": "float16"}, "dtype": "int4"}')
    assert "vision-00001" in ts.convert(folder, f"{tmp_path}/new/", dtype="bf16").left_out[0]
    assert (tmp_path / "new/config.json").read_text() == config
