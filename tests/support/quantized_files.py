"""Quantised weights, packed in plain NumPy from each format's description, with the values that they stand for."""

import json
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import save_file

ROWS, COLUMNS, GROUP = 32, 96, 32
STEM = "layers.0.up_proj."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclass
class Packed:
    parts: dict  # by their suffix, the codes first
    values: np.ndarray
    settings: dict | None = None
    metadata: dict = field(default_factory=dict)

    @property
    def tensors(self):
        return {STEM + suffix: torch.as_tensor(part).contiguous().clone() for suffix, part in self.parts.items()}

    def write(self, folder, others=None):
        folder.mkdir()
        save_file(self.tensors | (others or {}), folder / "model.safetensors", self.metadata or None)
        config = {"hidden_size": COLUMNS} | ({"quantization_config": self.settings} if self.settings else {})
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def write_shards(self, folder):
        """One for each part."""
        self.write(folder)
        (folder / "model.safetensors").unlink()
        files = {name: f"model-{n:05}-of-{len(self.parts):05}.safetensors" for n, name in enumerate(self.tensors, 1)}
        for name, tensor in self.tensors.items():
            save_file({name: tensor}, folder / files[name], self.metadata or None)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        return [folder / file for file in files.values()]


def codes(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(0, 1 << bits, shape)


def scales(*shape):
    """Of few bits, so that every product is exact."""
    return ((codes(5, *shape) + 1) / 256).astype(np.float32)


def spread(factors, group=GROUP):
    return np.repeat(factors, group, axis=-1)


def stream(fields, bits, dtype=np.int32):
    """Each row as little-endian words, the lowest bits first."""
    digits = (fields[..., None] >> np.arange(bits) & 1).reshape(*fields.shape[:-1], -1)
    padding = -digits.shape[-1] % (8 * np.dtype(dtype).itemsize)
    padded = np.pad(digits, [(0, 0)] * (digits.ndim - 1) + [(0, padding)])
    return np.ascontiguousarray(np.packbits(padded, axis=-1, bitorder="little")).view(dtype)


def high_first(nibbles):
    pairs = np.pad(nibbles.ravel(), (0, nibbles.size % 2)).reshape(-1, 2)
    return (pairs[:, 0] << 4 | pairs[:, 1]).astype(np.uint8)


def as_json(content):
    return np.array(list(json.dumps(content).encode()), np.uint8)


def float8(*shape):
    """The tensor and its values. The largest code is NaN."""
    tensor = torch.tensor(codes(7, *shape) % 127 + 128 * codes(1, *shape), dtype=torch.uint8).view(torch.float8_e4m3fn)
    return tensor, tensor.float().numpy()


def gptq(bits=4, version="gptq", desc_act=False, has_groups=True):
    q, zeros, s = codes(bits, ROWS, COLUMNS), codes(bits, ROWS, 3), scales(ROWS, 3)
    groups = np.arange(COLUMNS) // GROUP
    groups = np.random.default_rng(0).permutation(groups) if desc_act else groups
    qzeros = stream(zeros.T, bits)
    if version == "gptq":
        lowered = qzeros - stream(np.ones_like(zeros.T), bits)  # a zero point of 0 borrows from its neighbour
        qzeros = stream((zeros.T - 1) % 8, 3) if bits == 3 else lowered
    parts = {"qweight": stream(q, bits).T, "qzeros": qzeros, "scales": s.T.astype(np.float16)}
    parts |= {"g_idx": groups.astype(np.int32)} if has_groups else {}
    settings = {"bits": bits, "group_size": GROUP, "desc_act": desc_act, "checkpoint_format": version}
    return Packed(parts, (q - zeros[:, groups]) * s[:, groups], {"quant_method": "gptq", **settings})


def awq():
    def words(fields):
        return stream(fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    q, zeros, s = codes(4, ROWS, COLUMNS), codes(4, ROWS, 3), scales(ROWS, 3)
    parts = {"qweight": words(q.T), "qzeros": words(zeros.T), "scales": s.T.astype(np.float16)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    return Packed(parts, (q - spread(zeros)) * spread(s), settings)


def bnb_4bit(shape=(ROWS, COLUMNS), storage="uint8", is_double=False):
    q, table = codes(4, *shape), scales(16) - 1 / 16
    count = -(-q.size // 64)
    state, largest = {"shape": shape, "blocksize": 64, "dtype": "float32"}, scales(count)
    words = torch.tensor(high_first(q)).view(getattr(torch, storage))[:, None]
    parts = {"weight": words, "weight.absmax": largest, "weight.quant_map": table}
    if is_double:
        inner, inner_table, outer = codes(8, count), scales(256), scales(-(-count // 32))
        largest = inner_table[inner] * spread(outer)[:count] + 0.25
        state |= {"nested_blocksize": 32, "nested_offset": 0.25}
        parts["weight.absmax"] = inner.astype(np.uint8)
        parts |= {"weight.nested_absmax": outer, "weight.nested_quant_map": inner_table}
    parts["weight.quant_state.bitsandbytes__nf4"] = as_json(state)
    settings = {"quant_method": "bitsandbytes", "bnb_4bit_quant_storage": storage}
    return Packed(parts, table[q] * spread(largest, 64)[: q.size].reshape(shape), settings)


def bnb_int8():
    q, s = codes(8, ROWS, COLUMNS) - 128, scales(ROWS)
    parts = {"weight": q.astype(np.int8), "SCB": 127 * s, "weight_format": np.array(0, np.uint8)}
    return Packed(parts, q * s[:, None], {"quant_method": "bitsandbytes"})


def compressed_settings(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups}


def packed_integers(bits=4, symmetric=False, actorder=None):
    q, s = codes(bits, ROWS, COLUMNS), scales(ROWS, 3)
    zeros = np.full_like(s, 1 << bits - 1) if symmetric else codes(bits, ROWS, 3)
    groups = np.arange(COLUMNS) // GROUP
    groups = np.random.default_rng(0).permutation(groups) if actorder else groups
    parts = {"weight_packed": stream(q, bits), "weight_scale": s, "weight_shape": np.array(q.shape)}
    parts |= {} if symmetric else {"weight_zero_point": stream(zeros.T, bits).T}
    parts |= {"weight_g_idx": groups.astype(np.int32)} if actorder else {}
    settings = compressed_settings(num_bits=bits, group_size=GROUP, symmetric=symmetric, actorder=actorder)
    return Packed(parts, (q - zeros[:, groups]) * s[:, groups], settings)


def fp8_rows():
    (q, values), s = float8(ROWS, COLUMNS), scales(ROWS, 1)
    return Packed({"weight": q, "weight_scale": s}, values * s, compressed_settings(num_bits=8, type="float"))


def fp8_ragged_blocks():
    (q, values), s = float8(ROWS, COLUMNS), scales(2, 3)
    settings = {"quant_method": "fp8", "weight_block_size": [20, 40]}
    return Packed(
        {"weight": q, "weight_scale_inv": s}, values * np.kron(s, np.ones((20, 40)))[:ROWS, :COLUMNS], settings
    )


def kohya():
    (q, values), s = float8(ROWS, COLUMNS), scales(ROWS, 3)
    return Packed({"weight": q, "scale_weight": s[..., None]}, values * spread(s))


def comfy():
    q, values = float8(ROWS, COLUMNS)
    parts = {
        "weight": q,
        "weight_scale": np.array(0.5, np.float32),
        "comfy_quant": as_json({"format": "float8_e4m3fn"}),
    }
    return Packed(parts, values / 2)


def nvfp4(is_modelopt=False):
    q, (s, factors) = codes(4, ROWS, COLUMNS), float8(ROWS, COLUMNS // 16)
    words, values = stream(q, 4, np.uint8), E2M1[q] * spread(factors, 16) / 4
    if is_modelopt:
        parts = {"weight": words, "weight_scale": s, "weight_scale_2": np.array(0.25, np.float32)}
        return Packed(parts, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    parts = {"weight_packed": words, "weight_scale": s, "weight_global_scale": np.array([4], np.float32)}
    return Packed(parts, values, compressed_settings(num_bits=4, type="float", group_size=16))


def mxfp4(is_mlx=False):
    q, exponents = codes(4, ROWS, COLUMNS), codes(3, ROWS, 3) - 6
    s, values = (exponents + 127).astype(np.uint8), E2M1[q] * spread(2.0**exponents)
    if is_mlx:
        settings = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
        return Packed({"weight": stream(q, 4, np.uint32), "scales": s}, values, settings)
    settings = compressed_settings(num_bits=4, type="float", group_size=32)
    return Packed({"weight_packed": stream(q, 4, np.uint8), "weight_scale": s}, values, settings)


def mlx(bits=4, is_override=False):
    q, s, biases = codes(bits, ROWS, COLUMNS), scales(ROWS, 3), -scales(3, ROWS).T
    settings = {"bits": bits, "group_size": GROUP}
    settings = {"bits": 4, "group_size": 16, "mode": "nvfp4", STEM[:-1]: settings} if is_override else settings
    parts = {"weight": stream(q, bits, np.uint32), "scales": s, "biases": biases}
    return Packed(parts, q * spread(s) + spread(biases), settings)


def torchao():
    q, zeros, s = codes(8, ROWS, COLUMNS) - 128, codes(3, ROWS, 3) - 4, scales(ROWS, 3)
    parts = {"_weight_qdata": q.astype(np.int8), "_weight_scale": s, "_weight_zero_point": zeros.astype(np.int8)}
    described = {"_type": "Int8Tensor", "_data": {"block_size": [1, GROUP]}}
    described["_tensor_data_names"] = ["qdata", "scale", "zero_point"]
    metadata = {f"{STEM}weight": json.dumps(described), "norm.weight": '{"_type": "Tensor"}', "tensor_names": "[]"}
    return Packed(parts, (q - spread(zeros)) * spread(s), {"quant_method": "torchao"}, metadata)


def quanto(bits=4):
    if bits == 8:
        q, s = codes(8, ROWS, COLUMNS) - 128, scales(ROWS, 1)
        return Packed({"weight._data": q.astype(np.int8), "weight._scale": s}, q * s)
    q, s, shifts = codes(bits, 3 * ROWS, GROUP), scales(3 * ROWS, 1), scales(1, 3 * ROWS).T
    bands = sum(band << bits * number for number, band in enumerate(np.split(q, 8 // bits)))
    parts = {"weight._data._data": bands.astype(np.uint8), "weight._scale": s, "weight._shift": shifts}
    return Packed(parts, (q * s - shifts).reshape(ROWS, COLUMNS))


# One of each layout.
SCHEMES = {
    "gptq": lambda: gptq(desc_act=True),
    "awq": awq,
    "bnb-nf4": lambda: bnb_4bit(storage="bfloat16", is_double=True),
    "bnb-int8": bnb_int8,
    "packed": lambda: packed_integers(actorder="group"),
    "fp8": fp8_rows,
    "fp8-blocks": fp8_ragged_blocks,
    "nvfp4": nvfp4,
    "modelopt": lambda: nvfp4(is_modelopt=True),
    "mxfp4": mxfp4,
    "mlx": mlx,
    "mlx-mxfp4": lambda: mxfp4(is_mlx=True),
    "torchao": torchao,
    "quanto": quanto,
    "quanto-int8": lambda: quanto(8),
    "kohya": kohya,
    "comfy": comfy,
}
