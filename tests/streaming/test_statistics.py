"""`inspect --stats` and `show`, against float64 NumPy."""

import ml_dtypes  # noqa: F401 - registers its dtypes with NumPy
import numpy as np
import pytest
import torch
from oracles import random_array

import tensorsmith as ts
from tensorsmith.commands.plot import heat_map
from tensorsmith.streaming.executor import Executor


def stats(tmp_path, array):
    ts.save({"w": array}, tmp_path / "a.safetensors")
    return ts.inspect(tmp_path / "a.safetensors", stats=True)["tensors"][0]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "int16", "int64", "complex64"])
def test_statistics(tmp_path, dtype):
    array = random_array(300_007, dtype) + (1e9 if dtype == "float64" else 0)
    array = array.astype(dtype)
    if "float" in dtype:
        array[[5, 70_000, 70_001]] = [np.nan, np.inf, -np.inf]
    found, values = stats(tmp_path, array), np.abs(array.astype("c16")) if "complex" in dtype else array.astype("f8")
    finite = values[np.isfinite(values)]
    assert [found[key] for key in ("min", "max", "zeros", "nan", "inf")] == [
        finite.min(), finite.max(), np.sum(values == 0), np.isnan(values).sum(), np.isinf(values).sum(),
    ]  # fmt: skip
    assert [found["mean"], found["std"]] == pytest.approx([finite.mean(), finite.std()], rel=1e-8)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.int64([2**60 + 1, -(2**62) - 1]), {"max": 2**60 + 1, "min": -(2**62) - 1, "overflows_float16": False}),
        (np.float32([65519, np.inf]), {"overflows_float16": False}),
        (np.float32([-65520]), {"overflows_float16": True}),
        (np.float32([np.nan]), {"min": None, "std": None}),
        (np.zeros((0, 2)), {"mean": None, "zeros": 0}),
    ],
)
def test_edge_cases(tmp_path, array, expected):
    assert expected.items() <= stats(tmp_path, array).items()


def test_show(cli, tmp_path):
    ts.save({"w": (array := random_array((50, 40))), "big": [1e6]}, tmp_path / "a.safetensors")
    preview = ts.show(tmp_path / "a.safetensors", "w")
    assert preview.counts == np.histogram(array.astype(np.float64), 96)[0].tolist()
    assert str(array[-2:, :3]) in cli("show", "a.safetensors", "w", "--slice", "-2:, :3").out
    assert "overflows float16" in cli("inspect", "a.safetensors", "--stats").out
    assert cli("show", "a.safetensors", "bigg").is_error("Did you mean 'big'")
    assert cli("show", "a.safetensors", "w", "--slice", "0:4;2").is_error("not a slice")
    assert cli("show", "a.safetensors", "w", "--slice", "50").is_error("index 50", "length 50")


@pytest.mark.parametrize("shape", [(700, 2500), (3, 3_000_000), (5, 4)])
def test_the_heat_map_keeps_each_block_s_extreme(shape):
    array = random_array(shape)
    blocks = [-(-length // 256) for length in shape]
    padded = np.pad(array, [(0, -length % block) for length, block in zip(shape, blocks, strict=True)])
    expected = np.abs(padded).reshape(len(padded) // blocks[0], blocks[0], -1, blocks[1]).max((1, 3))
    np.testing.assert_array_equal(np.abs(heat_map(ts.asarray(array), Executor())), expected)


def test_plot_and_diff_stay_within_the_memory_promise(peak_mebibytes, tmp_path):
    torch.save({"$w_": torch.ones(8192, 8192).T}, tmp_path / "a.pt")
    assert peak_mebibytes("show", "a.pt", "$w_", "--plot", "w.png") < 150
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    assert peak_mebibytes("diff", "a.pt", "a.pt", "--threads", "16") < 150
