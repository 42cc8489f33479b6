"""Quantising a Llama, and decoding one, as whole processes.

llm-compressor pins its own transformers, so LLMCOMPRESSOR_PYTHON names the Python of an environment that has it.
"""

import json
import os
from functools import partial

import models
import numpy as np
from harness import Command, Row, tensorsmith

import tensorsmith as ts

SIZES = {"1 GB": (10, 2048, 4864), "4.3 GB": (10, 4096, 11776)}  # layers, width and the MLP's width
SCHEMES = {"w4a16": "W4A16", "fp8_block": "FP8_BLOCK", "nvfp4": "NVFP4A16"}
MODEL_FREE_PTQ = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], sys.argv[2], scheme=sys.argv[3], ignore=["lm_head", "model.embed_tokens"], device="cpu")
"""
GROUP, NF4_BLOCK = 128, 64


def write_folder(path, tensors, size, quantization=None):
    layers, width, hidden = size
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 16000}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    config |= {"tie_word_embeddings": True, **({"quantization_config": quantization} if quantization else {})}
    ts.save(tensors, f"{path}/", config=config)


def write_llama(size, path):
    shapes = models.language_model_shapes(*size) | {"model.norm.weight": (size[1],)}
    described = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    ts.generate(weights := path.with_suffix(".safetensors"), described, dtype="bfloat16", fill="normal:0,0.02")
    with ts.open(weights) as tensors:
        write_folder(path, tensors, size)
    weights.unlink()


def random_words(random, *shape):
    return random.integers(-(2**31), 2**31, shape, np.int32)


def gptq_parts(random, outputs, inputs, *, desc_act):
    groups = np.arange(inputs, dtype=np.int32) // GROUP
    return {
        "qweight": random_words(random, inputs // 8, outputs),
        "qzeros": np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32),
        "scales": (random.random((inputs // GROUP, outputs)) / 100).astype(np.float16),
        "g_idx": random.permutation(groups) if desc_act else groups,
    }


def nf4_parts(random, outputs, inputs):
    """With double quantisation, as QLoRA has it."""
    blocks = outputs * inputs // NF4_BLOCK
    state = {"blocksize": NF4_BLOCK, "shape": [outputs, inputs], "nested_blocksize": 256, "nested_offset": 0.05}
    return {
        "weight": random_words(random, outputs * inputs // 8, 1).view(np.uint8).reshape(-1, 1),
        "weight.absmax": random.integers(256, size=blocks, dtype=np.uint8),
        "weight.quant_map": np.linspace(-1, 1, 16, dtype=np.float32),
        "weight.nested_absmax": random.random(blocks // 256, np.float32) / 100,
        "weight.nested_quant_map": np.linspace(-1, 1, 256, dtype=np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
PACKED = {
    "4-bit GPTQ": (partial(gptq_parts, desc_act=False), GPTQ),
    "4-bit GPTQ with `desc_act`": (partial(gptq_parts, desc_act=True), GPTQ),
    "NF4": (nf4_parts, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
}


def write_packed(llama, size, parts_of, quantization, path):
    random, tensors = np.random.default_rng(0), {}
    with ts.open(llama) as plain:
        for name, tensor in plain.items():
            parts = parts_of(random, *tensor.shape) if "_proj" in name else {"weight": tensor}
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        write_folder(path, tensors, size, quantization)


def rows(folder):
    out, python = folder / "quantized-out", os.environ.get("LLMCOMPRESSOR_PYTHON")
    for number, (label, size) in enumerate(SIZES.items()):
        llama = models.made(folder / f"llama-{size[1]}", partial(write_llama, size))
        options = {"output": out, "warm_bytes": sum(path.stat().st_size for path in llama.iterdir()) * 5 // 4}
        copy = {"our plain copy": tensorsmith("convert", llama, f"{out}/", **options)}
        for scheme, their_name in SCHEMES.items():
            ours = tensorsmith("convert", llama, f"{out}/", "--quantize", scheme, **options)
            work, has_target = f"A {label} Llama to `{scheme}`", scheme != "nvfp4"
            if python and has_target:
                theirs = Command([python, "-c", MODEL_FREE_PTQ, llama, out, their_name], **options)
                yield Row(work, ours, {"llm-compressor": theirs}, None if number else 10, is_long=number > 0)
            yield Row(work, ours, copy, 1 / 2.5 if has_target else None)
        for kind, (scheme, (parts_of, quantization)) in enumerate(PACKED.items()):
            write = partial(write_packed, llama, size, parts_of, quantization)
            packed = models.made(folder / f"packed-{kind}-{size[1]}", write)
            ours = tensorsmith("convert", packed, f"{out}/", "--dequantize", "--dtype", "bf16", **options)
            yield Row(f"{scheme} to a {label} bfloat16 Llama", ours, copy, 1 / 2.5)
