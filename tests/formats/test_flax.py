"""Flax's MessagePack, against bytes that the msgpack package puts together."""

import json
import subprocess
import sys

import ml_dtypes
import msgpack
import numpy as np
import pytest
from jax_files import flax_bytes, flax_chunked, write_flax
from safetensors import safe_open

import tensorsmith as ts
from tensorsmith.core.checkpoint import TensorName
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.messagepack import Parser
from tensorsmith.storage.base import InMemory

A = np.random.default_rng(0).normal(size=(13, 7)).astype("float32")


def test_the_parser_agrees_with_msgpack_on_every_width():
    edges = [sign * 2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32, 62) for sign in (1, -1) for step in (-1, 0)]
    lengths = (0, 15, 16, 31, 32, 256, 70_000)
    tree = {
        "numbers": [*edges, 2**64 - 1, 0.1, None, True, False],
        "texts": ["é" * length for length in lengths] + ["a" * length for length in lengths],
        "lists": [[1] * length for length in lengths],
        "maps": [dict.fromkeys(range(length), 0) for length in lengths],
        b"bytes": 1,
    }
    for data in (msgpack.packb(tree), msgpack.packb([0.5], use_single_float=True)):
        parser = Parser(InMemory("data", data))
        assert repr(parser.value()) == repr(msgpack.unpackb(data, strict_map_key=False))
        assert parser.position == len(data)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint32", "int64", "float16", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
def test_arrays_keep_their_bytes(tmp_path, dtype):
    values = abs(A).astype(dtype)
    arrays = {"matrix": values, "scalar": values[0, :1].reshape(()), "empty": values[:0], "pair": values[0, :2]}
    with ts.open(write_flax(tmp_path, arrays)) as model:
        found = {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in model.items()}
    assert found == {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()}


def test_plain_values_are_metadata_and_keep_their_types_in_the_tree(file):
    plain = {"step": 7, "rate": 0.5, "z": 1 + 2j, "none": None, "empty": {}, "log": [0.5] * 70, "raw": b"\0\1"}
    with ts.open(file(flax_bytes({"params": {3: [A, "text"]}, "best": np.float32(2), **plain}))) as model:
        assert (model.format, list(model)) == ("flax", ["params.3.0", "best"])
        assert model["best"].tobytes() == np.float32(2).tobytes()
        texts = {"params.3.1": "text", "step": "7", "rate": "0.5", "z": "(1+2j)", "none": "None"}
        assert model.metadata == {**texts, "log": json.dumps(plain["log"])}
        assert "'raw'" in model.origin.notes[0]
        nested = model.origin.nested()
    assert nested == {"params": {3: ["params.3.0", "text"]}, "best": "best", **plain}
    assert list(map(type, nested["params"][3])) == [TensorName, str]


@pytest.mark.parametrize("tree", [A, flax_chunked(A, 25)])
def test_a_lone_array_whole_or_in_chunks(file, tree):
    with ts.open(file(flax_bytes(tree))) as model:
        np.testing.assert_array_equal(model["tensor"].numpy(), A)
        np.testing.assert_array_equal(model["tensor"].T[1:, 2:].numpy(), A.T[1:, 2:])


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        ({**flax_chunked(A, 25), "shape": {"0": 92}}, "needs 92 values"),
        ({**flax_chunked(A, 25), "chunks": {"0": A[0], "1": A[1].view("int32")}}, "one dtype"),
        (msgpack.ExtType(1, msgpack.packb([[3], "float32", bytes(8)])), "need 12 bytes"),
        (msgpack.ExtType(1, msgpack.packb([[2], "float32", bytes(8)]) + b"\0"), "damaged"),
    ],
)
def test_an_array_that_contradicts_itself_is_refused(file, leaf, cause):
    with pytest.raises(FormatError, match=cause):
        ts.open(file(flax_bytes({"w": leaf})))


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        (np.zeros(4, ml_dtypes.int4), "JAX's int4"),
        (np.zeros(4, ml_dtypes.float4_e2m1fn), "JAX's float4_e2m1fn"),
        ("//GDAPlaceholder:params/w", "outside this file"),
    ],
)
def test_an_array_that_cannot_be_read_is_listed(file, leaf, cause):
    with ts.open(file(flax_bytes({"w": leaf}))) as model, pytest.raises(FormatError, match=cause):
        model["w"].tobytes()


def test_a_file_that_is_cut_short_or_added_to_says_so(file):
    data = flax_bytes({"a": A, "b": A})
    for size in (30, len(data) // 2 + 3, len(data) - 1):
        with pytest.raises(FormatError, match="truncated"):
            ts.open(file(data[:size]))
    with ts.open(file(data + b"more")) as model:
        assert model.origin.notes == ("4 B after the tree",)


def test_it_is_told_from_burn_and_from_other_messagepack(file):
    weight = {"bytes": A.tobytes(), "shape": list(A.shape), "dtype": "F32"}
    trees = [
        ("burn", {"metadata": {"float": "f32"}, "item": {"w": weight}}),
        ("flax", {"metadata": {"float": "yes"}, "item": {"w": A}}),
        ("flax", {"config": "x" * 100_000, "w": A}),
    ]
    for format, tree in trees:
        with ts.open(file(flax_bytes(tree))) as model:
            assert (model.format, len(model)) == (format, 1)
    with pytest.raises(UnknownFormatError):
        ts.open(file(msgpack.packb({"name": "x" * 20, "when": msgpack.ExtType(1, b"12345")})))


def test_a_conversion_is_marked_as_flax(tmp_path, file):
    ts.convert(file(flax_bytes({"layer": {"kernel": A}, "format": "mine"})), tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "np") as out:
        assert out.metadata() == {"format": "flax", "format.original": "mine"}
        np.testing.assert_array_equal(out.get_tensor("layer.kernel"), A)


@pytest.mark.xfail(reason="the index's names are looked up with their slashes", raises=FormatError, strict=True)
def test_shards_whose_index_joins_keys_with_slashes_as_transformers_does(tmp_path):
    files = {f"flax_model-0000{number}-of-00002.msgpack": f"layer{number}" for number in (1, 2)}
    for name, layer in files.items():
        (tmp_path / name).write_bytes(flax_bytes({layer: {"kernel": A}}))
    index = {"weight_map": {f"{layer}/kernel": name for name, layer in files.items()}}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps(index))
    with ts.open(tmp_path) as model:
        assert list(model) == ["layer1.kernel", "layer2.kernel"]
        np.testing.assert_array_equal(model["layer2.kernel"].numpy(), A)


def test_listing_needs_neither_msgpack_nor_numpy(tmp_path):
    code = "import sys, tensorsmith as ts; print(*ts.open(sys.argv[1]), *{'msgpack', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, write_flax(tmp_path, {"w": A})], text=True) == "w\n"


def test_a_large_array_is_never_loaded(tmp_path, peak_mebibytes):
    path = write_flax(tmp_path, {"w": np.zeros(100 * 2**20, "uint8")})
    assert peak_mebibytes("convert", path, "out.safetensors") < 80


def test_a_folder_of_steps_without_a_suffix(tmp_path):
    write_flax(tmp_path, {"w": np.arange(3)}).rename(tmp_path / "checkpoint_100")
    (tmp_path / "checkpoint_1").write_text("a log")
    assert ts.open(tmp_path)["w"].tolist() == [0, 1, 2]
    write_flax(tmp_path, {"w": np.arange(4)}).rename(tmp_path / "checkpoint_200")
    with pytest.raises(ts.TensorsmithError, match="several checkpoints: 'checkpoint_100', 'checkpoint_200'"):
        ts.open(tmp_path)
    assert ts.verify(tmp_path).tensors == 2
