"""Sharing memory with NumPy and torch, both ways."""

import array as stdlib_array
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from oracles import assert_same, random_array, torch_bytes

import tensorsmith as ts


@pytest.mark.parametrize(
    "dtype", ["bool", "uint16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_torch_both_ways_without_a_copy(dtype):
    theirs = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype)).T[1:, ::2]
    assert_same(ours := ts.asarray(theirs), theirs)
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.stride(), back.data_ptr()) == (theirs.dtype, theirs.stride(), theirs.data_ptr())
    assert ours.data_ptr == theirs.data_ptr()


def test_packed_float4_with_torch():
    theirs = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    back = torch.from_dlpack(ts.asarray(theirs)[1:, 2:])
    assert (back.dtype, torch_bytes(back.view(torch.uint8))) == (theirs.dtype, bytes([5, 6, 7, 9, 10, 11]))


def test_torch_flags_and_gradients():
    for theirs in (torch.ones(2, requires_grad=True), torch.tensor([1j]).conj(), torch.ones(2)._neg_view()):
        assert_same(ts.asarray(theirs), theirs)


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, ts.Tensor.numpy, lambda t: np.asarray(memoryview(t))])
def test_numpy_shares_memory_and_keeps_it_alive(export):
    array = random_array((4, 6))
    alive, expected = weakref.ref(array), array.T[1:].copy()
    with ts.Manager() as manager:
        exported = export(manager.asarray(array).T[1:])
    assert exported.flags.writeable
    assert np.shares_memory(exported, array)
    del array
    gc.collect()
    np.testing.assert_array_equal(exported, expected)
    assert alive() is not None
    del exported
    assert alive() is None


def test_an_unused_capsule_releases_its_memory():
    array = np.ones(3)
    alive, capsule = weakref.ref(array), ts.asarray(array).__dlpack__(max_version=(1, 0))
    del array
    assert alive() is not None
    del capsule
    assert alive() is None


def test_ml_dtypes_arrays_are_shared():
    array = np.ones((2, 3), ml_dtypes.bfloat16)
    assert np.shares_memory(np.asarray(ts.asarray(array).T), array)
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(ts.asarray(array))


def test_buffers_are_shared():
    for buffer in (bytearray(8), stdlib_array.array("d", [0])):
        ts.asarray(buffer, "float64")[0] = 1.5
        assert bytes(buffer) == np.float64(1.5).tobytes()
    with pytest.raises(ValueError, match="read-only"):
        ts.asarray(bytes(8))[0] = 1


def test_stored_tensors_are_mapped_and_read_only(tmp_path):
    ts.save({"w": np.arange(6.0)}, path := tmp_path / "a.safetensors")
    before, tensor = path.read_bytes(), ts.open(path)["w"]
    for array in (tensor.numpy(), np.from_dlpack(tensor), np.asarray(tensor)):
        assert not array.flags.writeable
        assert (array.tolist(), array.flags.owndata) == ([0, 1, 2, 3, 4, 5], False)
    assert memoryview(tensor).readonly
    assert np.array(tensor).flags.writeable
    torch.from_dlpack(tensor).zero_()  # torch ignores the flag, which must neither crash nor reach the file
    assert path.read_bytes() == before
    assert tensor.tolist() == [0, 1, 2, 3, 4, 5]


def test_what_cant_be_shared_is_copied_unless_that_is_forbidden():
    unaligned = ts.asarray(memoryview(bytearray(b"?" + np.float32([1, 2]).tobytes()))[1:], "float32")
    for tensor in (unaligned, ts.asarray([2.0, 1.0])[::-1]):
        shared = torch.from_dlpack(tensor)
        assert (shared.tolist(), shared.data_ptr() % 4) == ([1, 2], 0)
        with pytest.raises(BufferError, match="copy"):
            np.from_dlpack(tensor, copy=False)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(unaligned, copy=False)
