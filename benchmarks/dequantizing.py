"""Decoding quantised weights."""

import json

import gguf
import models
import numpy as np
import safetensors.torch
import torch
from harness import Row, call, script, tensorsmith

import tensorsmith as ts

TORCH_FP8 = """
import sys, torch, safetensors.torch
state, out = safetensors.torch.load_file(sys.argv[1] + "/model.safetensors"), {}
for name, weight in state.items():
    if (scales := state.get(name + "_scale_inv")) is not None:
        blocks = weight.float().view(len(scales), 128, -1, 128)
        out[name] = blocks.mul_(scales[:, None, :, None]).view(weight.shape).bfloat16()
safetensors.torch.save_file(out, sys.argv[2])
"""


def fp8_model(path):
    state = {}
    for name, weight in models.language_model().items():
        if weight.ndim == 2:
            state[name] = (weight * 1000).to(torch.float8_e4m3fn)
            state[f"{name}_scale_inv"] = torch.rand(weight.shape[0] // 128, weight.shape[1] // 128) / 1000
    path.mkdir()
    safetensors.torch.save_file(state, path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (path / "config.json").write_text(json.dumps(config))


def rows(folder):
    model, out = models.made(folder / "fp8", fp8_model), folder / "out.safetensors"
    ours = tensorsmith("convert", model, out, "--dequantize", "--dtype", "bfloat16", output=out)
    yield Row("500 MB of FP8 blocks to bfloat16", ours, {"torch": script(TORCH_FP8, model, out, output=out)}, 4)
    for name in ("Q4_K", "Q6_K", "Q8_0"):
        yield blocks_row(gguf.GGMLQuantizationType[name])


def blocks_row(kind):
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    # Bytes below 64 make every scale a finite number.
    blocks = np.random.default_rng(0).integers(8, 64, size=(8192, 8192 // size * nbytes), dtype=np.uint8)
    tensor = ts.asarray(blocks.tobytes(), kind.name, shape=(8192, 8192))
    peers = {"gguf": call(lambda: gguf.dequantize(blocks, kind))}
    return Row(f"{kind.name} to float32, in memory", call(lambda: tensor.astype("float32")), peers, 4)
