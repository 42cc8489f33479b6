"""--lora with the other options, its promises and its errors. The oracle is the formula, in float64."""

import json
import os

import gguf
import gguf_files
import pytest
import quantized_files
import torch
from adapters import WEIGHTS, delta_of, factors, noise, write_adapter
from safetensors.torch import load_file, save_file

import tensorsmith as ts
from tensorsmith.storage.local import LocalFile

ROWS, COLUMNS = 40, 64
UP, DOWN = "layers.0.up_proj", "layers.1.down_proj"
BASE = {f"{UP}.weight": noise(ROWS, COLUMNS), f"{DOWN}.weight": noise(COLUMNS, ROWS, seed=1), "norm.weight": noise(8)}
FACTORS = factors(UP, ROWS, COLUMNS)
A, B = FACTORS


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(BASE, "base.safetensors")
    write_adapter(tmp_path / "a", FACTORS)
    write_adapter(tmp_path / "b", factors(UP, ROWS, COLUMNS, seed=7) | factors(DOWN, COLUMNS, ROWS))


def merged(source="base.safetensors", lora="a", **options):
    ts.convert(source, "out.safetensors", lora=lora, force=True, **options)
    return load_file("out.safetensors")


def expected(weight=BASE[f"{UP}.weight"], **scales):
    deltas = (2 * scale * delta_of(name, UP) for name, scale in (scales or {"a": 1}).items())
    return torch.as_tensor(weight).double() + sum(deltas)


def assert_rounds(ours, exact, dtype=torch.float32):
    """A second rounding to 16 bits would change about a quarter of the values."""
    assert ours.dtype == dtype
    if dtype == torch.float32:
        torch.testing.assert_close(ours, exact.float())
    else:
        assert (ours != exact.to(dtype)).float().mean() < 0.002


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


# With other options


def test_only_the_adapted_weight_changes(cli):
    assert cli("convert", "base.safetensors", "out.safetensors", "--lora", "a").status == 0
    torch.testing.assert_close(load_file("out.safetensors"), BASE | {f"{UP}.weight": expected().float()})


@pytest.mark.parametrize(
    ("flags", "scales"),
    [
        (["--lora-scale", "0.5"], {"a": 0.5, "b": 0.5}),
        (["--lora-scale", "-1", "--lora-scale", "0"], {"a": -1}),
        (["--lora-scale", "0.25,-2"], {"a": 0.25, "b": -2}),
    ],
)
def test_one_scale_for_all_adapters_or_one_for_each(cli, flags, scales):
    assert cli("convert", "base.safetensors", "out.safetensors", "--lora", "a", "--lora", "b", *flags).status == 0
    assert_rounds(load_file("out.safetensors")[f"{UP}.weight"], expected(**scales))


@pytest.mark.parametrize(("dtype", "result"), [(None, torch.bfloat16), ("float32", torch.float32)])
def test_several_adapters_round_once(dtype, result):
    base = {name: tensor.bfloat16() for name, tensor in BASE.items()}
    save_file(base, "base.safetensors")
    ours = merged(lora=["a", "b"], dtype=dtype)[f"{UP}.weight"]
    assert_rounds(ours, expected(base[f"{UP}.weight"], a=1, b=1), result)


def test_selection_and_renaming_come_after_the_merge():
    torch.save({"model": {name: -tensor for name, tensor in BASE.items()}, "ema": BASE}, "run.pt")
    result = merged("run.pt", "b", root="ema", include="*up_proj*", rename="layers=blocks")
    assert list(result) == ["blocks.0.up_proj.weight"]
    assert_rounds(result["blocks.0.up_proj.weight"], expected(b=1))


def test_subtrees_that_fit_alike_need_a_root():
    torch.save({"teacher": BASE, "student": BASE}, "run.pt")
    with pytest.raises(ts.TensorsmithError, match="Choose one subtree with --root"):
        merged("run.pt")
    assert_rounds(merged("run.pt", root="student")[f"{UP}.weight"], expected())


def test_an_adapter_may_span_several_sources():
    for number, (name, tensor) in enumerate(BASE.items()):
        save_file({name: tensor}, f"{'xyz'[number]}.safetensors")
    assert_rounds(merged([f"{letter}.safetensors" for letter in "xyz"], "b")[f"{UP}.weight"], expected(b=1))


def test_opening_inspecting_and_showing(cli):
    with ts.open("base.safetensors", lora="a", lora_scale=3) as model:
        assert_rounds(torch.tensor(model[f"{UP}.weight"][5:9, ::3].tolist()), expected(a=3)[5:9, ::3])
    assert f"{UP}.weight" in cli("inspect", "base.safetensors", "--lora", "a").out
    merged()
    shown = cli("show", "base.safetensors", f"{UP}.weight", "--lora", "a").out.splitlines()
    assert shown[1:] == cli("show", "out.safetensors", f"{UP}.weight").out.splitlines()[1:]


def test_a_file_without_its_alpha_warns():
    save_file({name.removeprefix("base_model.model."): each for name, each in FACTORS.items()}, "lone.safetensors")
    with pytest.warns(UserWarning, match="give that as --lora-scale"):
        assert_rounds(merged(lora="lone.safetensors", lora_scale=2)[f"{UP}.weight"], expected())


# Quantised bases


@pytest.mark.parametrize("scheme", [quantized_files.bnb_4bit, quantized_files.gptq, quantized_files.fp8_rows])
def test_a_quantised_base_is_decoded_to_its_config_s_dtype(tmp_path, scheme):
    packed = scheme()
    config = packed.write(tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    write_adapter(tmp_path / "a", factors(UP, *packed.values.shape))
    ts.convert("base", "out/", lora="a")
    ((name, ours),) = load_file("out/model.safetensors").items()
    assert name == f"{UP}.weight"
    assert_rounds(ours, expected(packed.values), torch.bfloat16)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


def test_a_quantised_base_is_merged_and_quantised_again(tmp_path):
    packed = quantized_files.bnb_4bit()
    config = packed.write(tmp_path / "base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "llama", "dtype": "float16"}))
    write_adapter(tmp_path / "a", factors(UP, *packed.values.shape))
    ts.convert("base", "out/", lora="a", quantize="w8a16")
    exact = expected(packed.values)
    ours = torch.tensor(ts.open("out", dequantize=True)[f"{UP}.weight"].tolist())
    assert (ours - exact).norm() < 0.01 * exact.norm()


def test_bare_8_bit_floats_are_widened():
    narrow = BASE[f"{UP}.weight"].to(torch.float8_e4m3fn)
    save_file({f"{UP}.weight": narrow}, "base.safetensors")
    with pytest.warns(UserWarning, match="become bfloat16"):
        assert_rounds(merged()[f"{UP}.weight"], expected(narrow), torch.bfloat16)


def test_a_gguf_base_with_the_model_s_own_names():
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(BASE[f"{UP}.weight"].numpy(), kind)
    writer = gguf.GGUFWriter("base.gguf", "flux")
    writer.add_tensor(f"{UP}.weight", blocks, raw_dtype=kind)
    gguf_files.finish(writer)
    assert_rounds(merged("base.gguf")[f"{UP}.weight"], expected(gguf.dequantize(blocks, kind)))


def test_a_llama_cpp_base_is_refused(tmp_path):
    gguf_files.write_model(tmp_path / "base.gguf", "llama")
    with pytest.raises(ts.TensorsmithError, match="Add --target transformers"):
        merged("base.gguf")


# Promises


@pytest.fixture
def dora(tmp_path):
    """With norms along rows, and along columns, which take a pass of their own."""
    tensors = FACTORS | {
        f"{UP}.lora_magnitude_vector": noise(ROWS),
        f"{DOWN}.lora_embedding_A": noise(2, COLUMNS),
        f"{DOWN}.lora_embedding_B": noise(ROWS, 2),
        f"{DOWN}.lora_magnitude_vector": noise(ROWS),
    }
    return write_adapter(tmp_path / "dora", tensors, use_dora=True)


@pytest.fixture
def usual_bytes(dora, tmp_path):
    merged(lora=[dora, "b"], threads=1)
    return (tmp_path / "out.safetensors").read_bytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_bytes_depend_on_no_threads_chunks_or_instruction_set(
    usual_bytes, tiny_chunks, instruction_set, threads, dora, tmp_path
):
    merged(lora=[dora, "b"], threads=threads)
    assert (tmp_path / "out.safetensors").read_bytes() == usual_bytes


@pytest.mark.parametrize("has_magnitudes", [False, True])
def test_each_weight_is_read_once(tmp_path, monkeypatch, has_magnitudes):
    weight = noise(2048, 1024)
    save_file({f"{UP}.weight": weight}, "base.safetensors")
    magnitudes = {f"{UP}.lora_magnitude_vector": noise(2048)} if has_magnitudes else {}
    write_adapter(tmp_path / "a", factors(UP, 2048, 1024) | magnitudes)
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    merged()
    assert weight.nbytes <= sum(sizes) < 1.05 * weight.nbytes


def test_a_rank_of_256_stays_under_150_mebibytes(tmp_path, peak_mebibytes):
    shapes = {UP: (14336, 4096), DOWN: (4096, 14336)}  # those of an 8B Llama
    one = torch.ones(1, dtype=torch.bfloat16)
    ts.save({f"{name}.weight": one.expand(shape) for name, shape in shapes.items()}, "big.safetensors")
    write_adapter(tmp_path / "a", factors(UP, *shapes[UP], rank=256) | factors(DOWN, *shapes[DOWN], rank=256), r=256)
    assert peak_mebibytes("convert", "big.safetensors", "out.safetensors", "--lora", "a", "--threads", 8) < 150


def test_a_cluster_writes_the_same_bytes(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"lora": ["a", "b"], "lora_scale": [0.5, -1], "max_shard_size": "11kB"}
    ts.convert("base.safetensors", "local/", **options)
    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        ts.convert("base.safetensors", "out/", **options, scheduler=cluster.scheduler_address)
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


@pytest.mark.parametrize("change", [None, "factors", "alpha", "scale"])
def test_only_the_same_adapter_resumes(tmp_path, change):
    def stop_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    options = {"lora": "a", "max_shard_size": "11kB", "resume": True, "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        ts.convert("base.safetensors", "out/", **options, progress=stop_at_the_end)
    (first,) = tmp_path.glob(".tensorsmith-*/new/*00001-of*")
    os.utime(first, (1, 1))
    if change == "factors":
        save_file(factors(UP, ROWS, COLUMNS, seed=5), f"a/{WEIGHTS}")
    elif change == "alpha":
        (tmp_path / "a/adapter_config.json").write_text('{"r": 2, "lora_alpha": 8}')
    elif change == "scale":
        options["lora_scale"] = 2
    ts.convert("base.safetensors", "out/", **options)
    assert ((tmp_path / "out" / first.name).stat().st_mtime == 1) == (change is None)
    ts.convert("base.safetensors", "fresh/", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


# Errors


def test_a_key_without_a_weight_shows_the_nearest_names(cli, tmp_path):
    write_adapter(tmp_path / "a", FACTORS | factors("layers.2.down_proj", COLUMNS, ROWS))
    outcome = cli("convert", "base.safetensors", "out.safetensors", "--lora", "a")
    assert outcome.is_error("layers.2.down_proj", "1 of its 2 modules", f"nearest names are '{DOWN}.weight'")
    assert not (tmp_path / "out.safetensors").exists()


FAULTY = {
    r"\[64, 2\] and \[2, 40\], which doesn't fit .* \[40, 64\]": factors(UP, COLUMNS, ROWS),
    r"\[40, 3\] and \[2, 64\]": FACTORS | {B: noise(ROWS, 3)},
    r"shape \[9\], which doesn't fit 'norm.weight'": FACTORS | {"base_model.model.norm.weight": noise(9)},
    "lacks one of its two factors": {A: FACTORS[A]},
    "the rank 2, but its factors have 3": factors(UP, ROWS, COLUMNS, rank=3),
    "adds a bias, and the model has no": FACTORS | {B.replace("weight", "bias"): noise(ROWS)},
    "lora_B.weight' holds NaN": FACTORS | {B: FACTORS[B] * torch.nan},
    "norm.weight' holds NaN": FACTORS | {"base_model.model.norm.weight": noise(8) * torch.inf},
    "this is no LoRA adapter": BASE,
}


@pytest.mark.parametrize("message", FAULTY)
def test_faulty_tensors_are_refused(tmp_path, message):
    write_adapter(tmp_path / "a", FAULTY[message])
    with pytest.raises(ts.TensorsmithError, match=message):
        merged()
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "unheard_of"}, "'unheard_of'"),
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"use_dora": True}, "no magnitudes"),
        ({"use_rslora": "false"}, "use_rslora must be a bool"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_settings_that_can_t_be_followed_are_refused_by_name(tmp_path, settings, message):
    write_adapter(tmp_path / "a", FACTORS, **settings)
    with pytest.raises(ts.TensorsmithError, match=message):
        merged()


def test_peft_s_weights_need_their_config(tmp_path):
    (tmp_path / "a/adapter_config.json").unlink()
    with pytest.raises(ts.TensorsmithError, match=r"adapter_config\.json, which is missing"):
        merged()


@pytest.mark.parametrize(("lora", "scales"), [([], [1]), (["a"], [1, 2]), (["a", "b", "a"], [1, 2])])
def test_scales_must_match_the_adapters(lora, scales):
    with pytest.raises(ts.TensorsmithError, match="once for each --lora"):
        merged(lora=lora, lora_scale=scales)


def test_a_sum_that_overflows_its_dtype_is_an_error():
    save_file({name: tensor.half() for name, tensor in BASE.items()}, "base.safetensors")
    with pytest.raises(OverflowError, match=UP):
        merged(lora_scale=1e5)
