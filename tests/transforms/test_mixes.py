"""--quantize with llama-quantize's mixes, and --tensor-type."""

import gguf
import numpy as np
import pytest
from gguf_files import (
    DENSE,
    fields,
    random_importances,
    tensor_contents,
    tensor_types,
    write_imatrix,
    write_model,
    write_outline,
)
from llama_cpp_programs import error, evaluated, run
from oracles import random_array

import tensorsmith as ts
from tensorsmith.transforms.blocks.mixes import MIXES

ATTENTION = {name: shape for name, shape in DENSE.items() if name.startswith("attn")}
FUSED = dict.fromkeys(("attn_qkv", "attn_output", "ffn_up", "ffn_down"), (2, 256))
SLIM = dict.fromkeys(("attn_v", "ffn_down"), (2, 256))
PASSED_OVER = ("attn_q_norm", "ffn_gate_inp", "ssm_conv1d", "time_mix_w1", "attn_rel_b", "altup_router", "laurel_l")


def with_experts(count):
    experts = dict.fromkeys(("ffn_up_exps", "ffn_down_exps"), (count, 2, 256))
    layer = ATTENTION | experts | {"ffn_gate_inp": (count, 256), "ffn_down_shexp": (2, 256)}
    return {"experts": count, "layer": layer, "layers": 9}


OUTLINES = {
    "dense": {},
    "grouped and tied": {"heads": (8, 2), "outside": {"token_embd": (3, 256)}, "layers": 8},
    "narrow": {"layer": dict.fromkeys(DENSE, (2, 96)), "outside": dict.fromkeys(("token_embd", "output"), (3, 96))},
    "four experts": with_experts(4),
    "eight experts": with_experts(8),
    "falcon": {"architecture": "falcon", "layer": FUSED},
    "65B": {"layers": 80, "layer": SLIM},
    "70B": {"layers": 80, "layer": SLIM, "heads": (8, 4)},
    "72B": {"architecture": "qwen2", "layers": 80, "layer": SLIM},
    "heads by layer": {"architecture": "deci", "layers": 3, "heads": ([8, 8, 8], [2, 8, 8])},
    "odd ones": {
        "architecture": "gpt2",
        "layers": 5,
        "layer": FUSED | dict.fromkeys((*PASSED_OVER, "attn_kv_b"), (2, 256)) | {"ffn_gate_inp_shexp": (1, 256)},
        "outside": {"token_embd": (3, 256), "position_embd": (4, 256)},
    },
}


@pytest.fixture(scope="module", params=OUTLINES)
def outline(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outline")
    model = write_outline(folder / "model.gguf", **OUTLINES[request.param])
    return model, write_imatrix(folder / "imatrix.gguf", random_importances(model))


@pytest.fixture
def dense(tmp_path):
    return write_outline(tmp_path / "dense.gguf")


def contents(path):
    """The gguf package would take most of these tests' time."""
    with ts.open(path) as model:
        described = [model.metadata[f"general.{key}"] for key in ("file_type", "quantization_version")]
        tensors = sorted(model.items())
        return described, {name: each.dtype.name for name, each in tensors}, [each.tobytes() for _, each in tensors]


def assert_as_llama_quantize(tmp_path, source, mix, arguments=(), **options):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    result = ts.convert(source, ours, quantize=mix, target="llama.cpp", force=True, **options)
    run("llama-quantize", *arguments, source, theirs, mix, 1)
    for found, expected in zip(contents(ours), contents(theirs), strict=True):
        assert found == expected, mix
    return result


@pytest.mark.consumer
@pytest.mark.filterwarnings("ignore:--imatrix changes nothing")
def test_each_mix_gives_llama_quantize_s_tensors(tmp_path, outline):
    source, imatrix = outline
    for mix in MIXES:
        if mix != "q2_k_s":
            assert_as_llama_quantize(tmp_path, source, mix)
        if mix in ("q2_k_s", "q4_0", "q5_0", "iq4_xs", "iq4_nl"):  # whose types depend on it
            assert_as_llama_quantize(tmp_path, source, mix, ["--imatrix", imatrix], imatrix=imatrix)


@pytest.mark.consumer
def test_rows_that_fit_no_block_are_float16(tmp_path):
    source = write_outline(tmp_path / "a.gguf", layers=2, layer=DENSE | {"ffn_down": (2, 40), "ffn_up": (2, 64)})
    notes = " ".join(assert_as_llama_quantize(tmp_path, source, "q4_k_m").left_out)
    assert "no multiple of 32, and are in float16" in notes
    assert "get blocks of 32" in notes
    ts.convert(source, tmp_path / "b.gguf", quantize="q4_1", dtype="bf16")
    assert tensor_types(tmp_path / "b.gguf")["blk.0.ffn_down.weight"] == "BF16"


@pytest.mark.consumer
@pytest.mark.parametrize(("first", "second"), [("q8_0", "q4_k_m"), ("q4_k_m", "q3_k_m"), ("q5_k_m", "q8_0")])
def test_requantising_needs_no_flag_but_warns(tmp_path, dense, first, second):
    run("llama-quantize", dense, tmp_path / "first.gguf", first, 1)
    with pytest.warns(UserWarning, match="lose quality twice"):
        assert_as_llama_quantize(tmp_path, tmp_path / "first.gguf", second, ["--allow-requantize"])


@pytest.mark.consumer
@pytest.mark.parametrize("name", ["dense", "narrow", "eight experts"])
def test_overrides_move_the_other_tensors_as_llama_quantize_s_do(tmp_path, name):
    source = write_outline(tmp_path / "a.gguf", **OUTLINES[name])
    rules = {"blk.[01].attn_v.*": "Q2_K", "blk.2.ffn_down*": "q4_k", "*attn_q*": "bf16", "blk.0.*": "q8_0"}
    theirs = [r"blk\.[01]\.attn_v=q2_k", r"blk\.2\.ffn_down=q4_k", "attn_q=bf16", r"blk\.0\.=q8_0"]
    arguments = [each for rule in theirs for each in ("--tensor-type", rule)]
    assert_as_llama_quantize(tmp_path, source, "q4_k_m", arguments, tensor_type=rules)


@pytest.mark.consumer
@pytest.mark.parametrize("model", ["llama", "experts", "gpt2"])
def test_llama_cpp_runs_a_mix(tmp_path, cli, model):
    source = write_model(tmp_path / "a.gguf", model)
    outcome = cli("convert", source, "b.gguf", "--quantize", "Q5_K", "--tensor-type", "*ffn_up*=F16", "--verify")
    assert (outcome.status, outcome.err) == (0, "")
    assert fields(tmp_path / "b.gguf")["general.file_type"] == ("UINT32", gguf.LlamaFileType.MOSTLY_Q5_K_M)
    assert 0 < error(evaluated(tmp_path / "b.gguf", "Hello")[1], evaluated(source, "Hello")[1]) < 0.3


@pytest.mark.consumer
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_pass_from_a_folder_gives_what_two_do(tmp_path):
    from exported_models import saved

    saved("llama", tmp_path / "model", hidden_size=256, intermediate_size=256)
    ts.convert(tmp_path / "model", tmp_path / "floats.gguf", target="llama.cpp")
    assert fields(tmp_path / "floats.gguf")["general.file_type"] == ("UINT32", gguf.LlamaFileType.ALL_F32)
    run("llama-quantize", tmp_path / "floats.gguf", tmp_path / "theirs.gguf", "q4_k_m", 1)
    assert ts.convert(tmp_path / "model", tmp_path / "ours.gguf", quantize="q4_k_m").left_out == ()
    assert tensor_contents(tmp_path / "ours.gguf") == tensor_contents(tmp_path / "theirs.gguf")
    assert fields(tmp_path / "ours.gguf") == fields(tmp_path / "theirs.gguf")


def test_an_adapter_takes_one_block_type(tmp_path):
    factors = {"blk.0.attn_v.weight.lora_a": random_array((4, 64)), "blk.0.attn_v.weight.lora_b": random_array((64, 4))}
    metadata = {"general.architecture": "llama", "general.type": "adapter"}
    ts.save(factors, tmp_path / "a.gguf", metadata=metadata)
    ts.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", target="llama.cpp", quantize="q8_0")
    assert list(tensor_types(tmp_path / "b.gguf").values()) == ["Q8_0", "F32"]


def test_the_released_types_are_mixes_only_with_a_target(tmp_path, dense):
    ts.convert(dense, tmp_path / "uniform.gguf", quantize="q4_0")
    ts.convert(dense, tmp_path / "mixed.gguf", quantize="q4_0", target="llama.cpp")
    assert tensor_types(tmp_path / "uniform.gguf")["output.weight"] == "Q4_0"
    assert tensor_types(tmp_path / "mixed.gguf")["output.weight"] == "Q6_K"


def test_saving_and_merging_take_mixes(tmp_path, dense):
    assert ts.convert(dense, tmp_path / "a.gguf", quantize="q4_k_m", dtype="bf16").left_out == ()
    with ts.open(dense) as model:
        ts.save(model, tmp_path / "b.gguf", quantize="Q4_K_M")
    ts.merge([dense, dense], tmp_path / "c.gguf", quantize="q4_k")
    assert contents(tmp_path / "a.gguf") == contents(tmp_path / "b.gguf") == contents(tmp_path / "c.gguf")
    assert ts.convert(tmp_path / "a.gguf", tmp_path / "d.gguf", quantize="q4_k_m").warnings == ()
    assert (tmp_path / "d.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


def test_a_kept_tensor_changes_no_other(tmp_path, dense):
    kept = "blk.0.attn_v.weight"
    ts.convert(dense, tmp_path / "a.gguf", quantize="q4_k_m")
    ts.convert(dense, tmp_path / "b.gguf", quantize="q4_k_m", keep_dtype=kept)
    expected = tensor_contents(tmp_path / "a.gguf") | {kept: tensor_contents(dense)[kept]}
    assert tensor_contents(tmp_path / "b.gguf") == expected


def test_the_user_s_metadata_stands(tmp_path, dense):
    ts.convert(dense, tmp_path / "a.gguf", quantize="q6_k", metadata={"general.file_type": 3})
    ts.convert(dense, tmp_path / "b.gguf", quantize="q6_k", drop_metadata="general.file_type")
    assert fields(tmp_path / "a.gguf")["general.file_type"][1] == 3
    assert "general.file_type" not in fields(tmp_path / "b.gguf")


def test_types_without_a_mix_spare_what_llama_cpp_needs(tmp_path):
    source = write_outline(tmp_path / "a.gguf", **with_experts(4))
    result = ts.convert(source, tmp_path / "b.gguf", tensor_type=["output.weight=fp32", "*=q4_k"])
    types = tensor_types(tmp_path / "b.gguf")
    assert {name for name in types if types[name] != "Q4_K"} == {
        "output.weight",
        "output_norm.weight",
        *(f"blk.{number}.ffn_gate_inp.weight" for number in range(9)),
    }
    assert "kept in float32 for llama.cpp" in result.left_out[0]
    assert fields(tmp_path / "b.gguf")["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_Q4_K_S


def test_types_for_a_mere_container(tmp_path):
    shapes = {"a.weight": (4, 256), "b.weight": (4, 64), "conv.weight": (4, 4, 3, 3), "a.bias": (256,), "c": (4,)}
    tensors = {name: random_array(shape) for name, shape in shapes.items()} | {"ids": np.zeros((2, 256), np.int32)}
    ts.save(tensors, tmp_path / "a.gguf", tensor_type={"c": "bfloat16", "*": "q4_k"})
    assert list(tensor_types(tmp_path / "a.gguf").values()) == ["Q4_K", "Q5_0", "F16", "F32", "BF16", "I32"]
    ts.save(tensors, tmp_path / "b.gguf", tensor_type={"c": "f32", "a.*": "q6_k"}, quantize="q8_0", dtype="bf16")
    assert list(tensor_types(tmp_path / "b.gguf").values()) == ["Q6_K", "Q8_0", "BF16", "BF16", "F32", "I32"]


def test_a_rule_behind_a_wider_one_is_pointed_out(tmp_path, dense):
    with pytest.warns(UserWarning, match="Put it before"):
        ts.convert(dense, tmp_path / "a.gguf", tensor_type=["*=q8_0", "output.weight=f16"])


def test_llama_cpp_s_names_need_its_target(tmp_path):
    with pytest.raises(ValueError, match=r"add --target llama\.cpp"):
        ts.save({"v_proj.weight": random_array((2, 256))}, tmp_path / "a.gguf", tensor_type="*attn_v*=q6_k")


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("a.gguf", {"quantize": "IQ2_XS"}, "iq2_xs is a mix of llama-quantize's.* q4_k_m"),
        ("a.gguf", {"quantize": "q4km"}, "Did you mean 'q4_k_m'"),
        ("a.gguf", {"quantize": "BF16"}, "Use --dtype bf16"),
        ("a.gguf", {"quantize": "q2_k_s"}, "needs an importance matrix"),
        ("out/", {"quantize": "q4_k_m"}, "q4_k_m is for GGUF output"),
        ("a.pt", {"quantize": "q6_k"}, "q6_k is for GGUF output"),
        ("a.safetensors", {"tensor_type": "*=f16"}, "--tensor-type is for GGUF"),
        ("a.gguf", {"tensor_type": "attn_v=q6_k"}, r"Did you mean '\*attn_v\*'"),
        ("a.gguf", {"tensor_type": r"\.(1|2)\.attn_v=q6_k"}, "takes globs"),
        ("a.gguf", {"tensor_type": "*v_proj*=q6_k"}, "the output's names"),
        ("a.gguf", {"tensor_type": "*=q4_k_m"}, "usual type is q4_k"),
        ("a.gguf", {"tensor_type": "*=iq2_xs"}, "takes q2_k, .* bf16"),
        ("a.gguf", {"tensor_type": "q4_k"}, "PATTERN=VALUE"),
        ("a.gguf", {"quantize": "q4_k_m", "metadata": {"general.type": "adapter"}}, "this is an adapter"),
    ],
)
def test_refusals(tmp_path, dense, destination, options, message):
    with pytest.raises(ValueError, match=message):
        ts.convert(dense, f"{tmp_path}/{destination}", **options)
    assert list(tmp_path.iterdir()) == [dense]
