import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import FormatError, UnknownFormatError

CODES = {helper.tensor_dtype_to_np_dtype(code).name: code for code in helper.get_all_tensor_dtypes()}
ARRAY = random_array((4, 6))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "net.onnx"


def graph(initializers=(), nodes=(), **more):
    return helper.make_graph(nodes, "graph", [], [], initializers, **more)


def write(path, *contents, **more):
    path.write_bytes(helper.make_model(graph(*contents, **more), producer_name="tests").SerializeToString())
    return path


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def external(name, **where):
    tensor = TensorProto(name=name, dims=ARRAY.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def message(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def write_encoded(path, tensor):
    """For encodings that the protocol allows, but onnx doesn't write."""
    path.write_bytes(b"\x08\x08" + message(7, message(5, tensor)) + message(8, b"\x10\x11"))
    return path


@pytest.mark.parametrize("name", sorted(CODES.keys() & DTYPES.keys()))
def test_dtypes_raw_and_typed(path, name):
    array = np.abs(ARRAY).astype(DTYPES[name].numpy()) if name.startswith("u") or "e8m0" in name else ARRAY
    array = array.astype(DTYPES[name].numpy())
    raw, typed = numpy_helper.from_array(array, "raw"), helper.make_tensor("typed", CODES[name], array.shape, array)
    assert not typed.raw_data
    with ts.open(write(path, [raw, typed])) as checkpoint:
        for proto in (raw, typed):
            tensor, expected = checkpoint[proto.name], numpy_helper.from_array(numpy_helper.to_array(proto))
            assert (tensor.dtype, tensor.shape, tensor.tobytes()) == (name, array.shape, expected.raw_data)
        is_in_place = name in ("float32", "float64", "complex64", "complex128")
        assert (checkpoint["typed"].location.data_start is not None) == is_in_place


def test_long_varint_fields(path):
    random = np.random.default_rng(0)
    array = random.integers(-(2**63), 2**63, (300, 200)) >> random.integers(64, size=(300, 200))
    with ts.open(write(path, [helper.make_tensor("w", TensorProto.INT64, array.shape, array)])) as checkpoint:
        for view in (lambda x: x, lambda x: x.T, lambda x: x[250:, ::-7]):
            assert_same(view(checkpoint["w"]), view(array))


@pytest.mark.parametrize(("dtype", "number", "wire"), [("float32", 4, 5), ("float64", 10, 1), ("int16", 5, 0)])
def test_unpacked_and_split_fields(path, dtype, number, wire):
    array = random_array(20_000, dtype)
    values = [value.tobytes() if wire else varint(int(value)) for value in array]
    unpacked = b"".join(varint(number << 3 | wire) + value for value in values[5:-5])
    header = message(1, varint(len(array))) + TensorProto(name="w", data_type=CODES[dtype]).SerializeToString()
    first, last = (message(number, b"".join(part)) for part in (values[:5], values[-5:]))
    write_encoded(path, first + header + unpacked + last)
    assert_holds(path, {"w": numpy_helper.to_array(onnx.load(path).graph.initializer[0])})


def test_constants_subgraphs_and_metadata(path):
    then = graph([numpy_helper.from_array(ARRAY, "same"), numpy_helper.from_array(ARRAY[:0], "inner")])
    otherwise = graph(nodes=[constant("same", value=numpy_helper.from_array(-ARRAY, "ignored"))])
    nodes = [
        helper.make_node("If", ["c"], ["y"], then_branch=then, else_branch=otherwise),
        helper.make_node("Custom", [], ["z"], table=numpy_helper.from_array(ARRAY)),
        constant("float", value_float=0.5),
        constant("zero", value_int=0),
        constant("floats", value_floats=[1.0, 2.0]),
        constant("ints", value_ints=[-1, 300]),
    ]
    function = helper.make_function("local", "f", [], ["k"], [constant("k", value_int=4)], [])
    model = helper.make_model(graph(nodes=nodes), producer_name="tests", functions=[function])
    helper.set_model_props(model, {"note": "café"})
    onnx.save(model, path)
    scalars = {"float": np.array(0.5, "f4"), "zero": np.array(0), "k": np.array(4)}
    branches = {"y/then_branch/same": ARRAY, "y/else_branch/same": -ARRAY, "inner": ARRAY[:0]}
    assert_holds(path, scalars | branches | {"floats": np.array([1, 2], "f4"), "ints": np.array([-1, 300])})
    with ts.open(path) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("onnx", {"producer_name": "tests", "note": "café"})
        assert "'Custom'" in checkpoint.origin.notes[0]


def test_what_cannot_be_read_is_listed(path):
    values, indices = numpy_helper.from_array(ARRAY[0, :2], "sparse"), numpy_helper.from_array(np.array([0, 5]))
    tensors = [
        helper.make_tensor("string", TensorProto.STRING, [2], [b"a", b"b"]),
        helper.make_tensor("int4", TensorProto.INT4, [2], [1, 2]),
        helper.make_tensor("block", TensorProto.FLOAT4E2M1, [3], [1, 2, 3]),
    ]
    write(path, tensors, sparse_initializer=[helper.make_sparse_tensor(values, indices, [3, 3])])
    with ts.open(path) as checkpoint:
        assert [tensor.shape for tensor in checkpoint.values()] == [(2,), (2,), (3,), (3, 3)]
        for name in checkpoint:
            with pytest.raises(FormatError, match=f"'{name}' can't be read: .*{name}"):
                ts.convert(path, path.with_suffix(".safetensors"), include=name)


def test_external_data(path):
    arrays = {"a": ARRAY, "b": random_array(2000, "int16")}
    model = helper.make_model(graph([numpy_helper.from_array(array, name) for name, array in arrays.items()]))
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)
    assert_holds(path, arrays)
    path.with_name("net.data").write_bytes(ARRAY.tobytes())
    with pytest.raises(FormatError, match=r"'b' can't be read: .*net\.data: the file is truncated"):
        ts.open(path)
    path.with_name("net.data").unlink()
    with pytest.raises(FormatError, match=r"'net\.data' is missing"):
        ts.open(path)


def test_external_data_stays_in_the_folder(path, tmp_path):
    (blob := tmp_path / "blob").write_bytes(ARRAY.tobytes())
    for location in ("../blob", blob, ""):
        with pytest.raises(FormatError, match="not a file inside the model's folder"):
            ts.open(write(path, [external("w", location=location)]))
    path.with_name("link").symlink_to(blob)
    assert_holds(write(path, [external(name, location="link") for name in "ab"]), {"a": ARRAY, "b": ARRAY})
    assert ts.open(path).ties == [["a", "b"]]


@pytest.mark.parametrize("data", [{"raw_data": bytes(16)}, {"int64_data": [300, 300]}, {"int64_data": [1] * 4}, {}])
def test_data_that_does_not_fit_the_shape(path, data):
    write(path, [TensorProto(name="w", dims=[3], data_type=TensorProto.INT64, **data)])
    with pytest.raises(FormatError, match=r"'w'.* need"):
        ts.convert(path, path.with_suffix(".safetensors"))


@pytest.mark.parametrize(("name", "shortest"), [("net.onnx", 2), ("download", 9)])
def test_truncation(path, name, shortest):
    whole = write(path, [numpy_helper.from_array(ARRAY, "w")], [constant("k", value_int=1)]).read_bytes()
    for length in range(shortest, len(whole)):
        path.with_name(name).write_bytes(whole[:length])
        with pytest.raises(FormatError, match="the file is truncated"):
            ts.open(path.with_name(name))


def test_a_mutated_file_gives_values_or_our_error(path):
    tensors = [helper.make_tensor("a", TensorProto.INT8, [2], [-1, 2]), external("b", location="b", offset=0)]
    path.with_name("b").write_bytes(ARRAY.tobytes())
    whole = write(path, tensors, [constant("k", value_floats=[1.0, 2.0])]).read_bytes()
    for position in range(len(whole)):
        for byte in (0, 1, 0x7F, 0xFF, whole[position] ^ 2):
            path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
            try:
                with ts.open(path) as checkpoint:
                    for tensor in checkpoint.values():
                        tensor.tobytes()
            except ts.TensorsmithError:
                pass


def test_other_files_are_not_claimed(tmp_path):
    random = np.random.default_rng(0)
    others = [
        numpy_helper.from_array(ARRAY).SerializeToString(),
        *(b"\x08\x07" + random.bytes(500) for _ in range(500)),
    ]
    for content in others:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(UnknownFormatError):
            ts.open(tmp_path / "other")


def test_memory_is_bounded(path, peak_mebibytes):
    large = TensorProto(name="w", dims=[50_000_000], data_type=TensorProto.FLOAT).SerializeToString()
    write_encoded(path, large + message(9, bytes(200_000_000)))
    assert peak_mebibytes("verify", path) < 150
    varints = TensorProto(name="w", dims=[20_000_000], data_type=TensorProto.INT64).SerializeToString()
    write_encoded(path, varints + message(7, bytes(20_000_000)))
    assert peak_mebibytes("verify", path) < 150
