"""Operations on 8192x8192 elements in memory, each into a new output."""

import itertools

import ml_dtypes  # noqa: F401 - registers its dtypes with NumPy
import numpy as np
import torch
from harness import Row, call

import tensorsmith as ts

FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
CAST_TARGETS = {("float32", "bfloat16"): 2, ("float8_e4m3fn", "float32"): 4}


def matrix():
    return np.random.default_rng(0).standard_normal((8192, 8192), np.float32)


def row(work, array, target, ours, with_torch, with_numpy, floor=None):
    tensor = ts.asarray(array)
    theirs = torch.from_dlpack(tensor)
    peers = {"torch": call(lambda: with_torch(theirs)), "NumPy": call(lambda: with_numpy(array))}
    return Row(work, call(lambda: ours(tensor)), peers, target, floor)


def cast_row(array, source, target):
    return row(
        f"{source} to {target}",
        ts.asarray(array, source).numpy(),
        CAST_TARGETS.get((source, target), 1),
        lambda t: t.astype(target),
        lambda t: t.to(getattr(torch, target)),
        lambda a: a.astype(target),
    )


def rows(folder):
    array = matrix()
    plain_copy = {"plain copy": call(ts.asarray(array).copy)}
    yield row("Transposed copy", array.T, 3, ts.Tensor.copy, torch.Tensor.contiguous, np.ascontiguousarray, plain_copy)
    for shape in ((64, 64, 128, 128), (85, 3, 512, 512)):
        images = array.reshape(-1)[: np.prod(shape)].reshape(shape).transpose(0, 2, 3, 1)
        work = f"NCHW to NHWC, {'x'.join(map(str, shape))}"
        yield row(work, images, 3, ts.Tensor.copy, torch.Tensor.contiguous, np.ascontiguousarray, plain_copy)
    ranges = [(4 * n, 4 * n + 4) for n in np.random.default_rng(0).permutation(2048).tolist()]
    indices = np.concatenate([np.arange(*each) for each in ranges])
    yield row(
        "`copy_rows`, 2048 shuffled ranges",
        array,
        1,
        lambda t: t.copy_rows(ranges),
        lambda t: t.index_select(0, torch.from_numpy(indices)),
        lambda a: a[indices],
        plain_copy,
    )


def casts(folder):
    array = matrix()
    for pair in itertools.permutations(FLOATS, 2):
        yield cast_row(array, *pair)
