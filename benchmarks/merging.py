"""Merging an adapter into a Llama, and Llamas with each other, as whole processes.

mergekit pins its own transformers, so MERGEKIT_YAML names the `mergekit-yaml` of an environment that has it.
"""

import json
import os
from functools import partial

import models
import numpy as np
from harness import Command, Row, script, tensorsmith
from quantizing import SIZES, write_llama

import tensorsmith as ts

PEFT = """
import sys, torch, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
TARGETS = {"linear": 10, "slerp": 8, "ties": 20}


def write_adapter(llama, rank, path):
    """On every linear layer, in float32, as peft saves it."""
    random, tensors = np.random.default_rng(0), {}
    with ts.open(llama) as base:
        shapes = {name.removesuffix(".weight"): tensor.shape for name, tensor in base.items() if "_proj" in name}
    for module, (outputs, inputs) in shapes.items():
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = random.standard_normal(shape, np.float32) / 100
    path.mkdir()
    ts.save(tensors, path / "adapter_model.safetensors")
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 32, "target_modules": targets}
    (path / "adapter_config.json").write_text(json.dumps(config))


def write_tuned(llama, seed, path):
    """The base, with noise of a tenth of its weights' size."""
    with ts.open(llama) as base:
        described = [f"{name}={'x'.join(map(str, tensor.shape))}" for name, tensor in base.items()]
        ts.generate(
            file := path.with_suffix(".safetensors"), described, dtype="bfloat16", fill="normal:0,0.002", seed=seed
        )
        with ts.open(file) as noise:
            ts.save({name: base[name] + noise[name] for name in base}, f"{path}/", like=base)
    file.unlink()


def recipe_of(method, base, tuned):
    recipe = {"merge_method": method, "dtype": "bfloat16"} | ({} if method == "linear" else {"base_model": str(base)})
    if method == "slerp":
        return recipe | {"models": [{"model": str(tuned[0])}], "parameters": {"t": 0.4}}
    parameters = {"weight": 0.5} | ({} if method == "linear" else {"density": 0.5})
    return recipe | {"models": [{"model": str(each), "parameters": parameters} for each in tuned]}


def adapter_rows(folder, label, llama, options, *, is_long):
    out = options["output"]
    copy = {"our plain copy": tensorsmith("convert", llama, f"{out}/", **options)}
    for rank in (16, 256):
        adapter = models.made(folder / f"lora-{rank}-{llama.name}", partial(write_adapter, llama, rank))
        ours = tensorsmith("convert", llama, f"{out}/", "--lora", adapter, **options)
        work = f"A rank-{rank} LoRA into a {label} Llama"
        peft = {"peft": script(PEFT, llama, adapter, out, **options)}
        yield Row(work, ours, peft, 8 if rank == 16 and not is_long else None, is_long=is_long)
        if rank == 16:
            yield Row(work, ours, copy, 1 / 2.5)


def rows(folder):
    out, mergekit = folder / "merged-out", os.environ.get("MERGEKIT_YAML")
    for number, (label, size) in enumerate(SIZES.items()):
        llama = models.made(folder / f"llama-{size[1]}", partial(write_llama, size))
        options = {"output": out, "warm_bytes": sum(path.stat().st_size for path in llama.iterdir()) * 5 // 4}
        yield from adapter_rows(folder, label, llama, options, is_long=number > 0)
        seeds = range(1, 3 if number else 9)
        tuned = [models.made(folder / f"tuned-{seed}-{size[1]}", partial(write_tuned, llama, seed)) for seed in seeds]
        merges = [(method, 2) for method in TARGETS] + (
            [] if number else [("dare_ties", 2), ("linear", 8), ("ties", 8)]
        )
        for method, count in merges:
            recipe = folder / "merge.yml"
            recipe.write_text(json.dumps(recipe_of(method, llama, tuned[:count])))
            ours = tensorsmith("merge", "--recipe", recipe, f"{out}/", **options)
            theirs = Command([mergekit, recipe, out, "--no-copy-tokenizer", "--no-write-model-card"], **options)
            has_peer = mergekit and count == 2
            target = TARGETS.get(method) if has_peer and not number else None
            is_long = bool(number) or (has_peer and "ties" in method)
            yield Row(
                f"`{method}` of {count} {label} Llamas",
                ours,
                {"mergekit": theirs} if has_peer else {},
                target,
                is_long=is_long,
            )
