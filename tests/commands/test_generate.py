"""`generate`"""

import h5py
import numpy as np
import pytest
import torch
from oracles import assert_holds

import tensorsmith as ts


def test_the_two_files_of_one_s_tensor_gen(cli, tmp_path):
    assert cli("generate", "in_t_caffe.hdf5", "--tensor", "x=1x2x2x2", "--byte-order", "big").status == 0
    assert cli("generate", "t_tf.dat", "--tensor", "x=1x2x2x2", "--permute", "x=0,2,3,1", "--verify").status == 0
    with h5py.File(tmp_path / "in_t_caffe.hdf5") as file:
        dataset = file["x"]
        assert (list(file), dataset.dtype.str, dataset.shape, dataset.chunks, dict(dataset.attrs)) == (
            ["x"],
            ">f4",
            (1, 2, 2, 2),
            None,
            {},
        )
        assert dataset[...].ravel().tolist() == [10, 20, 30, 40, 50, 60, 70, 80]
    assert np.fromfile(tmp_path / "t_tf.dat", "<f4").tolist() == [10, 50, 20, 60, 30, 70, 40, 80]


def test_shapes_dtypes_and_like(tmp_path):
    torch.save({"w": torch.empty(2, 3, dtype=torch.bfloat16, device="meta")}, tmp_path / "model.pt")
    specs = ["scalar=", "none=0x3", "long=300,500:I32"]
    ts.generate(tmp_path / "a.safetensors", specs, like=tmp_path / "model.pt", fill="ramp:step=2, start=-1")
    expected = {
        "w": (torch.arange(6).reshape(2, 3) * 2 - 1).bfloat16(),
        "scalar": torch.tensor(-1.0),
        "none": torch.ones(0, 3),
    }
    assert_holds(
        tmp_path / "a.safetensors", {**expected, "long": torch.arange(150_000).int().reshape(300, 500) * 2 - 1}
    )


@pytest.mark.parametrize(
    ("fill", "mean", "std"),
    [
        ("zeros", 0, 0),
        ("ones", 1, 0),
        ("uniform:-1,3", 1, 4 / 12**0.5),
        ("normal:2,0.5", 2, 0.5),
        ("bernoulli:0.2", 0.2, 0.4),
    ],
)
def test_fills_and_seeds(tmp_path, fill, mean, std):
    def values(specs, name="a", **options):
        ts.generate(tmp_path / "a.safetensors", specs, fill=fill, force=True, **options)
        return ts.open(tmp_path / "a.safetensors")[name].copy().numpy()

    first = values({"a": (700, 1000)}, seed=1, threads=1)
    assert [first.mean(), first.std()] == pytest.approx([mean, std], abs=0.01)
    np.testing.assert_array_equal(values(["b=5", "a=700x1000"], seed=1, threads=3, permute="a=1,0"), first.T)
    for other in (values("a=700x1000", seed=2), values("b=700x1000", "b", seed=1)):
        assert np.array_equal(other, first) == (std == 0)
    assert np.array_equal(first.flat[:65536], first.flat[65536:131072]) == (std == 0)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("a.npy", "nothing to generate"),
        ("a.npy --tensor x=2x-3", "NAME=2x3x4"),
        ("a.npy --tensor x=2 --fill noise", "uniform"),
        ("a.npy --tensor x=2 --fill normal:1,2,3", "mean and std"),
        ("a.npy --tensor x=20:int8", "'x' holds 130"),
        ("a.npz --tensor x=2 --tensor x=3", "same name"),
        ("a.dat --tensor x=2 --tensor y=3", "exactly one"),
        ("a.npy --tensor x=2 --byte-order big", "little-endian"),
    ],
)
def test_mistakes(cli, tmp_path, arguments, phrase):
    assert cli("generate", *arguments.split()).is_error(phrase)
    assert not list(tmp_path.iterdir())


def test_memory_is_constant(peak_mebibytes):
    assert peak_mebibytes("generate", "a.gguf", "--tensor", "x=8192x8192:bf16", "--fill", "uniform") < 150


def test_like_keeps_ties(tmp_path):
    tied = ts.asarray([1.0, 2.0])
    ts.save({"a": tied, "b": tied, "c": tied.copy()}, tmp_path / "model.pt")
    ts.generate(tmp_path / "like.pt", like=tmp_path / "model.pt", fill="normal")
    assert ts.inspect(tmp_path / "like.pt")["ties"] == [["a", "b"]]
