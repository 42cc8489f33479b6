"""Merging checkpoints of any kind, from the command's arguments, together with the options of any job."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import gguf_files
import merges
import numpy as np
import pytest
import torch
from merges import assert_near, llama_like, merge, read_folder, stacking, write_folder
from oracles import assert_holds
from safetensors.numpy import load_file, save_file

import tensorsmith as ts

TIES = {"method": "ties", "base": "base", "density": 0.5}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {name: write_folder(tmp_path / name, llama_like(seed)) for seed, name in enumerate(["base", "a", "b"])}


def mean_of(*models):
    return {name: np.mean([model[name] for model in models], axis=0, dtype=np.float64) for name in models[0]}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def saves(tmp_path):
    for step in (1, 2, 3):
        write_folder(tmp_path / f"run/checkpoint-{step}00", llama_like(step))
        torch.save({"state": torch.ones(3)}, f"run/checkpoint-{step}00/optimizer.pt")
    return [f"run/checkpoint-{step}00" for step in (1, 2, 3)]


def test_a_run_s_checkpoints_are_averaged(cli, saves):
    assert cli("merge", *saves, "mean/").status == 0
    assert_near(read_folder(Path("mean")), mean_of(*map(llama_like, (1, 2, 3))))
    assert sorted(os.listdir("mean")) == ["config.json", "model.safetensors"]
    merge("run/checkpoint-*", "globbed/")
    assert contents("globbed") == contents("mean")


def test_a_forgotten_destination_costs_no_checkpoint(cli, saves):
    before = contents(saves[-1])
    assert cli("merge", *saves, "--force").is_error("looks like one more checkpoint", "Add the output")
    assert contents(saves[-1]) == before
    assert cli("merge", "a", "b", "--base", "base", "--method", "ties").is_error("'b', is the output")


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "nothing to merge"),
        (["a"], {}, "there is only a"),
        (["run-*", "a"], {}, r"nothing matches run-\*"),
        (["0.3", "a", "b"], {"weights": 0.7}, "commas and no spaces"),
        (["a", "b"], {"weights": "1,2,3"}, "3 numbers for 2 models"),
        (["a", "b"], {"weights": "1,-1"}, "add up to 0"),
        (["a", "b"], {"weights": "nan"}, "expected a number"),
        (["a", "b"], {"method": "della"}, "'della' is not supported"),
        (["a", "b"], {"method": "ties"}, "needs a base model"),
        (["a", "b"], {"base": "base", "density": 0.5}, "linear takes no --density or --base"),
        (["a", "b"], TIES | {"density": 50}, "a fraction from 0 to 1, not 50"),
        (["a", "b", "base"], {"method": "slerp"}, "exactly 1 model beside the base, not 2"),
        (["a", "b"], {"method": "slerp", "weights": "1,2,3"}, "second model's share"),
        (["a", "base"], {"method": "model_stock", "base": "./base"}, "at least 2 models beside the base, not 1"),
        (["a"], {"recipe": {}, "weights": 0}, "leave out the sources and --weights"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(sources, options, message):
    with pytest.raises(ts.TensorsmithError, match=message):
        merge(sources, "out/", **options)
    assert not os.path.exists("out")


# Kinds of tensors and of files


def test_formats_and_dtypes_mix_and_the_first_gives_the_dtype():
    values = [torch.randn(40, 30, generator=torch.Generator().manual_seed(n)) for n in range(4)]
    stored = [values[0].bfloat16(), values[1].half(), values[2], values[3].T.contiguous().T]
    torch.save({"w": stored[0]}, "0.pt")
    np.savez("1.npz", w=stored[1].numpy())
    save_file({"w": stored[2].numpy()}, "2.safetensors")
    torch.save({"w": stored[3]}, "3.pt")
    mean = sum(each.float() / 4 for each in stored)
    merge("[0-3].*", "rounded.safetensors")
    assert_holds("rounded.safetensors", {"w": mean.bfloat16()})
    merge("[0-3].*", "exact.safetensors", dtype="fp32")
    assert_holds("exact.safetensors", {"w": mean})


def test_a_mean_neither_overflows_nor_loses_float64():
    for number in (1, 3):
        np.savez(f"{number}.npz", half=np.float16([60000]), double=np.float64([1 + number * 2**-40]))
    merge(["1.npz", "3.npz"], "out.npz")
    assert_holds("out.npz", {"half": np.float16([60000]), "double": np.float64([1 + 2**-39])})


@pytest.mark.parametrize(("options", "lead"), [({}, 1), ({"method": "slerp"}, 1), (TIES | {"base": "0.npz"}, 0)])
def test_integers_and_booleans_come_from_the_base_or_else_the_first(options, lead):
    for n in range(3):
        np.savez(f"{n}.npz", steps=np.int64(10 * n), mask=np.arange(3) == n, same=np.arange(4), w=np.ones(2))
    result = merge(["1.npz", "2.npz"], "out.npz", **options)
    assert_holds("out.npz", dict(np.load(f"{lead}.npz")))
    assert result.left_out == (f"other values of 'steps', 'mask' than those in {lead}.npz, as only floats are merged",)


def test_complex_scalar_and_empty_tensors_are_averaged():
    def state(n):
        return {
            "c": (n * torch.arange(6) * (1 + 2j)).reshape(2, 3).T,
            "s": torch.tensor(1.0 * n),
            "e": torch.ones(0, 3),
        }

    for n in (1, 3):
        torch.save(state(n) | {"cs": torch.tensor(1j * n, dtype=torch.complex128)}, f"{n}.pt")
    merge(["1.pt", "3.pt"], "out.pt")
    assert_holds("out.pt", state(2) | {"cs": torch.tensor(2j, dtype=torch.complex128)})


@pytest.mark.parametrize("method", ["linear", "ties", "dare_ties", "model_stock"])
def test_tied_tensors_stay_tied(method):
    for n in range(3):
        shared = torch.from_numpy(merges.tuned({"w": (8, 8)}, n)["w"])
        torch.save({"encoder": shared, "decoder": shared}, f"{n}.pt")
    options = {"density": 0.5} if method.endswith("ties") else {}
    merge(["1.pt", "2.pt"], "out.pt", method=method, base=None if method == "linear" else "0.pt", **options)
    state = torch.load("out.pt")
    assert state["encoder"].data_ptr() == state["decoder"].data_ptr()


def test_quantised_inputs_are_decoded_first():
    for n in (1, 2):
        tensors = merges.tuned({"model.layers.0.mlp.up_proj.weight": (16, 128)}, n)
        write_folder(Path(f"plain{n}"), tensors, model_type="llama")
    ts.convert("plain1", "small/", quantize="w4a16")
    ts.convert("small", "decoded/", dequantize=True)
    merge(["small", "plain2"], "out/")
    assert_near(read_folder(Path("out")), mean_of(read_folder(Path("decoded")), tensors))
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())


def gguf_values(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def test_gguf_models_are_merged_whatever_their_blocks():
    gguf_files.write_model(Path("a.gguf"), "llama")
    ts.convert("a.gguf", "b.gguf", quantize="q4_0")
    merge(["b.gguf", "a.gguf"], "out.gguf")
    assert_near(gguf_values("out.gguf"), mean_of(gguf_values("a.gguf"), gguf_values("b.gguf")))
    assert gguf_files.fields("out.gguf")["general.file_type"] == gguf_files.fields("a.gguf")["general.file_type"]


def test_a_gguf_model_s_block_count_follows_its_slices():
    gguf_files.write_model(Path("a.gguf"), "llama")
    assert not merge("out.gguf", recipe=stacking(("a.gguf", 0, 2), ("a.gguf", 0, 1))).warnings
    assert gguf.GGUFReader("out.gguf").fields["llama.block_count"].contents() == 3
    assert (gguf_values("out.gguf")["blk.2.attn_q.weight"] == gguf_values("a.gguf")["blk.0.attn_q.weight"]).all()


# Models that don't agree


def test_the_advice_for_a_prefix_leads_to_the_mean(models):
    save_file({f"_orig_mod.{name}": values for name, values in models["b"].items()}, "compiled.safetensors")
    with pytest.raises(ts.TensorsmithError, match="different tensors") as caught:
        merge(["a", "compiled.safetensors"], "out/")
    rule = str(caught.value).split("--rename ")[1].split("'")[1]
    assert not merge(["a", "compiled.safetensors"], "out/", rename=rule).warnings
    assert_near(read_folder(Path("out")), mean_of(models["a"], models["b"]))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (llama_like(2, layers=6), "Only b has 'model.layers.5"),
        (llama_like(2, vocabulary=7), r"vocabularies have different sizes.*\[6, 8\] in a.*\[7, 8\] in b"),
        (llama_like(2) | {"model.norm.weight": np.ones(1, np.float32)}, r"don't match.*\[8\] in a.*\[1\] in b"),
        (llama_like(2) | {"model.norm.weight": np.ones(8, np.int8)}, "don't match.*int8"),
        ({"base_model.model.mlp.lora_A.weight": np.ones((2, 8), np.float32)}, "One is an adapter"),
    ],
)
def test_unequal_models_are_explained_before_any_write(tensors, message):
    write_folder(Path("b"), tensors)
    with pytest.raises(ts.TensorsmithError, match=message):
        merge(["a", "b"], "out/", dry_run=True)


def test_a_buffer_that_libraries_compute_need_not_be_in_all(models):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    write_folder(Path("old"), models["b"] | buffer)
    assert "inv_freq" in merge(["a", "old"], "without/").left_out[0]
    merge(["old", "a"], "with/")
    assert_near(read_folder(Path("with")), read_folder(Path("without")) | buffer)


def test_vocabularies_are_compared_by_their_tokens(models):
    for name, tokens, added in [("a", "wxyz", ["<s>"]), ("b", "wxyz", ["<user>"]), ("base", "wxzy", ["<s>"])]:
        write_folder(Path(name), models[name], tokens, added)
    (warning,) = merge(["a", "b"], "out/").warnings
    assert "number 4 is '<s>' in a/tokenizer.json, and '<user>' in b/tokenizer.json" in warning
    with pytest.raises(ts.TensorsmithError, match="differ in 2 tokens: number 2 is 'y'"):
        merge(["a", "base"], "other/")


def test_gguf_vocabularies_are_compared_too():
    for name, tokens in {"a": ["x", "y"], "b": ["x", "z"]}.items():
        writer = gguf.GGUFWriter(f"{name}.gguf", "llama")
        writer.add_token_list(tokens)
        writer.add_tensor("token_embd.weight", np.ones((2, 4), np.float32))
        gguf_files.finish(writer)
    with pytest.raises(ts.TensorsmithError, match="differ in 1 token: number 1 is 'y'"):
        merge(["a.gguf", "b.gguf"], "out.gguf")


def test_weights_that_are_only_copied_get_a_warning(models):
    for name in "ab":
        Path(name, "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
        write_folder(Path(name, "2_Dense"), {"linear.weight": np.ones((2, 2), np.float32)})
    (warning,) = merge(["a", "b"], "out/").warnings
    assert "'2_Dense/model.safetensors': these weights are not merged" in warning


def test_averaging_adapters_gets_a_warning():
    for n in (1, 2):
        save_file(merges.tuned({"q.lora_A.weight": (2, 4), "q.lora_B.weight": (4, 2)}, n), f"{n}.safetensors")
    assert "these are adapters" in merge(["1.safetensors", "2.safetensors"], "out.safetensors").warnings[0]


# With other options


@pytest.mark.parametrize("output", ["a", "b", "base"])
def test_the_output_may_be_one_of_the_inputs(output):
    merge(["a", "b"], "apart/", **TIES)
    with pytest.raises(ts.TensorsmithError, match="--force"):
        merge(["a", "b"], f"{output}/", **TIES)
    merge(["a", "b"], f"{output}/", **TIES, force=True, verify=True)
    assert contents(output) == contents("apart")


def test_quantising_a_merge_is_quantising_its_result():
    for n in range(3):
        tensors = merges.tuned({"model.layers.0.mlp.up_proj.weight": (128, 128)}, n)
        write_folder(Path(str(n)), tensors, model_type="llama")
    options = TIES | {"base": "0", "dtype": "bf16"}
    merge(["1", "2"], "at-once/", **options, quantize="w4a16")
    merge(["1", "2"], "plain/", **options)
    ts.convert("plain", "in-turn/", quantize="w4a16")
    assert contents("at-once") == contents("in-turn")


def test_a_dry_run_names_the_method_and_writes_nothing(cli):
    outcome = cli("merge", "a", "b", "out/", "--method", "dare-ties", "--base", "base", "--density", ".5", "--dry-run")
    assert outcome.out.count("merged by dare_ties") == len(llama_like(0))
    assert not os.path.exists("out")


class SendsByPickle(ThreadPoolExecutor):
    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        return super().submit(function, *arguments)


def test_a_cluster_writes_the_same_bytes():
    options = TIES | {"method": "dare_ties", "seed": 3, "max_shard_size": "1kB"}
    merge(["a", "b"], "here/", **options)
    with SendsByPickle(2) as pool:
        merge(["a", "b"], "there/", **options, scheduler=pool)
    assert contents("there") == contents("here")


@pytest.mark.parametrize("change", ["nothing", "weights", "seed", "density", "order", "model", "base"])
def test_only_the_same_merge_is_resumed(change):
    def stop_halfway(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    sources, options = ["a", "b"], TIES | {"method": "dare_ties", "max_shard_size": 400, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        merge(sources, "out/", **options, resume=True, progress=stop_halfway)
    finished = list(Path().glob(".tensorsmith-*/new/model-*.safetensors"))
    for path in finished:
        os.utime(path, (1, 1))
    changed = {"weights": {"weights": "1,2"}, "seed": {"seed": 1}, "density": {"density": 0.6}}
    options |= changed.get(change, {})
    if change in ("model", "base"):
        write_folder(Path("b" if change == "model" else "base"), llama_like(9))
    sources = sources[::-1] if change == "order" else sources
    merge(sources, "out/", **options, resume=True)
    merge(sources, "fresh/", **options)
    assert contents("out") == contents("fresh")
    kept = [path for path in Path("out").iterdir() if path.stat().st_mtime == 1]
    assert finished
    assert len(kept) == (len(finished) if change == "nothing" else 0)


def test_a_subtree_of_training_checkpoints_is_averaged():
    for n in (1, 3):
        torch.save({"model": {"w": torch.full((2,), 1.0 * n)}, "optimizer": {f"moment{n}": torch.ones(2)}}, f"{n}.pt")
    merge(["1.pt", "3.pt"], "out.safetensors", root="model")
    assert_near(load_file("out.safetensors"), {"w": [2, 2]})
