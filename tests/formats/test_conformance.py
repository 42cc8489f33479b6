"""What every format that is both written and read must do: keep what it is given, or refuse it in the plan."""

import os

import numpy as np
import pytest
import torch
from oracles import assert_same, random_array

import tensorsmith as ts
from tensorsmith import formats
from tensorsmith.dtype import DTYPES

FORMATS = [format for format in formats.BUILT_IN if format.reader and format.writer]
HOLD_ONE_TENSOR = {"npy"}
ODD_NAMES = ["größe 🙂", 'say "hi"\n', "a/b", "a.b.0", "../up", "", "nul\0", "x" * 300, "arr_0", "a.npy", "lone\ud800"]
RANK_7 = (2, 3, 5, 2, 2, 1, 2)
GROUP_CLASH = ("a", "a/b", "a.b")


def dtypes(*starts):
    return {name for name in DTYPES if name.startswith(starts)}


BLOCKS = {name for name, dtype in DTYPES.items() if dtype.kind == "quantized"}
SMALL_FLOATS = dtypes("float4", "float6_", "float8")
NOT_IN_NUMPY = BLOCKS | SMALL_FLOATS | {"bfloat16", "complex32"}
# The dtypes, shapes and names that each format has no way to hold. It must keep all the others.
REFUSES = {
    "safetensors": BLOCKS | {"complex32", "complex128", "lone\ud800"},
    "pytorch": BLOCKS | dtypes("float6_"),
    "gguf": SMALL_FLOATS | dtypes("bool", "uint", "complex") | {RANK_7, "nul\0", "x" * 300, "lone\ud800"},
    "npy": NOT_IN_NUMPY | {GROUP_CLASH},
    "npz": NOT_IN_NUMPY | {"nul\0", "lone\ud800"},
    "hdf5": NOT_IN_NUMPY - {"bfloat16"} | {"", "nul\0", "lone\ud800", GROUP_CLASH},
    "ndlist": BLOCKS | SMALL_FLOATS | {"complex32", "complex128"},
    "burnpack": BLOCKS | SMALL_FLOATS | dtypes("complex") | {"lone\ud800"},
}

pytestmark = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)


@pytest.fixture
def path(tmp_path, format):
    return tmp_path / f"out{format.extensions[0]}"


def survives(tensors, path, format):
    """False if the format refuses. Otherwise it must give back the same names, dtypes, shapes and bits."""
    try:
        ts.save(tensors, path, dry_run=True, force=True)
    except ts.TensorsmithError:
        return False
    ts.save(tensors, path, force=True, verify=True)
    with ts.open(path.rename(path.with_name("told-by-content"))) as checkpoint:
        assert list(checkpoint) == (["tensor"] if format.name in HOLD_ONE_TENSOR else list(tensors))
        for found, given in zip(checkpoint.values(), map(ts.asarray, tensors.values()), strict=True):
            assert (found.dtype, found.shape, found.tobytes()) == (given.dtype, given.shape, given.tobytes())
    return True


def assert_refuses_only_what_it_must(cases, path, format):
    """`cases` maps what REFUSES calls each case to its tensors."""
    refused = {case for case, tensors in cases.items() if not survives(tensors, path, format)}
    assert refused == REFUSES[format.name] & cases.keys()


def test_dtypes(path, format):
    def sample(dtype):
        data = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=dtype.nbytes(512), dtype=np.uint8)
        return ts.asarray(data.tobytes(), dtype, shape=(2, 256))

    assert_refuses_only_what_it_must({name: {"w": sample(dtype)} for name, dtype in DTYPES.items()}, path, format)


@pytest.mark.usefixtures("tiny_chunks")
def test_shapes_and_strides(path, format):
    array = random_array((6, 5, 8))
    for view in (array, array.T, array[::-2, 1:, ::3], np.broadcast_to(array[0, 0], (3, 8)), array[:1, :1]):
        assert survives({"w": view}, path, format)
    unusual = (np.float32(3), array[:0], array[:, :0], array.reshape(RANK_7))
    assert_refuses_only_what_it_must({each.shape: {"w": each} for each in unusual}, path, format)


def test_names_and_their_order(path, format):
    several = {
        name: random_array(n + 1, dtype) for n, (name, dtype) in enumerate(zip("zam", ["i1", "f8", "f2"], strict=True))
    }
    assert survives(several, path, format) == (format.name not in HOLD_ONE_TENSOR)
    cases = {name: {name: random_array(3)} for name in ODD_NAMES}
    cases[GROUP_CLASH] = {name: random_array(n + 1) for n, name in enumerate(GROUP_CLASH)}
    assert_refuses_only_what_it_must(cases, path, format)


def test_metadata_is_kept_or_reported(path, format):
    result = ts.save({"w": random_array(3)}, path, metadata={"note": "café"})
    assert (ts.open(path).metadata.get("note") == "café") != any("'note'" in note for note in result.left_out)


def test_output_is_reproducible(path, format):
    outputs = set()
    for threads in (1, 3):
        ts.save({"w": random_array((3000, 1000)).T}, path, threads=threads, force=True)
        outputs.add(path.read_bytes())
    assert len(outputs) == 1


def test_a_truncated_file_is_refused_or_still_whole(path, format):
    ts.save({"w": (array := random_array(100))}, path)
    size = path.stat().st_size
    for length in range(size - 1, -1, -max(1, size // 200)):
        os.truncate(path, length)
        try:
            with ts.open(path) as checkpoint:
                found = [tensor.copy() for tensor in checkpoint.values()]
        except ts.TensorsmithError:
            continue
        assert len(found) == 1, length  # only padding was lost
        assert_same(found[0], array)


def test_a_mutated_file_gives_values_or_our_error(path, format):
    ts.save({"weight": random_array((3, 4))}, path, metadata={"note": "x"})
    whole, random, refusals = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        mutated = bytearray(whole)
        mutated[random.integers(min(len(whole), 400))] = random.choice([0, 1, 0x7F, 0x80, 0xFF, random.integers(256)])
        path.write_bytes(mutated)
        try:
            with ts.open(path) as checkpoint:
                for tensor in checkpoint.values():
                    if tensor.nbytes < 10**6:
                        tensor.tobytes()
        except ts.TensorsmithError:
            refusals += 1
    assert refusals


def test_memory_is_bounded(path, format, peak_mebibytes):
    torch.save(torch.ones(8192).expand(6000, 8192), path.with_name("big.pt"))
    assert peak_mebibytes("convert", "big.pt", path) < 150
    assert peak_mebibytes("verify", path) < 150


def test_encoding_in_memory_gives_the_file_s_bytes(path, format):
    ts.save(state := {"w": random_array((3, 4))}, path)
    assert ts.encode(state, format.name) == path.read_bytes()
    assert_same(*ts.decode(path.read_bytes()).values(), state["w"])
