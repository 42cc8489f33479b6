"""torch loads what we write, under its strictest options."""

import zipfile

import pytest
import torch
from oracles import assert_holds, torch_bytes
from torch.utils.serialization import config

import tensorsmith as ts
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError
from tensorsmith.storage import zip_layout

TORCH_DTYPES = [getattr(torch, name) for name in DTYPES if hasattr(torch, name)] + [torch.float4_e2m1fn_x2]

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.pt"


def rewritten(state, path, **options):
    torch.save(state, source := path.with_name("source.pt"))
    return ts.convert(source, path, verify=True, **options)


def assert_loads(path, expected):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        found = torch.load(path, weights_only=True, mmap=mmap)
        assert list(found) == list(expected)
        for name, tensor in expected.items():
            assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
            assert found[name].is_contiguous()
            assert found[name].data_ptr() % 64 == 0 or not tensor.numel()
            assert torch_bytes(found[name]) == torch_bytes(tensor)
    return found


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_dtype(path, dtype):
    tensor = torch.randint(2 if dtype == torch.bool else 256, (3, 32), dtype=torch.uint8).view(dtype)
    rewritten(state := {"w": tensor, "empty": tensor[:0]}, path)
    assert_loads(path, state)


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize(
    "thresholds", [{}, {"_ZIP64_FROM_BYTES": 0}, {"_ZIP64_FROM_BYTES": 2000}, {"_ZIP64_FROM_COUNT": 3}], ids=str
)
def test_shapes_names_and_zip64(path, monkeypatch, thresholds):
    for name, value in thresholds.items():
        monkeypatch.setattr(zip_layout, name, value)
    base = torch.randn(30, 40)
    state = {"z": base, "größe 🙂": base.T, "a/b\n": base[1::2, 3], "": base[0, 0], "wide": torch.empty(2**33, 0)}
    ts.save(state, path)
    assert (b"PK\6\6" in path.read_bytes()[-100:]) == bool(thresholds)
    assert_loads(path, state)
    assert_holds(path, state)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_tied_model_keeps_one_storage_and_loads(path, dtype):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    rewritten(model.state_dict(), path, dtype=dtype)
    found = assert_loads(path, (model.bfloat16() if dtype else model).state_dict())
    assert found["0.weight"].data_ptr() == found["2.weight"].data_ptr()
    model.load_state_dict(found)
    with ts.open(path) as checkpoint:
        assert checkpoint.ties == [["0.weight", "2.weight"]]


@config.patch({"load.calculate_storage_offsets": True})
def test_torch_reads_our_offsets_even_when_told_to_compute_them(path):
    ts.save(state := {str(n): torch.randn(n) for n in range(1, 40)}, path)
    assert_loads(path, state)


def test_metadata_is_reported_and_stays_out_of_the_state_dict(path):
    result = rewritten({"epoch": 3, "model": {"w": torch.ones(2)}}, path)
    assert "'epoch'" in result.left_out[0]
    assert_loads(path, {"model.w": torch.ones(2)})


def test_no_tensors(path):
    ts.save({}, path)
    assert_loads(path, {})


@pytest.mark.parametrize(
    ("dtype", "shape", "cause"), [("float6_e2m3fn", (4,), "no float6"), ("float4", (2, 3), "pairs")]
)
def test_what_torch_cannot_hold_is_refused(path, dtype, shape, cause):
    with pytest.raises(ArgumentError, match=f"{cause}.*'w'.*--exclude"):
        ts.save({"w": ts.asarray(bytes(3), dtype, shape=shape)}, path)
    assert not path.exists()
