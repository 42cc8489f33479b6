"""GGUF, against the gguf package."""

import gguf
import numpy as np
import pytest
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.dtype import DTYPES
from tensorsmith.engines import kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

QUANTIZED = [name for name, dtype in DTYPES.items() if dtype.kind == "quantized"]
TOKENS = [f"tökén{n}" for n in range(30_000)]


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_uint16("small", 7)
    writer.add_float32("ratio", 0.5)
    writer.add_bool("flag", True)
    writer.add_file_type(1)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_token_list(TOKENS)
    for name, tensor in tensors.items():
        writer.add_tensor(name, *tensor[:1], raw_dtype=tensor[1]) if isinstance(tensor, tuple) else writer.add_tensor(
            name, tensor
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_block_sizes():
    for name in QUANTIZED:
        assert (DTYPES[name].block_size, DTYPES[name].block_bytes) == gguf.GGML_QUANT_SIZES[kind(name)]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", [name for name in QUANTIZED if kernels.can_decode(DTYPES[name])])
def test_dequantising_random_blocks_gives_the_reference_s_bits(name):
    blocks = np.random.default_rng(0).integers(256, size=(40, DTYPES[name].nbytes(1280)), dtype=np.uint8)
    blocks[0] = 0
    expected, tensor = gguf.dequantize(blocks, kind(name)), ts.asarray(blocks.tobytes(), name, shape=(40, 1280))
    ours, is_number = tensor.astype("float32").numpy(), ~np.isnan(expected)
    np.testing.assert_array_equal(ours, expected)
    assert ours[is_number].tobytes() == expected[is_number].tobytes()
    assert tensor.equals(expected, equal_nan=True)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantising_gives_the_reference_s_bytes(tmp_path, name):
    weight = random_array((300, 96)) * np.logspace(-6, 3, 300, dtype=np.float32)[:, None]
    weight[0], weight[1], weight[2] = 0, np.arange(96) % 32 - 15.5, np.r_[127, np.arange(95) - 40.5]
    state = {"w": weight, "bias": weight[5], "ragged": weight[:, :33], "kept": weight}
    ts.save(
        state,
        tmp_path / "a.gguf",
        quantize=name.upper(),
        dtype="f16",
        keep_dtype="kept",
        overflow="saturate",
        verify=True,
    )
    tensors = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert [tensor.tensor_type.name for tensor in tensors] == [name.upper(), "F16", "F16", "F32"]
    assert tensors[0].data.tobytes() == gguf.quantize(weight, kind(name)).tobytes()
    with pytest.raises(OverflowError, match="'w' holds nan"):
        ts.save({"w": weight * np.nan}, tmp_path / "b.gguf", quantize=name)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_typed_metadata_survives_a_copy(tmp_path, order):
    state = {"a": random_array((2, 3, 5)), "b": random_array(3, "float16"), "c": random_array(4, "int32")}
    assert_holds(
        path := write(tmp_path / "a.gguf", {key: each.copy() for key, each in state.items()}, endianess=order), state
    )
    ts.convert(path, tmp_path / "b.gguf", metadata={"small": "9", "new": "x"})
    with ts.open(tmp_path / "b.gguf") as checkpoint:
        assert checkpoint.metadata["tokenizer.ggml.tokens"] == "[30,000 values]"
        values = [checkpoint.metadata_value(key) for key in ("ratio", "flag", "nested", "tokenizer.ggml.tokens")]
        assert values == [0.5, True, [[1, 2], [3]], TOKENS]
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    assert [(field.types[0].name, field.contents()) for field in map(reader.get_field, ("small", "new"))] == [
        ("UINT16", 9),
        ("STRING", "x"),
    ]
    assert all(np.array_equal(tensor.data, state[tensor.name]) for tensor in reader.tensors)
    with pytest.raises(ts.TensorsmithError, match="type must stay"):
        ts.convert(path, tmp_path / "c.gguf", metadata={"small": "70000"})


@pytest.mark.usefixtures("tiny_chunks")
def test_blocks_are_copied_untouched_and_decoded_only_on_request(tmp_path):
    blocks = gguf.quantize(random_array((5, 64)), kind("q5_1"))
    path, values = write(tmp_path / "a.gguf", {"w": (blocks, kind("q5_1"))}), gguf.dequantize(blocks, kind("q5_1"))
    ts.convert(path, tmp_path / "b.gguf", dtype="bf16", metadata={"general.quantization_version": 2})
    assert ts.open(tmp_path / "b.gguf")["w"].tobytes() == blocks.tobytes()
    with pytest.raises(ts.TensorsmithError, match=r"q5_1.*'w'.*--dequantize"):
        ts.convert(path, tmp_path / "c.safetensors")
    assert "tokenizer.ggml.tokens" in ts.convert(path, tmp_path / "c.safetensors", dequantize=True).left_out[0]
    assert ts.diff(path, tmp_path / "c.safetensors").equal
    assert_same(ts.open(path, dequantize=True)["w"][1:, 5:50:3].T, values[1:, 5:50:3].T)
    assert "general.file_type" in ts.convert(path, tmp_path / "d.gguf", dequantize=True).left_out[0]


def test_split_files(tmp_path):
    state = {f"t{n}": random_array(3, seed=n) for n in range(5)}
    write(tmp_path / "m.gguf", state, split_max_tensors=2)
    for source in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        assert_holds(source, state)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(ts.TensorsmithError, match=r"00003-of-00003\.gguf is missing"):
        ts.open(tmp_path)


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"x" * 64: [1.0]}, "63 bytes"), ({"w": np.ones([1] * 5)}, "4 axes"), ({"w": [True]}, "no bool")],
)
def test_what_ggml_cant_load_is_refused(tmp_path, state, cause):
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.save(state, tmp_path / "a.gguf", dry_run=True)
