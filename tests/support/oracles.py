"""Helpers that state expectations in terms of the reference libraries."""

import json

import numpy as np
import safetensors
import torch

import tensorsmith as ts


def torch_bytes(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(ours, expected):
    """Equal in dtype, shape and every bit. `expected` is from torch or NumPy."""
    is_torch = isinstance(expected, torch.Tensor)
    assert ours.dtype.name == (str(expected.dtype).removeprefix("torch.") if is_torch else expected.dtype.name)
    assert ours.shape == tuple(expected.shape)
    native = None if is_torch else expected.astype(expected.dtype.newbyteorder("="))
    assert ours.tobytes() == (torch_bytes(expected) if is_torch else native.tobytes())


def assert_holds(path, expected, **options):
    with ts.open(path, **options) as checkpoint:
        assert sorted(checkpoint) == sorted(expected)
        for name, tensor in expected.items():
            assert_same(checkpoint[name], tensor)


def safetensors_metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def write_safetensors_header(path, header, data=b""):
    encoded = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return path


def random_array(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal(shape) * 10
    return np.asarray(np.abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)
