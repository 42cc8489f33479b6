"""The strided copy, and the checks that keep every kernel inside its buffers."""

import itertools
import os

import numpy as np
import pytest
from oracles import assert_same

import tensorsmith as ts
from tensorsmith import _native


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 1), (67, 531), (130, 64), (2, 3, 70, 5), (3, 2, 9, 17), (2, 4, 33, 8)])
def test_every_permutation(dtype, shape):
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    for axes in itertools.permutations(range(len(shape))):
        for view in (array.transpose(axes), array.transpose(axes)[::-1, ::2]):
            assert_same(ts.asarray(view).copy(), view)


@pytest.mark.parametrize(
    "call",
    [
        lambda data: _native.copy([5], 4, data, [1], 0, data, [0], 0),
        lambda data: _native.copy([2], 4, data, [-1], 0, data, [1], 0),
        lambda data: _native.copy([2], 4, data, [0], 0, data, [1], 3),
        lambda data: _native.copy([3, 3], 4, data, [2**62, 2**62], 0, data, [0, 0], 0),
        lambda data: _native.cast(data, "float32", data, "float64", False),
        lambda data: _native.cast(data[:3], "float16", data[:3], "bfloat16", False),
        lambda data: _native.copy_runs(data, [9], [8], data[:8]),
        lambda data: _native.copy_runs(data, [0], [16], data[:8]),
        lambda data: _native.swap_bytes(data[:5], 4),
    ],
)
def test_the_binding_checks_extents(call):
    with pytest.raises(ValueError, match=r"buffer|elements"):
        call(memoryview(bytearray(16)))


def test_the_instruction_set_can_be_forced(cli):
    assert "(baseline)" in cli("--version", env=os.environ | {"TENSORSMITH_ISA": "baseline"}).out
    assert cli("--version", env=os.environ | {"TENSORSMITH_ISA": "mmx"}).is_error("mmx", "baseline")
