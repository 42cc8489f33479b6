"""PyTorch's other containers and kinds of tensor: TorchScript, tar, sparse and quantised."""

import io
import pickle
import struct
import tarfile

import pytest
import torch
from oracles import assert_holds, assert_same, torch_bytes

import tensorsmith as ts

pytestmark = pytest.mark.filterwarnings("ignore")


def test_torchscript_gives_its_state_and_a_frozen_module_its_constants(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).eval()
    torch.jit.script(model).save(path := tmp_path / "a.pt")
    assert_holds(path, model.state_dict())
    torch.jit.freeze(torch.jit.script(model[0])).save(path)
    with ts.open(path) as checkpoint:
        assert all(name.startswith("CONSTANTS.c") for name in checkpoint)
        assert {each.tobytes() for each in checkpoint.values()} == set(map(torch_bytes, model[0].parameters()))


def test_the_tar_container(tmp_path):
    class ByKey(pickle.Pickler):
        def persistent_id(self, value):
            return "3" if value is ... else None

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    ByKey(root := io.BytesIO(), 2).dump({"w": ...})
    data = struct.pack("<q", 12) + torch_bytes(torch.arange(12.0))
    members = {
        "sys_info": dumps({}),
        "pickle": root.getvalue(),
        "tensors": dumps(1, (3, 2, torch.FloatTensor)) + struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1),
        "storages": dumps(1, (1, "cpu", torch.FloatStorage)) + data + dumps([(2, 1, 4, 8)]),
    }
    with tarfile.open(path := tmp_path / "a.pth", "w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    assert_holds(path, {"w": torch.arange(12.0)[5:11].reshape(3, 2).T})
    path.write_bytes(path.read_bytes()[:3700])
    with pytest.raises(ts.TensorsmithError, match="truncated"):
        ts.open(path)


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_sparse(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("tensorsmith.sources.scattered._GROUP_ELEMENTS", 16)
    dense = (torch.randn(12, 9, 2) * 9 * (torch.rand(12, 9, 1) < 0.3)).to(dtype)
    state = {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "csr": dense[..., 0].to_sparse_csr(),
        "csc": dense[..., 0].to_sparse_csc(),
        "repeats": torch.sparse_coo_tensor([[2, 0, 2], [1, 0, 1]], torch.tensor([1, 2, 4], dtype=dtype), (3, 2)),
        "nothing": torch.zeros(2, 3, dtype=dtype).to_sparse(),
    }
    torch.save(state, path := tmp_path / "a.pt")
    with pytest.raises(ts.TensorsmithError, match=r"'coo'.*--densify"):
        ts.convert(path, tmp_path / "b.safetensors", dtype="f16")
    ts.convert(path, tmp_path / "b.safetensors", densify=True)
    assert_holds(tmp_path / "b.safetensors", {name: each.to_dense() + 0 for name, each in state.items()})
    assert_same(ts.open(path)["hybrid"][2:9, 1:].T, (dense + 0)[2:9, 1:].permute(2, 1, 0))


def test_a_sparse_index_outside_the_shape(tmp_path):
    torch.save(torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False), tmp_path / "a.pt")
    assert "index outside" in ts.verify(tmp_path / "a.pt").faults[0].message


@pytest.mark.usefixtures("tiny_chunks")
def test_quantised(tmp_path):
    weight = torch.randn(4, 5, 3, 2)
    state = {
        str(kind): torch.quantize_per_tensor(weight, 0.037, 3, kind)
        for kind in (torch.qint8, torch.quint8, torch.qint32)
    }
    for axis, count in enumerate(weight.shape):
        scales, zeros = torch.rand(count, dtype=torch.float64) / 9, torch.randint(-5, 5, (count,))
        state[f"axis{axis}"] = torch.quantize_per_channel(weight, scales, zeros, axis, torch.qint8)
    torch.save(state, path := tmp_path / "a.pt")
    assert ts.inspect(path)["tensors"][0]["stored_as"] == "quantized"
    with pytest.raises(ts.TensorsmithError, match="--dequantize"):
        ts.convert(path, tmp_path / "b.safetensors")
    ts.convert(path, tmp_path / "b.safetensors", dequantize=True)
    assert_holds(tmp_path / "b.safetensors", {name: each.dequantize() for name, each in state.items()})
