"""The tiny models that the manual's examples name. To follow along: `python tests/support/example_inputs.py FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import exported_models
import library_models
import numpy as np
import tiny_models
import torch
import torch.distributed as dist
from adapters import write_adapter
from example_run import write_diverged_run
from meta_files import write_meta
from packed_files import zip_of
from safetensors.torch import save_file
from sharded_files import write_dcp, write_zero
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorsmith as ts

WIDTH, LAYERS, RANKS = 256, 4, 4
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": exported_models.ROWS,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}


def noise(seed, *shape):
    """NumPy's, which is the same on any processor."""
    return torch.tensor(np.random.default_rng(seed).normal(0, 0.02, shape), dtype=torch.float32)


def llama():
    """In float32, with values that bfloat16 holds."""
    layer = {f"self_attn.{letter}_proj": (WIDTH, WIDTH) for letter in "qkvo"}
    layer |= {
        "mlp.gate_proj": (2 * WIDTH, WIDTH),
        "mlp.up_proj": (2 * WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, 2 * WIDTH),
    }
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {"model.embed_tokens": (exported_models.ROWS, WIDTH)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,), "lm_head": (exported_models.ROWS, WIDTH)}
    weights = {name: noise(seed, *shape) + ("norm" in name) for seed, (name, shape) in enumerate(shapes.items())}
    return {f"{name}.weight": weight.bfloat16().float() for name, weight in weights.items()}


def describe(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    exported_models.tokenizer_for("llama").save_pretrained(folder)
    return folder


def write_llamas(root):
    base = llama()
    sweep = [f"sweep/checkpoint-{step}" for step in (100, 200, 300)]
    for seed, name in enumerate(["base", "tuned", "code", "maths", *sweep]):
        state = dict(base)
        for layer in () if name == "base" else (2, 3):
            for number, letter in enumerate("qv"):
                change = noise([seed, layer, number], WIDTH, WIDTH) * (layer + 2 * number) / 50
                key = f"model.layers.{layer}.self_attn.{letter}_proj.weight"
                state[key] = base[key] + change
        save_file({key: each.bfloat16() for key, each in state.items()}, describe(root / name) / "model.safetensors")
    factors = {}
    for layer in range(LAYERS):
        module = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        factors[f"{module}.lora_A.weight"] = 4 * noise([layer, 1], 2, WIDTH)
        factors[f"{module}.lora_B.weight"] = 4 * noise([layer, 2], WIDTH, 2)
    write_adapter(root / "adapter", factors, base_model_name_or_path="base", target_modules=["v_proj"])
    torch.save(base, describe(root / "old-model") / "pytorch_model.bin")
    torch.save({"state_dict": base, "epoch": 3, "optimizer_states": [optimizer_state()]}, root / "last.ckpt")
    ts.convert(root / "base", root / "a.gguf", target="llama.cpp")


def optimizer_state():
    return {"state": {0: {"exp_avg": noise(0, 8, 4)}}, "param_groups": [{"lr": 0.1}]}


def write_rank_files(folder, state):
    for rank in range(RANKS):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
        mesh = init_device_mesh("cpu", (RANKS,))
        pieces = {name: each.chunk(RANKS)[rank].clone() for name, each in state.items()}
        sharded = {name: DTensor.from_local(piece, mesh, [Shard(0)]) for name, piece in pieces.items()}
        torch.save(sharded, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()


def write_shards(root):
    model = {f"model.{name}": each for name, each in llama().items()}
    moments = {f"optimizer.state.{name}.exp_avg": each / 100 for name, each in llama().items()}
    describe(write_dcp(root / "step-500", model | moments, RANKS))
    (root / "checkpoint-500").mkdir()
    write_dcp(root / "checkpoint-500/pytorch_model_fsdp_0", model, RANKS)
    write_rank_files(describe(root / "global_step_40/actor/huggingface").parent, llama())
    write_zero(root / "deepspeed-run", stage=2)
    write_meta(root / "Llama-2-13b", generation=2)


def write_small_files(root):
    head = noise(0, 8, 4)
    state = {"embed.weight": head, "h.mlp.weight": noise(1, 4, 2), "h.norm.weight": torch.ones(4)}
    state |= {"h.bias": torch.ones(4), "lm_head.weight": head}
    torch.save({f"_orig_mod.{name}": each for name, each in state.items()}, root / "model.pt")
    torch.save(optimizer_state(), root / "optimizer.pt")
    members = {"policy.pth": "model.pt", "policy.optimizer.pth": "optimizer.pt"}
    (root / "agent.zip").write_bytes(zip_of({name: (root / file).read_bytes() for name, file in members.items()}))


def write_inputs(root):
    shutil.copytree(Path(__file__).parents[2] / "examples", root / "examples")
    write_llamas(root)
    write_shards(root)
    write_small_files(root)
    write_diverged_run(root)
    tiny_models.saved("phi3", root / "phi3", num_key_value_heads=1, dtype=torch.float32)
    tiny_models.saved("qwen3-moe", root / "moe", dtype=torch.float32)
    library_models.pipeline().save_pretrained(root / "pipeline", variant="fp16")
    return root


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]))
