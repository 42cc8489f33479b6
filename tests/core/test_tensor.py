"""Tensor against NumPy, in memory and stored."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from oracles import assert_same, random_array

import tensorsmith as ts
from tensorsmith.storage.local import LocalFile


@pytest.fixture
def in_memory(device):
    return lambda *given: ts.asarray(*given).to(device).copy()


@pytest.fixture(params=["memory", "stored"])
def make(request, tmp_path, device, in_memory):
    if request.param == "stored" and device != "cpu":
        pytest.skip("a stored tensor is on no GPU")

    def stored(array):
        ts.save({"w": array}, tmp_path / "a.safetensors", force=True)
        return ts.open(tmp_path / "a.safetensors")["w"]

    return stored if request.param == "stored" else in_memory


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    return sizes


def step(draw, tensor, array):
    """One random operation, applied to both."""
    operation = draw(st.sampled_from(["index", "transpose", "reshape", "broadcast", "cast", "rows", "join", "copy"]))
    if operation == "index":
        index = draw(npst.basic_indices(array.shape, allow_newaxis=True))
        return tensor[index], np.asarray(array[index])
    if operation == "transpose":
        axes = draw(st.permutations(range(array.ndim)))
        return tensor.transpose(axes), array.transpose(axes)
    if operation == "reshape":
        factors = [n for n in range(1, array.size + 1) if array.size % n == 0] or [0]
        shape = draw(st.permutations([first := draw(st.sampled_from(factors)), 1, array.size // (first or 1)]))
        return tensor.reshape(shape), array.reshape(shape)
    if operation == "broadcast" and array.ndim < 6:
        shape = (2, *(3 if length == 1 else length for length in array.shape))
        return tensor.broadcast_to(shape), np.broadcast_to(array, shape)
    if operation == "cast":
        dtype = draw(st.sampled_from(["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "int16"]))
        return tensor.astype(dtype), array.astype(np.float32).astype(dtype)
    if operation == "rows" and array.ndim:
        ranges = draw(st.lists(st.lists(st.integers(0, len(array)), min_size=2, max_size=2).map(sorted), max_size=4))
        return tensor.copy_rows(ranges), np.concatenate([array[:0], *(array[start:stop] for start, stop in ranges)])
    if operation == "join" and array.ndim:
        axis = draw(st.integers(-array.ndim, array.ndim - 1))
        return ts.concatenate([tensor, tensor[::-1]], axis), np.concatenate([array, array[::-1]], axis)
    return tensor.copy(), array


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("seed", range(3))
@given(data=st.data())
def test_random_chains_agree_with_numpy(make, seed, data):
    array = random_array(data.draw(npst.array_shapes(min_dims=seed, max_dims=seed + 2, max_side=6)), seed=seed)
    tensor = make(array)
    for _ in range(data.draw(st.integers(1, 6))):
        tensor, array = step(data.draw, tensor, array)
    assert_same(tensor, array)
    assert tensor.numpy().tobytes() == array.tobytes()
    assert tensor.tolist() == array.tolist()


@given(data=st.data())
def test_reshape_is_a_view_whenever_numpy_makes_one(data):
    base = np.zeros((4, 6, 2, 3))
    array = base[data.draw(npst.basic_indices(base.shape, min_dims=1))]
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    first = data.draw(st.sampled_from([n for n in range(1, 145) if array.size % n == 0]))
    shape = (first, array.size // first)
    assert np.shares_memory(ts.asarray(array).reshape(shape).numpy(), base) == np.shares_memory(
        array.reshape(shape), base
    )


def test_properties(make, device):
    tensor = make(np.zeros((4, 5), np.float16))
    assert (tensor.ndim, tensor.size, tensor.nbytes, tensor.itemsize, len(tensor)) == (2, 20, 40, 2, 4)
    assert (tensor.dtype, tensor.dtype.typestr, tensor.device) == ("float16", "<f2", device)
    assert (tensor.stream is None) == (device == "cpu")
    assert (tensor.is_contiguous, tensor.T.is_contiguous, tensor.T.strides) == (True, False, (1, 5))
    assert (tensor.memory is None) == (tensor.data_ptr is None) == (tensor.location is not None)


def test_slice_leaves_negative_ends_open(make):
    tensor = make(array := np.arange(20).reshape(4, 5))
    assert_same(tensor.slice([1, -1], [3, -1]), array[1:3])
    assert_same(tensor.slice([0, 1], [-2, 3]), array[:, 1:3])


def test_items(make):
    tensor = make(array := np.arange(6).reshape(2, 3) + 2**60)
    assert [tensor.item(1, -1), tensor.item((0, 1)), tensor.T.item(1), int(tensor[1, 0])] == (
        array.flat[[5, 1, 3, 3]]
    ).tolist()
    assert [row.tolist() for row in tensor] == array.tolist()


@pytest.mark.parametrize(
    ("action", "kind", "values"),
    [
        (lambda t: t[2], IndexError, "index 2 .* length 2"),
        (lambda t: t[0, 0, 0], IndexError, r"3 .*\(2, 3\)"),
        (lambda t: t[[0, 1]], IndexError, "copy_rows"),
        (lambda t: t[::0], ValueError, "zero"),
        (lambda t: t.item(), ValueError, r"\(2, 3\)"),
        (lambda t: t.item(6), IndexError, "6"),
        (lambda t: t.slice([0, 0], [2, 4]), IndexError, "0 to 4"),
        (lambda t: t.slice([0], [1]), ValueError, r"\(2, 3\)"),
        (lambda t: t.reshape(4, -1), ValueError, r"6 .*\(4, -1\)"),
        (lambda t: t.reshape(-2, -3), ValueError, r"\(-2, -3\)"),
        (lambda t: t.transpose(0, 0), ValueError, r"\(0, 0\)"),
        (lambda t: t.transpose(0, 2), IndexError, "axis 2"),
        (lambda t: t.broadcast_to((2, 4)), ValueError, r"\(2, 4\)"),
        (lambda t: t.copy_rows([(1, 3)]), IndexError, r"\(1, 3\)"),
        (lambda t: t.copy_rows([1]), ValueError, "pairs"),
        (lambda t: t.astype("flaot32"), ValueError, "float32"),
        (lambda t: ts.concatenate([t, t.T]), ValueError, r"\(3, 2\)"),
        (lambda t: ts.concatenate([t, t.astype("f16")]), ValueError, "float16"),
    ],
)
def test_mistakes(make, action, kind, values):
    with pytest.raises(kind, match=values) as caught:
        action(make(np.zeros((2, 3))))
    assert isinstance(caught.value, ts.TensorsmithError)


def test_a_stored_tensor_reads_only_what_is_asked_for(tmp_path, bytes_read):
    ts.save({"w": random_array((500, 4000))}, tmp_path / "a.safetensors")
    tensor = ts.open(tmp_path / "a.safetensors")["w"]
    bytes_read.clear()
    view = ts.concatenate([tensor.T.reshape(-1)[:4].astype("bf16"), tensor.copy_rows([(7, 9)])[1, :6].astype("bf16")])
    assert repr(tensor) == "<Tensor 'w' float32 [500, 4000], stored>"
    assert bytes_read == []
    view.tobytes()
    tensor[::100, 8:10].tobytes()
    assert sum(bytes_read) == 4 * (4 + 6 + 10)
    str(tensor)
    assert sum(bytes_read) < 1000
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] = 1


def test_closing_a_checkpoint_spares_what_was_read(tmp_path):
    ts.save({"w": [1.0, 2.0]}, tmp_path / "a.safetensors")
    with ts.open(tmp_path / "a.safetensors") as checkpoint:
        copied, mapped = checkpoint["w"].copy(), checkpoint["w"].numpy()
    assert copied.tolist() == mapped.tolist() == [1, 2]
    with pytest.raises(ts.TensorsmithError, match="closed"):
        checkpoint["w"].numpy()


@given(data=st.data())
def test_assignment_agrees_with_numpy(in_memory, data):
    tensor = in_memory(array := random_array((4, 4, 3)))
    index = data.draw(npst.basic_indices(array.shape))
    if data.draw(st.booleans()):
        tensor[index], array[index] = tensor.transpose(1, 0, 2)[index], array.transpose(1, 0, 2)[index].copy()
    else:
        tensor[index] = array[index] = random_array(np.shape(array[index])[-1:], "int16")
    assert_same(tensor, array)


def test_a_failed_assignment_changes_nothing(in_memory):
    tensor = in_memory([1, 2], "int8")
    with pytest.raises(OverflowError):
        tensor[:] = [3, 300]
    with pytest.raises(ValueError, match="read-only"):
        tensor.broadcast_to((2, 2))[0] = 0
    with pytest.raises(ValueError, match="int64"):
        tensor.assign(ts.asarray([3, 4]))
    assert tensor.tolist() == [1, 2]


def test_assign_copies_values_and_swap_exchanges_handles(in_memory):
    a, b = in_memory([1, 2]), in_memory([3, 4])
    view = a[1:]
    a.assign(b)
    b[1] = 5
    assert (view.tolist(), view.data_ptr - a.data_ptr, view.memory) == ([4], 8, a.memory)
    assert (a.swap(b).tolist(), b.tolist()) == ([3, 5], [3, 4])
    assert a.astype("int64").memory is not a.memory
    assert a.astype("int64", copy=False).memory is a.memory


def test_packed_floats(make):
    array = np.float32([[0.5, -1, 6, 0], [2, 3, -4, 1.5]]).astype(ml_dtypes.float4_e2m1fn)
    tensor = make(array)
    assert (tensor.nbytes, tensor.itemsize, tensor.item(1, 1), tensor[::-1, 2:].tolist()) == (
        4,
        0.5,
        3,
        [[-4, 1.5], [6, 0]],
    )
    assert_same(tensor.astype("f32")[:, 1:].T, array.astype(np.float32)[:, 1:].T)
    assert ts.concatenate([tensor, tensor], 1).numpy().tobytes() == np.concatenate([array, array], 1).tobytes()
    with pytest.raises(ValueError, match="astype"):
        tensor[:, 1:]
    (written := tensor.copy())[:, :2] = [1, -6]
    assert written.tolist() == [[1, -6, 6, 0], [1, -6, -4, 1.5]]


def test_asarray():
    assert_same(ts.asarray([[1, 2.5]]), np.float64([[1, 2.5]]))
    assert_same(ts.asarray(range(6), "bf16", shape=(2, -1)), np.arange(6).reshape(2, 3).astype("bfloat16"))
    assert_same(ts.asarray(np.float32([1, 2]).tobytes(), "float32"), np.float32([1, 2]))
    assert_same(ts.asarray(memoryview(np.int16([[1, 2]]))), np.int16([[1, 2]]))
    assert ts.asarray([2**64 - 1, 1], "uint64").tolist() == [2**64 - 1, 1]
    assert ts.asarray([2**53 + 1, 1.0], "<i8").tolist() == [2**53 + 1, 1]
    assert_same(ts.asarray(list(ts.asarray([1, 2], "bf16"))), np.array([1, 2], "bfloat16"))
    for bad in ([[1], [1, 2]], ["a"], None, {"a": 1}, np.ma.array([1])):
        with pytest.raises(ts.TensorsmithError):
            ts.asarray(bad)
    with pytest.raises(ValueError, match=r"3 elements .*\(2, 2\)"):
        ts.asarray([1, 2, 3], shape=(2, 2))


@pytest.mark.parametrize("dtype", ["bool", "uint64", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_serialising(make, dtype, shape):
    tensor = make(array := random_array(shape, dtype)).T
    assert_same(ts.Tensor.deserialize(json.loads(json.dumps(tensor.serialize()))), array.T)
    assert_same(pickle.loads(pickle.dumps(tensor)), array.T)
    assert_same(copy.deepcopy(tensor), array.T)


def test_burn_forms():
    assert_same(ts.Tensor.deserialize({"value": [1.0, 2.0], "shape": [2, 1]}, "f32"), np.float32([[1], [2]]))
    assert_same(ts.Tensor.deserialize({"bytes": [0, 60], "shape": [1], "dtype": "F16"}), np.float16([1]))
    assert_same(ts.Tensor.deserialize({"bytes": [0, 1, 0, 0], "shape": [], "dtype": {"Bool": "U32"}}), np.array(True))
    with pytest.raises(ValueError, match="fit"):
        ts.Tensor.deserialize({"value": [1], "shape": [2]})


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (5000,), (40, 3, 50), (7, 200)])
def test_text_is_numpy_s(make, shape):
    assert str(make(array := random_array(shape))) == str(array)


def test_a_dtype_pickles_and_is_frozen():
    from_first_release = (
        b"\x80\x04\x8c\x11tensorsmith.dtype\x8c\x05DType\x93)\x81](\x8c\x07float64\x8c\x05floatK\x08K\x01eb."
    )
    dtype = ts.asarray([1.0]).dtype
    for loaded in (pickle.loads(pickle.dumps(dtype)), pickle.loads(from_first_release)):
        assert (loaded, loaded.kind, loaded.block_bytes, loaded.block_size) == (dtype, "float", 8, 1)
    with pytest.raises(AttributeError):
        dtype.name = "float32"
