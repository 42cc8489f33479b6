"""The bytes that --quantize writes, against compressed-tensors' own functions, and what it says of its choices."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from library_models import config_of, convert, save
from oracles import torch_bytes
from safetensors.torch import load_file
from sharded_files import write_dcp

import tensorsmith as ts
from tensorsmith.storage.local import LocalFile

PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "w8a8": "W8A8",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
Q, K, V, OUT = (f"model.layers.0.self_attn.{letter}_proj" for letter in "qkvo")
every_scheme = pytest.mark.parametrize("scheme", PRESETS)
pytestmark = pytest.mark.filterwarnings("ignore:the source has no config")


def matrix(rows=128, width=256, dtype=torch.bfloat16, seed=0):
    """Its rows differ in scale, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, width, generator=generator) * (0.05 + torch.rand(rows, 1, generator=generator))
    return values.to(dtype)


def attention(**options):
    return {f"{module}.weight": matrix(seed=seed, **options) for seed, module in enumerate((Q, K, V, OUT))}


def written(folder):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name: (tensor.dtype, tensor.shape, torch_bytes(tensor)) for name, tensor in tensors.items()}


def section_of(folder):
    return config_of(folder)["quantization_config"]


def preset(scheme):
    return pytest.importorskip("compressed_tensors.quantization").preset_name_to_scheme(PRESETS[scheme], ["Linear"])


def extremes(weight, arguments):
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % height))
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def expected_parts(weight, scheme, format):
    settings = preset(scheme)
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    state = {"weight": weight}
    if scheme == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    lowest, highest = extremes(weight, settings.weights)
    scale, _ = calculate_qparams(lowest, highest, settings.weights, state.get("weight_global_scale"))
    parts = BaseCompressor.get_value_from_registry(format).compress(state | {"weight_scale": scale}, settings)
    return {f"{OUT}.{suffix}": (part.dtype, part.shape, torch_bytes(part)) for suffix, part in parts.items()}


@pytest.fixture
def source(tmp_path):
    ts.save(attention() | {"lm_head.weight": matrix(24)}, f"{tmp_path}/source/")
    return tmp_path / "source"


@every_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bytes_are_those_of_compressed_tensors(tmp_path, scheme, dtype, instruction_set, tiny_chunks):
    weight = matrix(130, dtype=dtype)
    save({f"{OUT}.weight": weight}, tmp_path / "out", quantize=scheme)
    assert written(tmp_path / "out") == expected_parts(weight, scheme, section_of(tmp_path / "out")["format"])


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "w8a8", "w8a16", "w4a16"])
def test_float16_and_a_row_of_zeros(tmp_path, scheme, instruction_set):
    weight = matrix(dtype=torch.float16)
    weight[3] = 0
    save({f"{OUT}.weight": weight}, tmp_path / "out", quantize=scheme)
    assert written(tmp_path / "out") == expected_parts(weight, scheme, section_of(tmp_path / "out")["format"])


@every_scheme
def test_the_config_is_that_of_the_preset(source, tmp_path, scheme):
    expected = preset(scheme)
    convert(source, tmp_path / "out", quantize=scheme)
    ours = type(expected).model_validate(section_of(tmp_path / "out")["config_groups"]["group_0"])
    keys = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "scale_dtype"}
    compared = {"weights": keys, "input_activations": keys, "targets": True}
    assert ours.model_dump(include=compared) == expected.model_dump(include=compared)


@every_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_reported_error_is_the_real_one_even_for_small_weights(tmp_path, scheme, dtype):
    weight = matrix(dtype=dtype) / 200
    result = save({f"{OUT}.weight": weight}, tmp_path / "out", quantize=scheme)
    decoded = torch.tensor(ts.open(tmp_path / "out", dequantize=True)[f"{OUT}.weight"].tolist())
    error = ((decoded - weight.float()).norm() / weight.float().norm()).item()
    assert list(result.relative_errors.values()) == [pytest.approx(error, rel=0.05)]
    assert error < 0.13


def test_fused_layers_share_a_global_scale_across_shards(tmp_path):
    tensors = attention()
    tensors[f"{K}.weight"][5, 5], tensors[f"{OUT}.weight"][0, 0] = -64, 16
    save(tensors, tmp_path / "out", quantize="nvfp4", max_shard_size=20_000)
    output = ts.open(tmp_path / "out")
    assert [output[f"{module}.weight_global_scale"].tolist() for module in (Q, K, V, OUT)] == [[42]] * 3 + [[168]]


@every_scheme
def test_how_the_job_runs_changes_no_byte(source, tmp_path, scheme):
    expected = convert(source, tmp_path / "plain", quantize=scheme, threads=1)
    ways = [{"threads": 5}, {"verify": True}, {"dedupe": True}, {"max_shard_size": 300, "resume": True, "verify": True}]
    for number, options in enumerate(ways):
        result = convert(source, tmp_path / str(number), quantize=scheme, **options)
        assert written(tmp_path / str(number)) == written(tmp_path / "plain"), options
        assert result.relative_errors == expected.relative_errors, options


def test_on_a_pool_of_processes(source, tmp_path):
    options = {"quantize": "nvfp4", "max_shard_size": 20_000}
    expected = convert(source, tmp_path / "local", **options)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        result = convert(source, tmp_path / "out", **options, scheduler=pool)
    assert written(tmp_path / "out") == written(tmp_path / "local")
    assert result.relative_errors == expected.relative_errors


def test_resuming_keeps_finished_shards_only_for_the_same_scheme(source, tmp_path):
    def stop_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    for first, second in (("w4a16", "w4a16"), ("w8a8", "fp8")):
        options = {"max_shard_size": 20_000, "resume": True}
        with pytest.raises(KeyboardInterrupt):
            convert(source, tmp_path / second, quantize=first, **options, progress=stop_at_the_end)
        convert(source, tmp_path / second, quantize=second, **options)
        convert(source, tmp_path / f"whole-{second}", quantize=second)
        assert written(tmp_path / second) == written(tmp_path / f"whole-{second}")


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4"])
def test_to_and_from_s3(source, tmp_path, bucket, scheme):
    convert(source, tmp_path / "local", quantize=scheme)
    convert(source, f"s3://{bucket.name}/plain")
    convert(f"s3://{bucket.name}/plain/", f"s3://{bucket.name}/out", quantize=scheme)
    convert(f"s3://{bucket.name}/out/", tmp_path / "back")
    assert written(tmp_path / "back") == written(tmp_path / "local")
    assert section_of(tmp_path / "back") == section_of(tmp_path / "local")


@pytest.mark.parametrize("scheme", ["fp8_block", "w4a16", "nvfp4"])
def test_any_source_gives_the_same_bytes(tmp_path, scheme):
    save(attention(), tmp_path / "expected", quantize=scheme)
    wide = attention(dtype=torch.float32)
    torch.save({name: tensor.T.contiguous().T for name, tensor in wide.items()}, tmp_path / "strided.pt")
    write_dcp(tmp_path / "dcp", wide, 4)
    for name in ("strided.pt", "dcp"):
        result = convert(tmp_path / name, tmp_path / f"{name}-out", quantize=scheme, dtype="bf16")
        assert written(tmp_path / f"{name}-out") == written(tmp_path / "expected")
        assert "the source has no config" in result.warnings[0]


def test_from_one_scheme_to_another(source, tmp_path):
    convert(source, tmp_path / "int8", quantize="w8a16")
    convert(tmp_path / "int8", tmp_path / "plain", dequantize=True, dtype="bf16")
    convert(tmp_path / "plain", tmp_path / "expected", quantize="nvfp4")
    convert(tmp_path / "int8", tmp_path / "out", quantize="nvfp4", dtype="bf16")
    assert written(tmp_path / "out") == written(tmp_path / "expected")
    assert section_of(tmp_path / "out") == section_of(tmp_path / "expected")


@every_scheme
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 20_000}], ids=["whole", "sharded"])
def test_each_weight_is_read_once_and_twice_for_a_global_scale(tmp_path, monkeypatch, scheme, options):
    ts.save(attention(), f"{tmp_path}/source/")
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    convert(tmp_path / "source", tmp_path / "out", quantize=scheme, **options)
    passes = sum(sizes) / sum(tensor.nbytes for tensor in attention().values())
    assert passes == pytest.approx(2 if scheme == "nvfp4" else 1, abs=0.02)


def test_memory_is_less_than_one_weight(tmp_path, peak_mebibytes):
    ts.save({f"{OUT}.weight": matrix(1, 8192).expand(12288, -1)}, tmp_path / "large.safetensors")
    for scheme in ("fp8_block", "w4a16", "nvfp4"):
        assert peak_mebibytes("convert", "large.safetensors", "out/", "--quantize", scheme, "--force") < 150


@every_scheme
@pytest.mark.parametrize(("value", "word"), [("nan", "NaN"), ("-inf", "infinity")])
def test_a_value_that_is_not_finite_is_named(tmp_path, scheme, value, word):
    tensors = attention()
    tensors[f"{V}.weight"][77, 200] = float(value)
    with pytest.raises(ts.TensorsmithError, match=f"v_proj.weight.* holds {word}"):
        save(tensors, tmp_path / "out", quantize=scheme)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scheme", ["fp8_block", "w8a16", "w4a16", "nvfp4", "mxfp4"])
def test_an_odd_width_is_named_and_the_advice_works(tmp_path, scheme):
    odd = {f"model.layers.0.part{number}.weight": matrix(8, 40) for number in range(10)}
    with pytest.raises(ts.TensorsmithError, match=r"part0.weight' has the shape \[8, 40\]") as caught:
        save(attention() | odd, tmp_path / "out", quantize=scheme)
    globs = re.findall("--keep-dtype '(.*?)'", str(caught.value))
    assert len(save(attention() | odd, tmp_path / "out", quantize=scheme, keep_dtype=globs).relative_errors) == 4
    assert len(save(odd, tmp_path / "fp8", quantize="fp8").relative_errors) == 10


@pytest.mark.parametrize(("width", "group"), [(192, 64), (96, 32)])
def test_narrower_groups_are_a_warning(tmp_path, width, group):
    result = save(attention(width=width), tmp_path / "out", quantize="w4a16")
    assert result.warnings[0].startswith(f"w4a16 uses groups of {group} here, since '{Q}.weight'")
    assert section_of(tmp_path / "out")["config_groups"]["group_0"]["weights"]["group_size"] == group


@pytest.mark.parametrize(("module", "is_warned"), [(Q, True), (K, True), (V, False), (OUT, False)])
def test_a_ragged_block_matters_only_inside_a_fused_layer(tmp_path, module, is_warned):
    result = save(attention() | {f"{module}.weight": matrix(64)}, tmp_path / "out", quantize="fp8_block")
    assert any("vLLM won't serve" in warning for warning in result.warnings) == is_warned


def test_a_dry_run_shows_each_choice(cli, tmp_path):
    others = ("lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "visual.blocks.0.fc")
    ts.save(attention() | {f"{module}.weight": matrix(8) for module in others}, f"{tmp_path}/source/")
    done = cli("convert", "source", "out/", "--quantize", "fp8", "--keep-dtype", "*.k_proj.*", "--dry-run")
    lines = {line.split()[0]: line for line in done.out.splitlines() if line}
    steps = dict(zip(others, ("the head", "an embedding", "a router", "a vision or audio tower"), strict=True))
    steps |= {K: "kept: --keep-dtype", Q: f"kept: vLLM fuses it with {K}", OUT: "quantised to fp8"}
    assert all(lines[f"{module}.weight"].endswith(step) for module, step in steps.items()), done.out
    assert not (tmp_path / "out").exists()


def test_the_summary_gives_the_worst_errors_first(cli, tmp_path):
    tensors = attention()
    tensors[f"{V}.weight"][:, ::128] = 8
    ts.save(tensors, f"{tmp_path}/source/")
    done = cli("convert", "source", "out/", "--quantize", "w4a16")
    assert re.match(rf"Quantised 4 weights\. Relative error: median 1\d\.?\d?%, and worst\n  {V}\.weight", done.out)


def test_one_file_is_a_warning(source, tmp_path):
    with pytest.warns(UserWarning, match="loaders need a config"):
        ts.convert(source, tmp_path / "out.safetensors", quantize="fp8")


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"lm_head.weight": matrix()}, {}, "all are kept"),
        ({"w": matrix()}, {}, "no name of a matrix ends in '.weight'"),
        ({"a.weight": matrix(), "a.weight_shape": torch.ones(2)}, {}, "would replace 'a.weight_shape'"),
        (attention(), {"dtype": "fp64"}, "bf16, fp16 or fp32"),
    ],
)
def test_refusals(tmp_path, tensors, options, message):
    with pytest.raises(ts.TensorsmithError, match=message):
        save(tensors, tmp_path / "out", quantize="w4a16", **options)
