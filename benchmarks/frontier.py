"""A folder with as many tensors as the largest published models. They are tiny, so that their number is what costs."""

import json
import shutil

import ml_dtypes
import models
import numpy as np
from harness import Row, script, tensorsmith

import tensorsmith as ts

# As in Kimi-K2, which has one shard a layer.
LAYERS, EXPERTS = 61, 384
ATTENTION = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm")
BLOCK = 8

PARSE_JSON = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
json.loads((folder / "model.safetensors.index.json").read_bytes())
for path in folder.glob("*.safetensors"):
    with path.open("rb") as file:
        json.loads(file.read(int.from_bytes(file.read(8), "little")))
"""


def layer(number, random):
    experts = [*(f"experts.{expert}." for expert in range(EXPERTS)), "shared_experts."] if number else [""]
    modules = [f"self_attn.{name}" for name in ATTENTION]
    modules += [f"mlp.{expert}{name}" for expert in experts for name in MLP]
    tensors = {f"{norm}.weight": np.ones(32, ml_dtypes.bfloat16) for norm in NORMS}
    for module in modules:
        rows, columns = (32, 16) if module.endswith("down_proj") else (16, 32)
        tensors[f"{module}.weight"] = random.normal(size=(rows, columns)).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{module}.weight_scale_inv"] = random.random((rows // BLOCK, columns // BLOCK), np.float32)
    return {f"model.layers.{number}.{name}": array for name, array in tensors.items()}


def write_model(folder):
    folder.mkdir()
    random, weight_map = np.random.default_rng(0), {}
    for number in range(LAYERS):
        shard, tensors = f"model-{number + 1:05}-of-{LAYERS:05}.safetensors", layer(number, random)
        ts.save(tensors, folder / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
    config = {"model_type": "kimi_k2", "num_hidden_layers": LAYERS, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def rows(folder):
    model = models.made(folder / "frontier", write_model)
    copy = models.made(folder / "frontier-copy", lambda path: shutil.copytree(model, path))
    out, peer = folder / "frontier-out", {"Python's json, on the headers": script(PARSE_JSON, model)}
    yield Row("Inspect a folder of 139,000 tensors", tensorsmith("inspect", model), peer, target=1 / 4)
    yield Row("List that folder as JSON", tensorsmith("inspect", model, "--json"), peer)
    yield Row("Copy that folder", tensorsmith("convert", model, f"{out}/", output=out), peer)
    ours = tensorsmith("convert", model, f"{out}/", "--dequantize", "--dtype", "bf16", output=out)
    yield Row("Dequantise that folder to bfloat16", ours, peer, target=1 / 12)
    yield Row("Diff that folder and its copy", tensorsmith("diff", model, copy), peer)
    yield Row("Verify that folder", tensorsmith("verify", model), peer)
